"""The ablation lab: on the committed features without any data set, and on a small task of bundled images."""

import os
import re
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import hyperdn_lib as hd
from hyperdn_lib.data.datasets import DataError
from hyperdn_lib.predictor.encoders import BUNDLED_BACKBONE, ConvNeXt, Encoder
from hyperdn_lib.predictor.heads import PlainHead, SlotAffine
from hyperdn_lib.predictor.training import train_network
from hyperdn_lib.predictor_plus.losses import compute_regret_loss
from hyperdn_lib.search import labelling
from hyperdn_lib.search.labels import Source
from hyperdn_lib.study import paths, profiles, sources
from hyperdn_lib.study.intervals import compute_difference_interval
from hyperdn_lib.study.lab import features, runs, summary, task, variants
from hyperdn_lib.study.lab.comparison import compare_variants
from hyperdn_lib.study.lab.features import FEATURES_PATH, FrozenFeatures
from hyperdn_lib.study.study import Study
from hyperdn_lib.study.verification.verify import find_tables

COMMITTED_DIRECTORY = paths.get_committed_directory()
SHORT_TRAINING = {"step_count": 6, "labels_per_source": 64}
MIXTURE_SOURCE = "huber-tv-admm_bw-impulse+gaussian_bsds500_96"
HAS_BSDS500 = Path(os.environ.get("HYPERDN_DATA", ""), "bsds500").is_dir()


class HistogramEncoder(Encoder):
    width = 8
    uses_precomputed_features = True

    def prepare(self, y):
        return np.histogram(np.abs(np.diff(y, axis=0)), self.width, (0, 1), density=True)[0]

    def forward(self, batch):
        return batch


class ConstantHead(nn.Module):
    """Predicts δ = 0.08 and λ = 0.05, whatever the training does."""

    def __init__(self, width):
        super().__init__()

    def forward(self, h, condition):
        return 0 * h[:, :3] + torch.tensor([0.08, 0.05, 1]).log10()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERDN_DATA", str(tmp_path / "absent"))  # reading any data set would raise DataError
    return Study("quick", {"jobs": 1}, str(tmp_path), "08_ablations")


@pytest.fixture(scope="module")
def small_directory(tmp_path_factory):
    """A results directory with labels and features of 32×32 crops of the bundled photographs."""
    study = Study("quick", {"jobs": 1}, str(tmp_path_factory.mktemp("small")))
    label_counts = {Source("huber-tv-admm", noise, "bundled-train", 32): 5 for noise in ("bw-impulse", "gaussian")}
    label_counts[Source("huber-tv-admm", "bw-impulse+gaussian", "bundled-test", 32)] = 4
    features.write_features(study.output_directory, study.get_labels(label_counts, save=True))
    return study.output_directory


@pytest.fixture
def small_study(study, small_directory, monkeypatch):
    monkeypatch.setattr(task, "HELD_OUT_FRACTION", 0.5)  # the pool has only five photographs
    study.committed_directory = small_directory
    return study


def compare_briefly(study, changes, **options):
    return compare_variants(study, {"changed": changes}, SHORT_TRAINING, seed_count=2, **options)


def test_committed_features_cover_table_2_and_the_13_sources():
    counts = {part.labels.source: len(part.features) for part in features.read_features(COMMITTED_DIRECTORY)}
    config = profiles.load_profile("laptop")
    assert all(counts[source] >= count for source, count in sources.plan_paper_sources(config).items())
    assert sorted(counts.values())[-2:] == [5000, 5000] and list(counts.values())[-1] == 300 and len(counts) == 14
    assert (COMMITTED_DIRECTORY / FEATURES_PATH).stat().st_size <= 10e6


def test_no_test_photograph_is_in_any_training_source():
    committed = task.load_task(COMMITTED_DIRECTORY)
    training_photos = {photo for part in committed.sources.values() for photo in part.labels.table["photo"]}
    assert all(training_photos.isdisjoint(committed.get_test_photos(test_set)) for test_set in committed.tests)
    assert len(committed.zero_shot_sources) == 11 and not any("+" in name for name in committed.zero_shot_sources)


@pytest.mark.skipif(not HAS_BSDS500, reason="needs BSDS500 under HYPERDN_DATA")
def test_committed_features_match_the_current_code():
    tensors = load_file(COMMITTED_DIRECTORY / FEATURES_PATH)
    for part in features.read_features(COMMITTED_DIRECTORY):
        expected = (features.compute_features(part.labels[[-1]]) - tensors["mean"]) / tensors["std"]
        np.testing.assert_allclose(part.features[-1:], expected, rtol=2e-3, atol=5e-3)


def test_stored_features_are_channel_statistics_of_the_backbone(small_directory):
    tensors, part = load_file(small_directory / FEATURES_PATH), features.read_features(small_directory)[-1]
    y = (part.labels.make_sample(2)[1].image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        stages = ConvNeXt(BUNDLED_BACKBONE, pretrained=True).backbone(torch.tensor(y).float().permute(2, 0, 1)[None])
    maps = stages[1][0].flatten(1).numpy()
    actual = FrozenFeatures(stages=[1])(torch.tensor(part.features * tensors["std"] + tensors["mean"]))[2]
    expected = np.concatenate([maps.mean(axis=1), np.log(maps.std(axis=1, ddof=1))])
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_features_of_other_images_raise(small_directory, tmp_path):
    directory = shutil.copytree(small_directory, tmp_path / "copy")
    labels = features.read_features(directory)[0].labels
    labelling.write_labels(labels.table[::-1], labels.source, directory / "labels" / f"{labels.name}.parquet")
    with pytest.raises(DataError, match="features of other images.*tools.lab_features"):
        features.read_features(directory)
    (directory / FEATURES_PATH).write_bytes(b"truncated")
    with pytest.raises(DataError, match="missing or damaged"):
        features.read_features(directory)


def test_interpolated_gaps_match_the_solver(small_study):
    gaps = compare_briefly(small_study, {"head": ConstantHead}).gaps["changed"]["mixture"]
    labels = task.load_task(small_study.committed_directory).tests["mixture"][0].labels
    for index in range(len(labels)):
        x, noisy = labels.make_sample(index)
        expected = labels.rows[index]["psnr"] - hd.psnr(hd.solve(noisy.image, "huber-tv-admm", delta=0.08, lam=0.05), x)
        assert gaps[:, index] == pytest.approx(expected, rel=0.1, abs=0.1)  # the grid has only 7 × 6 points


def test_table_has_paired_differences_and_is_saved(study):
    result = compare_variants(study, {"plain": {"head": PlainHead}}, SHORT_TRAINING, seed_count=3, name="comparison")
    table = pd.read_csv(study.get_output_path("comparison.csv")).set_index(["variant", "test_set"])
    assert list(table) == ["gap_db", "difference_db", "ci_lower_db", "ci_upper_db", "seed_count", "label_count"]
    assert len(table) == 4 and set(table["seed_count"]) == {3} and set(table["label_count"]) == {128}
    plain, baseline = table.loc["plain"], table.loc["baseline"]
    np.testing.assert_allclose(plain["difference_db"], plain["gap_db"] - baseline["gap_db"], atol=1e-3)
    assert (plain["ci_lower_db"] < plain["difference_db"]).all() and (
        plain["difference_db"] < plain["ci_upper_db"]
    ).all()
    assert result.gaps["plain"]["mixture"].shape == (3, 300) and study.get_output_path("comparison.png").exists()
    with pytest.raises(ValueError, match="no table of gaps"):  # `hyperdn verify` has no scores for it
        find_tables(study.output_directory)


@pytest.mark.slow
def test_default_comparison_has_narrow_intervals_that_exclude_the_papers_lead(study):
    heads = {"plain-mlp": {"head": PlainHead}, "slot-affine": {"head": SlotAffine}}
    table = compare_variants(study, heads).table.set_index("test_set")
    half_widths = (table["ci_upper_db"] - table["ci_lower_db"]) / 2
    assert half_widths["single-noises"].max() <= 0.02 and half_widths["mixture"].max() <= 0.2
    assert table.loc["mixture", "ci_upper_db"].max() < 0.50 - 0.23  # the smaller of the leads in the paper's Table 7
    assert table.loc["single-noises", "gap_db"].max() < 0.25 and set(table["seed_count"]) == {10}


def test_equivalent_variant_has_zero_difference_for_every_seed(study):
    result = compare_briefly(study, {"encoder": lambda: FrozenFeatures(stages=[0, 1])})
    gaps = result.gaps["changed"]["mixture"]
    assert np.array_equal(gaps, result.gaps["baseline"]["mixture"]) and not np.array_equal(*gaps)
    assert all("has no effect" in finding for finding in result.findings)


def test_each_setting_changes_the_result(study, capsys):
    changes = {
        "head": {"head": PlainHead},
        "lazy head": {"head": lambda width: nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(3))},
        "lazy trunk": {"trunk": lambda width: nn.Sequential(nn.LazyLinear(width), nn.LazyBatchNorm1d())},
        "loss": {"loss": compute_regret_loss},
        "one-hot code": {"noise_code": variants.encode_noise_one_hot},
        "constant code": {"noise_code": variants.encode_noise_constant},
        "width": {"width": 16},
        "dropout": {"dropout": 0.5},
        "labels": {"labels_per_source": 10},
        "sources": {"sources": [MIXTURE_SOURCE, "nll-tv_poisson_bsds500_96"]},
        "stages": {"encoder": lambda: FrozenFeatures(stages=[0])},
    }
    table = compare_variants(study, changes, SHORT_TRAINING, seed_count=2).table.query("test_set == 'mixture'")
    assert table["gap_db"].nunique() == len(changes) + 1 and np.isfinite(table["ci_upper_db"]).all()
    assert table.set_index("variant")["label_count"]["labels"] == 20
    assert "`sources` trains on the tested mixture" in capsys.readouterr().out


@pytest.mark.parametrize("labels_per_source", [3, 700])
def test_step_count_does_not_depend_on_label_count(study, labels_per_source):
    batch_sizes = []

    def compute_counted_loss(network, outputs, batch):
        batch_sizes.append(len(outputs))
        return outputs.square().mean()

    settings = variants.Settings(loss=compute_counted_loss, labels_per_source=labels_per_source, step_count=7)
    runs.run_seed(COMMITTED_DIRECTORY, settings, 0, study.cache)
    assert len(batch_sizes) == 7


def test_cache_is_reused_until_the_code_changes(study, capsys):
    compare_briefly(study, {"head": lambda width: nn.Linear(width, 3)})
    assert "for 4 training runs" in capsys.readouterr().out
    compare_briefly(study, {"head": lambda width: nn.Linear(width, 3)})
    assert "Estimated time" not in capsys.readouterr().out and study.cache.hit_counts["lab seeds"] == 4
    compare_briefly(study, {"head": lambda width: nn.Linear(width, 3, bias=False)})
    assert "for 2 training runs" in capsys.readouterr().out


def test_pixel_variant_reports_its_data_and_time_before_reading_any(study, capsys):
    assert compare_variants(study, {"pixels": {"encoder": HistogramEncoder}}, dry_run=True) is None
    report = capsys.readouterr().out
    assert (
        "10,300 noisy crops from the data sets bsds500 and bsds500-val" in report and "for 20 training runs" in report
    )
    with pytest.raises(DataError, match="HYPERDN_DATA"):
        compare_variants(study, {"pixels": {"encoder": HistogramEncoder}})
    assert "Estimated time" in capsys.readouterr().out and not any(study.cache.directory.rglob("*.json"))


@pytest.mark.parametrize("encoder", [HistogramEncoder, lambda: ConvNeXt(BUNDLED_BACKBONE, [0], pretrained=True)])
def test_pixel_variant_trains_beside_a_frozen_baseline(small_study, encoder):
    table = compare_briefly(small_study, {"encoder": encoder}).table
    assert table["gap_db"].nunique() == 4 and np.isfinite(table["difference_db"]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"widht": 3}, "unknown setting 'widht'; use width"),
        (PlainHead, "changes must be a dictionary"),
        ({"head": nn.LazyLinear(3)}, "head must be a class or a function"),
        ({"head": lambda width: nn.LazyLinear(2)}, r"head must return the shape \(2, 3\); got \(2, 2\)"),
        ({"trunk": lambda width: nn.Linear(5, width)}, "shapes cannot be multiplied"),
        ({"trunk": lambda width: nn.LazyLinear(width), "dropout": 0.1}, "dropout applies only to the default trunk"),
        ({"loss": lambda network, outputs, batch: outputs}, "scalar"),
        ({"labels_per_source": 0}, "labels_per_source must be a positive integer"),
        ({"dropout": 1}, "dropout must be"),
        ({"sources": ["gaussian"]}, "sources must be a list of names from .*l2-tv-bregman"),
        ({"encoder": lambda: FrozenFeatures(stages=[2])}, "stages 0 and 1"),
    ],
)
def test_invalid_variant_raises_before_any_training(study, changes, message):
    with pytest.raises(ValueError, match=f"variant 'changed' cannot train: .*{message}"):
        compare_briefly(study, changes)
    assert not any(study.cache.directory.rglob("*.json"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variants": {}}, "variants must be a dictionary"),
        ({"variants": {"baseline": {}}}, "reserved"),
        ({"variants": {"a": {}}, "seed_count": 1}, "seed_count"),
        ({"variants": {"a": {}}, "effect_db": 0}, "effect_db"),
    ],
)
def test_invalid_arguments_raise(study, arguments, message):
    with pytest.raises(ValueError, match=message):
        compare_variants(study, **arguments)


def simulate_differences(rng, seed_count, photo_std):
    """Paired differences with zero mean on 60 photographs: a seed's effect, a photograph's, and their interaction."""
    shapes_and_stds = ((seed_count, 1), 0.1), ((1, 60), photo_std), ((seed_count, 60), 0.5)
    return sum(rng.normal(0, std, shape) for shape, std in shapes_and_stds)


def test_planned_seed_count_detects_the_effect_with_the_stated_power():
    rng, photos = np.random.default_rng(0), np.arange(60)
    pilots = [summary.compute_detectable_effects(simulate_differences(rng, 10, 0.1), photos) for _ in range(30)]
    effect = np.mean([effects[40] for effects in pilots])
    trials = (simulate_differences(rng, 40, 0.1) + effect for _ in range(400))
    power = np.mean([compute_difference_interval(trial, 0 * trial, photos).lower > 0 for trial in trials])
    assert 0.74 < power < 0.92


@pytest.mark.parametrize(
    ("effect_db", "expected"),
    [(1, "10 seeds are enough"), (0.08, r"needs seed_count=\d\d, which takes about"), (0.001, "Even 1,000 seeds")],
)
def test_required_seeds_are_described(effect_db, expected):
    differences = simulate_differences(np.random.default_rng(0), 10, 0.1)
    assert re.search(expected, summary.describe_required_seeds(differences, np.arange(60), effect_db, 2))


@pytest.mark.slow
@pytest.mark.skipif(not HAS_BSDS500, reason="needs BSDS500 under HYPERDN_DATA")
def test_interpolated_mean_gap_of_the_baseline_matches_the_solver():
    """With `pytest -s`, this prints the figures in docs/ablations.md."""
    committed, settings = task.load_task(COMMITTED_DIRECTORY), variants.Settings()
    network, parts = runs.initialise_network(committed, settings, 0), runs.select_training_sets(committed, settings)
    datasets = [runs.LabDataset(part, network, settings) for part in parts]
    train_network(network, datasets, runs.make_training_config(settings, parts))
    for test_set, tolerance in (("single-noises", 0.03), ("mixture", 0.12)):
        interpolated, solved = [], []
        for part in committed.tests[test_set]:
            dataset = runs.LabDataset(part[:100], network, settings)
            interpolated += runs.measure_gaps(dataset, 100)
            batch, space = dataset.make_batch(torch.arange(100)), part.labels.source.resolved_denoiser.space
            points = network.decode_outputs(network(batch.inputs, batch.condition), batch.denoiser).detach().numpy()
            for index, point in enumerate(np.clip(points, space.lower, space.upper)):
                x, noisy = part.labels.make_sample(index)
                u = hd.solve(noisy.image, batch.denoiser, **space.decode_point(point))
                solved.append(part.labels.rows[index]["psnr"] - hd.psnr(u, x))
        print(f"{test_set}: interpolated {np.mean(interpolated):.2f} dB, solved {np.mean(solved):.2f} dB")
        assert np.mean(interpolated) == pytest.approx(np.mean(solved), abs=tolerance)
