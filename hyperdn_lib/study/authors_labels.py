"""The authors' oracle labels for DiffPIR and CBM3D, and the rule c·σᵏ scored on them.

The labels include no images, so the rule receives the true noise level σ, not an estimate.
"""

import io
import tarfile
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch

from hyperdn_lib.data.authors_files import ORACLE_LABELS, fetch_authors_file
from hyperdn_lib.utils.rng import make_rng


def convert_record(record: dict[str, Any]) -> dict[str, Any]:
    """Convert one of the authors' records to a row of `read_authors_labels`."""
    sigma, params = record["noise_sigma"], record["optimal_param"]
    row = {"sigma": sigma, "psnr": record["best_score"]}
    if "lambda" in params:
        return row | {"target": params["lambda"] * sigma**2}
    search = record["search_info"]
    return row | {"target": params["sigma_psd"], "grid": search["sigma_psd_values"], "curve": search["psnr_values"]}


@cache
def read_authors_labels(denoiser: str, split: str) -> pd.DataFrame:
    """Return the labels of `denoiser` ("diffpir" or "cbm3d") on the "train" or "val" split of WED.

    The columns are the noise level `sigma`, the optimal parameter `target` and its `psnr`. The target is λσ² for
    DiffPIR, and the assumed noise level for CBM3D, which also has the `curve` of PSNR at each value in `grid`.
    """
    if denoiser not in ("diffpir", "cbm3d") or split not in ("train", "val"):
        raise ValueError(f"expected diffpir or cbm3d, and train or val; got denoiser={denoiser!r}, split={split!r}")
    with tarfile.open(fetch_authors_file(ORACLE_LABELS)) as archive:
        member = next(member for member in archive if member.isfile() and f"/{denoiser}_wed256_{split}_" in member.name)
        content = archive.extractfile(member).read()  # type: ignore[union-attr]
    return pd.DataFrame(map(convert_record, torch.load(io.BytesIO(content), weights_only=True)["records"]))


def fit_and_score_rule(training: pd.DataFrame, tests: pd.DataFrame, exponent: float | None) -> dict[str, float]:
    """Fit c·σᵏ on `training` in logarithms, and score it on `tests`. k is `exponent`, or is fitted if that is None.

    `explained_variance` is R² for log `target`. `gap_db` is interpolated from the curves, or NaN if there are none.
    """
    if exponent is None:
        exponent = np.polyfit(np.log(training["sigma"]), np.log(training["target"]), 1)[0]
    log_c = np.log(training["target"] / training["sigma"] ** exponent).mean()
    predicted, expected = log_c + exponent * np.log(tests["sigma"].to_numpy()), np.log(tests["target"].to_numpy())
    score = {
        "c": np.exp(log_c),
        "k": exponent,
        "explained_variance": 1 - np.square(predicted - expected).mean() / expected.var(),
    }
    if "curve" not in tests:
        return score | {"gap_db": np.nan}
    psnrs = list(map(np.interp, predicted, map(np.log, tests["grid"]), tests["curve"], strict=True))
    return score | {"gap_db": (tests["psnr"] - psnrs).mean()}


def score_power_rule(
    denoiser: str, label_counts: Sequence[int], exponent: float | None, draw_count: int = 10
) -> pd.DataFrame:
    """Score c·σᵏ on the authors' validation labels, with c fitted on nested random subsets of their training labels.

    Returns one row for each label count and draw (`seed`), with the columns of `fit_and_score_rule`. `exponent` is k:
    2 for DiffPIR and 1 for CBM3D by their definitions, 0 for a constant parameter, or None to fit it too.
    """
    pool, tests = read_authors_labels(denoiser, "train"), read_authors_labels(denoiser, "val")
    min_count = 2 if exponent is None else 1
    if not all(min_count <= count <= len(pool) for count in label_counts):
        raise ValueError(f"label_counts must be from {min_count} to {len(pool)} for {denoiser}; got {label_counts}")
    rows = []
    for count in label_counts:
        for seed in range(draw_count):
            training = pool.iloc[make_rng("shots", seed).permutation(len(pool))[:count]]
            row = {"denoiser": denoiser, "labels": count, "seed": seed, "images": len(tests)}
            rows.append(row | fit_and_score_rule(training, tests, exponent))
    return pd.DataFrame(rows)


def summarise_power_rules(label_counts: Sequence[int] = (1, 2, 16)) -> pd.DataFrame:
    """Return the means of `score_power_rule` over its draws, with k fixed by definition and with k fitted."""
    parts = []
    for denoiser, exponent in (("diffpir", 2), ("cbm3d", 1)):
        parts.append(score_power_rule(denoiser, label_counts, exponent).assign(exponent="fixed"))
        parts.append(score_power_rule(denoiser, label_counts[-1:], None).assign(exponent="fitted"))
    summary = (
        pd.concat(parts)
        .groupby(["denoiser", "exponent", "labels"], sort=False)
        .agg(
            k=("k", "mean"),
            explained_variance=("explained_variance", "mean"),
            loss_db=("gap_db", "mean"),
            images=("images", "max"),
            seeds=("seed", "size"),
        )
    )
    return summary.reset_index()
