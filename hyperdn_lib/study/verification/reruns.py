"""Reruns of whole table rows that have no per-image scores. None of them trains a network."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from hyperdn_lib.data.splits import make_validation_mask
from hyperdn_lib.inference.predictor import Predictor, load_pretrained
from hyperdn_lib.study import baselines, evaluation, few_shot, pretrained, sources
from hyperdn_lib.study.example_denoisers import EXAMPLE_DENOISERS
from hyperdn_lib.study.study import Study
from hyperdn_lib.study.verification.verdict_scores import load_labels, plan_tests

Row = dict[Any, Any]
SHIPPED_MODEL_NOTEBOOKS = ("03_pretraining", "06_cross_resolution", "07_sure_comparison")


def rerun_tuning(study: Study, row: Row) -> pd.DataFrame:
    """Return the scores behind a row of `tuning` or `tuning_start`."""
    name, grey_crops = row["method"], row["dataset"].endswith("-grey-crops")
    (tests,) = study.get_labels(sources.plan_tuning_tests(study.config, row["denoiser"], row["noise"], grey_crops))
    selector = baselines.make_tuning_selector(
        name,
        name.split("-")[0],
        known_level=not name.endswith("-estimated-sigma"),
        predictor=load_pretrained() if name.endswith("-from-prediction") else None,
        optimiser="gradient" if grey_crops else "scipy",
    )
    selectors = {"oracle": [], "hyperdn+": evaluation.make_selectors(name, [load_pretrained()])}.get(name, [selector])
    return evaluation.evaluate_selectors(study, tests, selectors)


def rerun_adaptation(study: Study, row: Row) -> pd.DataFrame:
    """Return the scores behind a row of `own_denoisers`, whose method is "N pairs" or "N noisy images"."""
    denoiser, (count, kind) = EXAMPLE_DENOISERS[row["denoiser"]], row["method"].split(maxsplit=1)
    (tests,) = study.get_labels(sources.plan_adaptation_tests(study.config, denoiser))
    selectors = few_shot.make_adapted_selectors(study, denoiser, int(count), use_clean=kind == "pairs")
    return evaluation.evaluate_selectors(study, tests, selectors)


def rerun_power_law(study: Study, row: Row) -> pd.DataFrame:
    """Return the scores behind a `power-law` row of Table 9, from the committed labels."""
    source = sources.make_small_source(study.config, row["denoiser"], row["noise"])
    labels, tests = load_labels(study, {source: study.config.labels} | plan_tests(study, row))
    return evaluation.evaluate_selectors(study, tests, [baselines.make_power_law_selector(labels)])


def rerun_shipped_model(study: Study, row: Row) -> pd.DataFrame:
    """Return the scores of seed 0, the shipped model, on the committed labels behind a row of notebook 03, 06 or 07."""
    if "dataset" in row:
        (tests,) = load_labels(study, plan_tests(study, row))
    else:  # notebook 03 scores the validation crops of each source
        cell, label_counts = (row["size"], row["denoiser"], row["noise"]), sources.plan_paper_sources(study.config)
        (labels,) = load_labels(study, {s: n for s, n in label_counts.items() if (s.size, s.denoiser, s.noise) == cell})
        tests = labels[make_validation_mask(labels.source.dataset, labels.table["photo"], study.config.validation)]
    plus = pretrained.load_paper_solver_plus()
    predictors = {
        "hyperdn": [load_pretrained("hyperdn")],
        "hyperdn+": [plus],
        "hyperdn+general": [Predictor(plus.models[:1])],
    }
    selectors = evaluation.make_selectors(row["method"], predictors.get(row["method"], []))
    return evaluation.evaluate_selectors(study, tests, selectors)


def is_cheap_tuning(row: Row) -> bool:
    """Return whether rerunning the row takes only a few seconds."""
    return row["denoiser"] in ("gaussian-blur", "l2-tv") and not row["seconds"] > 0.5  # the oracle's is NaN


def find_rerun(notebook: str, table_name: str, row: Row) -> tuple[Callable[[Study, Row], pd.DataFrame], bool]:
    """Return the function that reruns `row`, and whether it is quick enough to run by default."""
    if table_name in ("tuning", "tuning_start"):
        return rerun_tuning, is_cheap_tuning(row)
    if table_name == "own_denoisers":
        return rerun_adaptation, (row["denoiser"], row["method"]) == ("blend", "2 pairs")
    if row.get("method") == "power-law":
        return rerun_power_law, row["dataset"] != "urban100"
    if notebook in SHIPPED_MODEL_NOTEBOOKS and row["method"] in ("hyperdn", "hyperdn+", "hyperdn+general", "oracle"):
        is_quick_cell = row["denoiser"] == "l2-tv-bregman" and row.get("dataset") not in ("urban100", "bsds500-rest")
        return rerun_shipped_model, is_quick_cell or row["method"] == "oracle"
    raise ValueError("no per-image scores are stored for this row: run its notebook again")
