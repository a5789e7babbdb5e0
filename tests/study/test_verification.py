import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from click.testing import CliRunner

from hyperdn_lib.cli import main
from hyperdn_lib.denoisers.tv import bregman
from hyperdn_lib.inference.predictor import load_pretrained
from hyperdn_lib.predictor.trained_model import TrainedModel
from hyperdn_lib.study import baselines, evaluation, profiles, sources
from hyperdn_lib.study.study import Study
from hyperdn_lib.study.verification import rebuilding, records

SOLVER = "l2-tv-bregman"


@pytest.fixture(scope="module")
def saved_results(tmp_path_factory):
    """Table 3 with a row for each kind of check. Methods are renamed and reordered after their evaluation."""
    study = Study("quick", {"jobs": 1}, tmp_path_factory.mktemp("results"), "06_test")
    (tests,) = study.get_labels({sources.make_small_source(study.config, SOLVER, "gaussian"): 3})
    selectors = evaluation.make_selectors("hyperdn", [load_pretrained("hyperdn")])
    selectors += [evaluation.ParameterSelector("fixed", lambda *_, s=s: {"lam": 0.05 + s / 50}, s) for s in (0, 1)]
    selectors += [baselines.make_tuning_selector("r2r", "r2r")]
    table = evaluation.summarise_scores(evaluation.evaluate_selectors(study, tests, selectors))
    study.save_table(table[::-1].replace("fixed", "renamed").assign(ms=1.5), "table3_rows")
    return study.output_directory


@pytest.fixture
def directory(saved_results, tmp_path):
    return shutil.copytree(saved_results, tmp_path / "results")


def run_verify(directory, *arguments):
    return CliRunner().invoke(main, ["verify", "--results", str(directory), *arguments], catch_exceptions=False)


def test_unchanged_results_pass_every_kind_of_check(directory):
    result = run_verify(directory, "--table", "3", "--images", "2")
    assert result.exit_code == 0, result.output
    assert "oracle search: 1; selection and solve: 2; solve at stored parameters: 1" in result.output
    assert result.output.count("solve at stored parameters, seed 1") == 2


@pytest.mark.parametrize(
    ("filename", "column", "message"),
    [
        ("06_test/table3_rows.csv", "gap_db", "gap_db from stored scores"),
        ("06_test/table3_rows.csv", "std", "std from stored scores"),
        ("06_test/table3_rows.csv", "ms", "has been edited"),
        ("table3.csv", "gap_db", "differs from"),
    ],
)
def test_edited_table_fails(directory, filename, column, message):
    table = pd.read_csv(directory / filename)
    table.loc[2, column] += 0.001
    table.to_csv(directory / filename, index=False)
    result = run_verify(directory)
    assert result.exit_code == 1
    assert any("FAILED" in line and message in line for line in result.output.splitlines())


def list_failed_checks(result):
    return {line.split("  ")[-1].split(",")[0] for line in result.output.splitlines() if line.startswith("    FAILED")}


def test_changed_solver_fails(directory, monkeypatch):
    solve = bregman.solve_l2_tv_bregman
    monkeypatch.setattr(bregman, "solve_l2_tv_bregman", lambda y, lam: 0.99 * solve(y, lam))
    result = run_verify(directory)
    assert result.exit_code == 1
    assert list_failed_checks(result) == {"oracle search", "selection and solve", "solve at stored parameters"}


def test_changed_inference_fails(directory, monkeypatch):
    predict_images = TrainedModel.predict_images
    monkeypatch.setattr(TrainedModel, "predict_images", lambda *arguments: predict_images(*arguments) + 0.2)
    assert list_failed_checks(run_verify(directory)) == {"selection and solve"}


def test_table_without_scores_fails(directory):
    (directory / "06_test/table3_rows.scores.parquet").unlink()
    result = run_verify(directory)
    assert result.exit_code == 1 and "no per-image scores" in result.output


def test_unknown_table_names_the_available_ones(directory):
    result = run_verify(directory, "--table", "4")
    assert result.exit_code == 1 and "table4; it has: table3" in result.output


def test_score_file_cannot_name_an_unlisted_function():
    assert rebuilding.rebuild_selector(json.dumps({"function": "print", "args": [], "keywords": {}}), {}) is None


def test_rebuilt_sources_have_the_original_settings():
    config = profiles.load_profile()
    label_counts = sources.plan_impulse_specialist(config) | sources.plan_paper_sources(config)
    label_counts |= sources.plan_few_shot_tests(config, sources.make_diffpir(config, points=13, zeta=0.5))
    label_counts |= sources.plan_test_images(config, "huber-tv-admm", "bw-impulse", "bundled-test")
    for source in label_counts:
        rebuilt = rebuilding.rebuild_source(records.encode_source(source))
        assert rebuilt.settings == source.settings and replace(rebuilt, denoiser=source.denoiser) == source
