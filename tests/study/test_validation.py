import pytest

from hyperdn_lib.study import evaluation, sources, validation
from hyperdn_lib.study.study import Study


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study("quick", {"jobs": 1, "size": 32}, tmp_path_factory.mktemp("results"))


@pytest.fixture(scope="module")
def label_sets(study):
    return study.get_labels({sources.make_small_source(study.config, "l2-tv", "gaussian"): 15})


def test_splits_share_no_photograph(label_sets):
    ((training, held_out),) = validation.split_label_sets(label_sets, 0.2)
    assert len(training) + len(held_out) == 15
    assert not set(training.table["photo"]) & set(held_out.table["photo"])


def test_too_few_labels_raise(label_sets):
    with pytest.raises(ValueError, match="raise `labels`"):
        validation.split_label_sets([label_sets[0][:1]], 0.2)


def test_constant_gap_from_surfaces_matches_running_the_denoiser(study, label_sets):
    splits = validation.split_label_sets(label_sets, 0.2)
    ((training, held_out),) = splits
    scores = evaluation.evaluate_selectors(study, held_out, [validation.make_mean_point_selector(training)])
    expected = scores.query("method == 'constant'")["gap_db"].mean()
    assert validation.compute_constant_gap(splits) == pytest.approx(expected, rel=0.1)
