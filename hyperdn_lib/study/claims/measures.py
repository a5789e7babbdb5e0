"""Intervals of gaps, leads and ratios, from a table with one row for each method, seed and test image."""

import pandas as pd

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.study import intervals
from hyperdn_lib.study.intervals import Interval


def pivot_scores(scores: pd.DataFrame, method: str, column: str = "gap_db") -> Array:
    """Return one method's values in one cell, as an array of seeds × images."""
    return scores[scores["method"] == method].pivot(index="seed", columns="image", values=column).to_numpy()


def list_photos(scores: pd.DataFrame) -> Array:
    """Return the photograph of each column of `pivot_scores`."""
    return scores.groupby("image")["photo"].first().to_numpy()


def measure_gap(scores: pd.DataFrame, method: str = "hyperdn") -> Interval:
    """Return the interval of the method's mean gap in dB."""
    return intervals.compute_mean_interval(pivot_scores(scores, method), list_photos(scores))


def measure_lead(scores: pd.DataFrame, baseline: str, method: str = "hyperdn") -> Interval:
    """Return the interval of the baseline's gap minus the method's, in dB."""
    gaps = pivot_scores(scores, baseline), pivot_scores(scores, method)
    return intervals.compute_difference_interval(*gaps, list_photos(scores))


def measure_ratio(scores: pd.DataFrame, column: str, baseline: str, method: str = "hyperdn") -> Interval:
    """Return the interval of the baseline's mean `column` divided by the method's."""
    values = pivot_scores(scores, baseline, column), pivot_scores(scores, method, column)
    return intervals.compute_ratio_interval(*values, list_photos(scores))
