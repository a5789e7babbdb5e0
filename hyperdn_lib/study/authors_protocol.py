"""Scoring Table 2 as the authors' released labels suggest that they did: at low noise levels, on a coarse grid."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from hyperdn_lib.image.metrics import psnr
from hyperdn_lib.search.labels import LabelSet
from hyperdn_lib.study import paper
from hyperdn_lib.study.evaluation import denoise_sample
from hyperdn_lib.study.study import Study

MAX_SIGMA = 30 / 255  # of both mixtures' labels
# The values that their search of the Huber-TGV mixture can return. Their Huber-TV search ends on a much finer grid.
TGV_GRID = {"lam": np.geomspace(1e-6, 5, 49), "delta": np.geomspace(0.005, 1, 33), "gamma": np.linspace(1, 2, 6)}


def find_nearest_values(name: str, value: float, count: int) -> list[float]:
    """Return the `count` grid values of the parameter `name` that are nearest to `value`, on a log scale."""
    grid = TGV_GRID[name]
    return grid[np.abs(np.log(grid / value)).argsort()[:count]].tolist()


def search_coarse_grid(tests: LabelSet) -> list[float]:
    """Return each test image's best PSNR on the authors' Huber-TGV grid, among the points around our optimum."""
    best_psnrs = []
    for index, label in enumerate(tests.rows):
        (x, sample), psnrs = tests.make_sample(index), []
        (gamma,) = find_nearest_values("gamma", label["best_gamma"], 1)
        for lam, rank in itertools.product(find_nearest_values("lam", label["best_lam"], 3), (0, 1)):
            delta = find_nearest_values("delta", lam * label["best_delta"] / label["best_lam"], 2)[rank]
            psnrs.append(psnr(denoise_sample(sample, tests.source, {"lam": lam, "delta": delta, "gamma": gamma}), x))
        best_psnrs.append(max(psnrs))
    return best_psnrs


def rescore_mixture(study: Study, tests: LabelSet, scores: pd.DataFrame) -> dict[str, Any]:
    """Return the mean gap of `hyperdn` on all crops, on those with σ ≤ 30, and on those against the coarse grid."""
    cell = {"denoiser": tests.source.resolved_denoiser.name, "noise": tests.source.noise}
    rows = scores[(scores["method"] == "hyperdn") & (scores["denoiser"] == cell["denoiser"])]
    gaps, is_low_sigma = rows.groupby("image")["gap_db"].mean(), (tests.table["sigma"] <= MAX_SIGMA).to_numpy()
    low_sigma_gap, coarse_gap = gaps[is_low_sigma].mean(), np.nan
    if cell["denoiser"] == "huber-tgv-120" and is_low_sigma.any():
        low_sigma_tests = tests[is_low_sigma]
        grid_psnrs = study.get_or_compute(partial(search_coarse_grid, low_sigma_tests))
        coarse_gap = low_sigma_gap - (low_sigma_tests.table["psnr"] - grid_psnrs).mean()
    return {
        "denoiser": cell["denoiser"],
        "all_crops_db": gaps.mean(),
        "low_sigma_db": low_sigma_gap,
        "coarse_grid_db": coarse_gap,
        "paper_gap_db": paper.get_gap("2", cell | {"method": "hyperdn"}),
        "low_sigma_crops": int(is_low_sigma.sum()),
        "images": len(tests),
        "seeds": rows["seed"].nunique(),
    }
