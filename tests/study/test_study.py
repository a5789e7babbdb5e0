import json
import os

import pandas as pd
import pytest

import hyperdn_lib as hd
from hyperdn_lib.inference.predictor import load_pretrained
from hyperdn_lib.predictor import losses, training
from hyperdn_lib.predictor.dataset import LabelDataset
from hyperdn_lib.predictor.network import Network
from hyperdn_lib.predictor.training import TrainingConfig
from hyperdn_lib.predictor_plus.encoders import StatisticsEncoder
from hyperdn_lib.search import labelling
from hyperdn_lib.study import evaluation, experiments, paths, profiles, sources
from hyperdn_lib.study.study import Study
from hyperdn_lib.study.verification.records import hash_weights


@pytest.fixture
def study(tmp_path):
    return Study("quick", {"jobs": 1}, tmp_path)


def test_score_matches_direct_solve_and_follows_edited_selector(study):
    (tests,) = study.get_labels(sources.plan_test_crops(study.config, "l2-tv", "gaussian"))
    x, noisy = tests.make_sample(1)
    for lam in (0.05, 0.2):
        scores = evaluation.evaluate_selectors(
            study, tests, [evaluation.ParameterSelector("fixed", lambda noisy, source, lam=lam: {"lam": lam})]
        )
        row = scores.query("method == 'fixed' and image == 1").iloc[0]
        assert row["psnr"] == pytest.approx(hd.psnr(hd.solve(noisy.image, "l2-tv", lam=lam), x), abs=0.01)
        assert row["gap_db"] == pytest.approx(hd.oracle(noisy.image, x, "l2-tv").psnr - row["psnr"], abs=0.01)


def test_summary_averages_over_images_then_seeds():
    cell = {"method": "hyperdn", "dataset": "kodak24", "denoiser": "l2-tv-bregman", "noise": "gaussian", "psnr": 30}
    scores = pd.DataFrame(
        cell | {"seed": seed, "gap_db": gap} for seed, gap in [(0, 0.1), (0, 0.3), (1, 0.3), (1, 0.5)]
    )
    row = evaluation.summarise_scores(scores, "3").iloc[0]
    assert row[["gap_db", "std", "seeds", "images", "paper_gap_db"]].tolist() == pytest.approx(
        [0.3, 0.02**0.5, 2, 2, 0.27]
    )


def test_committed_labels_are_complete_and_share_crops(study):
    config, crops = profiles.load_profile("laptop"), set()
    label_counts = (
        sources.plan_paper_sources(config)
        | sources.plan_paper_extra(config)
        | sources.plan_converged_sources(config)
        | sources.plan_converged_extra(config)
        | sources.plan_gaussian_specialist(config)
        | sources.plan_impulse_specialist(config)
        | sources.plan_mixture_components(config, "huber-tv-admm", "bw-impulse+gaussian", config.mixed_labels)
        | sources.plan_mixture_components(config, "huber-tgv-120", "rgb-impulse+gaussian", config.mixed_labels)
    )
    for source, count in label_counts.items():
        table, metadata = labelling.read(study.committed_directory / "labels" / f"{source.name}.parquet")
        assert json.loads(metadata.get("settings", "null")) in (source.settings, None)
        rows = table.to_dict("records")
        assert len(rows) == count, source.name
        if source.size == config.size:
            crops.add(tuple((row["photo"], row["top"], row["left"], row["window"]) for row in rows[: config.labels]))
    assert len(crops) == 1


def test_committed_checkpoint_equals_pretrained_model(tmp_path):
    study = Study("quick", out=tmp_path)
    (loaded,) = experiments.train_hyperdn(study)
    assert hash_weights(loaded.network) == hash_weights(load_pretrained("hyperdn").network)
    assert loaded.notes["seed"] == 0 and not study.cache.directory.exists()


def test_checkpoints_minimise_their_validation_criteria(study):
    label_sets = study.get_labels({sources.make_small_source(study.config, "l2-tv", "gaussian"): 15})
    training_config = TrainingConfig(
        losses.compute_slot_mse,
        epochs=30,
        batch_size=4,
        learning_rate=0.03,
        warmup_fraction=0.9,
        validation_fraction=0.2,
        validation_count=30,
    )
    trained = study.train(lambda: Network(StatisticsEncoder(8), hidden=8), label_sets, training_config, 1)
    history = pd.DataFrame(trained[0].notes["history"])
    assert history["validation_loss"].idxmin() < 29
    _, validation = training.split_datasets([LabelDataset(label_sets[0], trained[0].network)], 0.2)
    scores = training.validate_network(trained[0].network, validation, training_config)
    assert scores["validation_loss"] == pytest.approx(history["validation_loss"].min(), rel=1e-3)


def test_committed_labels_load_only_on_request(tmp_path, monkeypatch):
    source = sources.make_small_source(profiles.load_profile(), "l2-tv", "gaussian")
    Study("quick", {"jobs": 1}, tmp_path / "committed").get_labels({source: 3}, save=True)
    monkeypatch.setattr(paths, "get_committed_directory", lambda: tmp_path / "committed")
    for is_requested in (False, True):
        study = Study(
            "quick", {"committed": ["labels"] if is_requested else [], "jobs": 1}, tmp_path / str(is_requested)
        )
        study.get_labels({source: 2})
        assert (
            study.cache.hit_counts["committed labels"] == 2 * is_requested
            and study.cache.directory.exists() != is_requested
        )


def test_committed_oracles_load_when_count_exceeds_test_set(tmp_path, monkeypatch):
    label_counts = sources.plan_test_images(
        profiles.load_profile("quick", {"test_images": 100, "test_size": 0}), "l2-tv", "gaussian", "bundled-test"
    )
    Study("quick", {"jobs": 1}, tmp_path / "committed").get_labels(label_counts, save=True)
    monkeypatch.setattr(paths, "get_committed_directory", lambda: tmp_path / "committed")
    study = Study("quick", {"committed": ["labels"]}, tmp_path / "mine")
    assert len(study.get_labels(label_counts)[0]) == study.cache.hit_counts["committed labels"] == 2


@pytest.mark.parametrize("out", [None, paths.get_committed_directory()])
def test_laptop_notebook_does_not_overwrite_committed_results(out):
    assert (
        Study("laptop", out=out).get_output_path("table3.csv")
        == paths.get_results_directory() / "laptop-live" / "table3.csv"
    )


def test_top_level_holds_only_numbered_tables_and_figures():
    names = {path.name for path in paths.get_committed_directory().iterdir() if path.is_file()}
    expected = {f"table{n}.csv" for n in range(1, 10)} | {f"figure{n}.png" for n in range(1, 7)}
    assert names == expected | {"README.md", "manifest.json"}


def test_manifest_records_commit_of_every_binary_file():
    files = json.loads((paths.get_committed_directory() / "manifest.json").read_text())["files"]
    saved = [*paths.get_committed_directory().glob("labels/*"), *paths.get_committed_directory().glob("checkpoints/*")]
    assert set(files) == {f"{path.parent.name}/{path.name}" for path in saved}
    assert all(len(commit) >= 40 for commit in files.values())


def test_gpu_selector_runs_in_main_process(tmp_path):
    study = Study("quick", {"jobs": 2}, tmp_path)
    (tests,) = study.get_labels({sources.make_small_source(study.config, "l2-tv", "gaussian"): 6})
    scores = evaluation.evaluate_selectors(
        study,
        tests,
        [evaluation.ParameterSelector("gpu", lambda sample, source: {"lam": 1 / os.getpid()}, device="cuda")],
    )
    assert scores.query("method == 'gpu'")["lam"].tolist() == [1 / os.getpid()] * 6


def test_parameter_named_like_score_column_does_not_overwrite_it(study):
    denoiser = hd.Denoiser(lambda y, noise, method: y / (1 + noise), noise=(0.01, 1), method={"a", "b"})
    (tests,) = study.get_labels({sources.make_small_source(study.config, denoiser, "gaussian"): 2})
    selector = evaluation.ParameterSelector("fixed", lambda sample, source: {"noise": 0.5, "method": "b"})
    scores = evaluation.evaluate_selectors(study, tests, [selector])
    summary = evaluation.summarise_scores(scores)
    assert summary[["method", "noise", "images"]].to_numpy().tolist() == [
        [m, "gaussian", 2] for m in ("fixed", "oracle")
    ]
    assert scores["param_noise"].dropna().tolist() == [0.5, 0.5]
