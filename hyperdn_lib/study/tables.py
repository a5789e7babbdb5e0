"""Summary tables of labels, ablations and tuning, and their formatting."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hyperdn_lib.data.datasets import get_short_name
from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.search.grid import compute_axis_profiles
from hyperdn_lib.search.labels import LabelSet
from hyperdn_lib.study import paper
from hyperdn_lib.study.evaluation import (
    ParameterSelector,
    evaluate_selectors,
    get_param_column,
    summarise_scores,
)
from hyperdn_lib.study.study import Study

STEEP_RISE_DB = 0.02  # over a tenth of a decade


def compute_edge_fraction(labels: LabelSet, steep: bool = False) -> float:
    """Return the fraction of labels whose δ or λ is at a bound. The bounds of γ are the paper's, and do not count.

    With `steep`, count only labels whose PSNR still rises towards that bound by more than `STEEP_RISE_DB`.
    """
    space, is_on_edge = labels.source.resolved_denoiser.space, np.zeros(len(labels), bool)
    for index, (hyperparameter, axis) in enumerate(zip(space.hyperparameters, space.axes, strict=True)):
        profiles = compute_axis_profiles(labels.surfaces, index)
        for bound, inner in ((0, 1), (-1, -2)) if hyperparameter.role != "gamma" else ():
            rise_db = (profiles[:, bound] - profiles[:, inner]) * 0.1 / abs(axis[bound] - axis[inner])
            is_at_bound = np.isclose(labels.points[:, index], axis[bound], atol=1e-6)
            is_on_edge |= is_at_bound & ((rise_db > STEEP_RISE_DB) | (not steep))
    return float(is_on_edge.mean())


def describe_labels(label_sets: Sequence[LabelSet]) -> pd.DataFrame:
    """Return Table 4, extended with each source's label count, fraction of labels at a bound, and cost."""
    return pd.DataFrame(
        {
            "dataset": get_short_name(labels.source.dataset),
            "size": labels.source.size,
            "denoiser": labels.source.resolved_denoiser.name,
            "noise": labels.source.resolved_noise.label,
            "labels": len(labels),
            "oracle_psnr": labels.table["psnr"].mean(),
            "on_edge": compute_edge_fraction(labels),
            "on_steep_edge": compute_edge_fraction(labels, steep=True),
            "core_seconds": labels.table["seconds"].mean(),
        }
        for labels in label_sets
    )


def add_relative_errors(scores: pd.DataFrame) -> pd.DataFrame:
    """Add the column `relative_error`: the mean over the parameters of |selected / best − 1|, as in Table 7."""
    names = [column.removeprefix("best_") for column in scores if column.startswith("best_")]
    errors = pd.concat([(scores[name] / scores[f"best_{name}"] - 1).abs() for name in names], axis=1)
    return scores.assign(relative_error=errors.mean(axis=1))


def summarise_ablation(scores: pd.DataFrame, paper_table: str = "") -> pd.DataFrame:
    """Return `summarise_scores`, with the paper's measure of relative parameter error."""
    errors = add_relative_errors(scores)["relative_error"]
    summary = summarise_scores(scores, paper_table)
    return summary.assign(
        relative_error=summary["method"].map(errors.groupby(scores["method"]).mean()),
        paper_relative_error=[paper.get_value(paper_table, row, "value") for row in summary.to_dict("records")],
    )


def collect_histories(predictors: Sequence[Predictor]) -> pd.DataFrame:
    """Return the training histories of `predictors` as one table, with each predictor's index as `seed`."""
    return pd.concat(
        pd.DataFrame(predictor.notes["history"]).assign(seed=seed) for seed, predictor in enumerate(predictors)
    )


def evaluate_tuning(study: Study, tests: LabelSet, selectors: Sequence[ParameterSelector]) -> pd.DataFrame:
    """Return `summarise_scores` with further columns.

    `percent` is the gap relative to the oracle's PSNR, `strength` is the ratio of the main parameter to the oracle's,
    and `calls` and `seconds` are the cost for one image.
    """
    scores = evaluate_selectors(study, tests, selectors)
    candidates = map(get_param_column, ("lam", "T", *tests.source.resolved_denoiser.space.names))
    main = next(column for column in candidates if column in scores)
    scores = scores.assign(
        dataset=scores["dataset"] + ("-grey-crops" if tests.source.grey else ""),
        percent=100 * scores["gap_db"] / scores["oracle"],
        strength=scores[main] / scores[f"best_{main}"],
    )
    extra_columns = scores.groupby("method").agg(
        percent=("percent", "mean"),
        worst_percent=("percent", "max"),
        strength=("strength", "median"),
        calls=("calls", "mean"),
        seconds=("seconds", "mean"),
    )
    return summarise_scores(scores).join(extra_columns, on="method")


def hide_missing(table: pd.DataFrame) -> pd.DataFrame:
    """Replace NaN with the empty string."""
    return table.astype(object).where(table.notna(), "")


def pivot_tuning(table: pd.DataFrame, column: str = "percent") -> pd.DataFrame:
    """Return one column of `evaluate_tuning`, with a row for each method and a column for each denoiser and noise."""
    rows = table if column == "psnr" else table[table["method"] != "oracle"]
    return rows.assign(cell=rows["denoiser"] + ", " + rows["noise"]).pivot_table(column, "method", "cell", sort=False)


def pivot_gaps(summary: pd.DataFrame, rows: Sequence[str], column: str = "method", digits: int = 3) -> pd.DataFrame:
    """Return a wide table of "gap ± std (paper: gap)", indexed by the columns `rows`, without the oracle."""
    summary = summary[summary["method"] != "oracle"]
    entries = [
        f"{row.gap_db:.{digits}f}"
        + (f" ± {row.std:.{digits}f}" if row.seeds > 1 else "")
        + (
            f" (paper: {row.paper_gap_db:.2f})"
            if pd.notna(row.paper_gap_db) and not row.method.startswith("hyperdn+")
            else ""
        )
        for row in summary.itertuples()
    ]
    wide = summary.assign(entry=entries).pivot_table("entry", list(rows), column, aggfunc="first", sort=False)
    return wide.fillna("").rename_axis(columns=None)
