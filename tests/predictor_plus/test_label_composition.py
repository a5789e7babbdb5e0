import numpy as np
import pytest

from hyperdn_lib.inference import predictor
from hyperdn_lib.predictor.training import TrainingConfig
from hyperdn_lib.predictor_plus.label_composition import (
    COMPOSITION_RULES,
    ComponentErrors,
    compose_labels,
    sum_and_shift_errors,
    sum_errors,
    sum_spared_errors,
)
from hyperdn_lib.search import labelling, labels
from hyperdn_lib.study.evaluation import check_zero_shot, compute_transfer_gap
from hyperdn_lib.study.experiments import build_mixture_network
from hyperdn_lib.study.sources import make_small_source, plan_mixture_components
from hyperdn_lib.study.study import Study

MIXTURE = "bw-impulse+gaussian"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study("quick", {"jobs": 1, "size": 64}, tmp_path_factory.mktemp("study"))


def get_labels(study, noise):
    return study.get_labels({make_small_source(study.config, "huber-tv", noise): 8})[0]


def get_component_labels(study, mixture=MIXTURE):
    return [*study.get_labels(plan_mixture_components(study.config, "huber-tv", mixture, 8)), get_labels(study, "none")]


def train_one_epoch(study, label_set):
    config = TrainingConfig(epochs=1, validation_count=1, validation_fraction=0.2)
    return study.train(build_mixture_network, [label_set], config, 1)


@pytest.mark.parametrize("mixture", [MIXTURE, "bw-impulse+poisson"])
def test_composed_labels_approximate_oracle_labels_of_same_images(mixture, study):
    expected, components = get_labels(study, mixture), get_component_labels(study, mixture)
    composed = compose_labels(*components)
    assert composed.images_key == expected.images_key
    assert compute_transfer_gap(composed, expected) < 0.25 < compute_transfer_gap(components[0], expected)


def test_components_with_different_crops_raise(study):
    impulse, gaussian, clean = get_component_labels(study)
    with pytest.raises(ValueError, match="must share"):
        compose_labels(impulse, gaussian[::-1], clean)


def test_zero_shot_training_uses_no_mixture_label_or_pretrained_predictor(study, monkeypatch):
    components = get_component_labels(study)
    for module, name in ((labels, "search_oracle"), (labelling, "read"), (predictor, "load_pretrained")):
        monkeypatch.setattr(module, name, None)
    assert len(check_zero_shot(train_one_epoch(study, compose_labels(*components)))) == 1


def test_predictor_trained_on_mixture_labels_is_not_zero_shot(study):
    for predictors in (train_one_epoch(study, get_labels(study, MIXTURE)), [predictor.load_pretrained()]):
        with pytest.raises(ValueError, match="not zero-shot"):
            check_zero_shot(predictors)


def test_composition_rule_changes_predictor_cache_key(study):
    label_sets = [compose_labels(*get_component_labels(study), rule) for rule in (sum_errors, sum_and_shift_errors)]
    label_sets.append(get_labels(study, MIXTURE))
    assert len({train_one_epoch(study, label_set)[0].notes["key"] for label_set in label_sets}) == 3


@pytest.mark.parametrize("rule", COMPOSITION_RULES.values())
def test_rule_returns_impulse_errors_without_second_noise(rule):
    impulse, clean = np.random.default_rng(0).uniform(1e-3, 1e-2, (2, 7, 8))
    np.testing.assert_allclose(rule(ComponentErrors(impulse, clean, clean, 0.2, 0, np.arange(7.0))), impulse)


def test_rules_add_errors_and_shift_toward_smaller_ratios():
    ratios = np.linspace(0, 1, 11)
    errors = ComponentErrors(np.exp(ratios) - 2, np.full(11, 3.0), np.ones(11), 0.25, 0.4, ratios)
    np.testing.assert_allclose(sum_errors(errors), np.exp(ratios))
    np.testing.assert_allclose(sum_spared_errors(errors), np.exp(ratios) - 0.5)
    np.testing.assert_allclose(sum_and_shift_errors(errors)[:-1], np.exp(ratios[1:]))
