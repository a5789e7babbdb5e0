"""Panels, ticks, legends, colours and credits, shared by all plots."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

COLOURS = {"hyperdn": "tab:blue", "oracle": "black"} | dict.fromkeys(
    ("hyperdn+", "hyperdn+composed", "hyperdn+adapted"), "tab:orange"
)
CREDITS = {
    "bundled-pairs": "scikit-image's sample data, with synthetic camera noise",
    "bundled": "scikit-image's sample data",
    "bsds500": "BSDS500 (Arbeláez et al. 2011)",
    "cbsd68": "CBSD68 (Martin et al. 2001)",
    "kodak24": "Eastman Kodak Company",
    "urban100": "Urban100 (Huang et al. 2015)",
    "polyu": "PolyU (Xu et al. 2018)",
}
TICKS_BY_SPAN = {2.3: (1,), 1.3: (1, 3), 0.7: (1, 2, 5), 0.35: (1, 2, 3, 5, 7)}  # minimum decades: tick mantissas


def make_panels(
    count: int, column_count: int = 4, size: tuple[float, float] = (3.6, 3.0), **options: Any
) -> tuple[Figure, list[Any]]:
    """Return a figure and its `count` axes, each of `size` inches. `options` are passed to `plt.subplots`."""
    column_count = min(column_count, count)
    row_count = -(-count // column_count)
    inches = size[0] * column_count, size[1] * row_count
    figure, grid = plt.subplots(row_count, column_count, figsize=inches, squeeze=False, layout="constrained", **options)
    for unused in grid.flat[count:]:
        unused.remove()
    for axes in grid.flat[:count]:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, list(grid.flat[:count])


def format_log_ticks(axes: Any) -> None:
    """Label logarithmic axes with plain numbers, at a density that suits their span."""
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            decades = np.ptp(np.log10(axis.get_view_interval()))
            mantissas = next((ticks for span, ticks in TICKS_BY_SPAN.items() if decades > span), None)
            axis.set(
                major_locator=LogLocator(subs=mantissas) if mantissas else MaxNLocator(3),
                major_formatter=FormatStrFormatter("%g"),
                minor_formatter=NullFormatter(),
            )


def add_legend(figure: Figure) -> Figure:
    """Add one legend for all panels below them, and return `figure`."""
    handles = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if handles:
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return figure


def add_credit(figure: Figure, datasets: str | Sequence[str]) -> Figure:
    """Credit the owners of the photographs of `datasets` below the panels, and return `figure`."""
    names = [datasets] if isinstance(datasets, str) else datasets
    owners = dict.fromkeys(CREDITS.get(name) or CREDITS.get(name.split("-")[0], Path(name).name) for name in names)
    figure.supxlabel("Photographs: " + "; ".join(owners), fontsize=7, color="grey", parse_math=False)
    return figure
