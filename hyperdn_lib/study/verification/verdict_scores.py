"""Records for the rows of notebooks 06 and 07 that have no score file.

These notebooks also save each image's gap, without its parameters, in the scores.parquet behind their verdicts. The
committed labels supply the images and the oracles.
"""

from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from hyperdn_lib.inference.predictor import load_pretrained
from hyperdn_lib.search.labels import LabelSet
from hyperdn_lib.study import baselines, evaluation, pretrained, sources
from hyperdn_lib.study.study import Study
from hyperdn_lib.study.verification import records

NOTEBOOK_NUMBERS = ("06", "07")


def load_labels(study: Study, label_counts: sources.LabelCounts) -> list[LabelSet]:
    """Return the committed labels of each source; raise ValueError if today's source no longer matches them."""
    label_sets = []
    for source, count in label_counts.items():
        if (labels := study.load_committed_labels(source, count)) is None:
            raise ValueError(f"no committed labels match the settings and images of {source.name}")
        label_sets.append(labels)
    return label_sets


def plan_tests(study: Study, row: dict[Any, Any]) -> sources.LabelCounts:
    """Return the whole images on which `row` was scored."""
    return sources.plan_test_images(study.config, row["denoiser"], row["noise"], row["dataset"])


def make_seed_0_selector(study: Study, row: dict[Any, Any]) -> evaluation.ParameterSelector | None:
    """Return seed 0 of the row's method, if it is a shipped model or needs no training."""
    method = row["method"]
    if method in ("hyperdn", "hyperdn+"):
        predictor = load_pretrained("hyperdn") if method == "hyperdn" else pretrained.load_paper_solver_plus()
        return evaluation.make_selectors(method, [predictor])[0]
    if method == "sure":
        return baselines.make_sure_selector(known_sigma=True)
    if method == "mean-label":
        source = sources.make_small_source(study.config, row["denoiser"], row["noise"])
        return baselines.make_mean_label_selector(*load_labels(study, {source: study.config.labels}))
    return None


@cache
def read_verdict_scores(path: Path, modified_ns: int) -> pd.DataFrame:
    """Read scores.parquet. `modified_ns` only invalidates the cache."""
    return pd.read_parquet(path)


def reconstruct_records(study: Study, notebook_directory: Path, row: dict[Any, Any]) -> pd.DataFrame:
    """Return the records behind one table row, without `params`. They are empty if scores.parquet lacks the row."""
    path = notebook_directory / "scores.parquet"
    if not notebook_directory.name.startswith(NOTEBOOK_NUMBERS) or not path.exists():
        return pd.DataFrame()
    scores = read_verdict_scores(path, path.stat().st_mtime_ns)
    for column in {"method", *evaluation.CELL_COLUMNS} & set(row) & set(scores):
        scores = scores[scores[column] == row[column]]
    if scores.empty:
        return pd.DataFrame()
    oracle_records = records.make_oracle_records(*load_labels(study, plan_tests(study, row)))
    found = scores[["method", "seed", "image", "gap_db"]].merge(oracle_records.drop(columns=["method", "seed"]))
    selector = make_seed_0_selector(study, row)
    found.loc[found["seed"] == 0, "selector"] = records.encode_selector(selector.select) if selector else None
    return found.assign(psnr=found["oracle"] - found["gap_db"], scoring="solved")
