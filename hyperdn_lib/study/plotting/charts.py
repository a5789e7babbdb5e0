"""Charts of result tables. Each function takes tables by title, and draws one panel for each."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hyperdn_lib.study.plotting.layout import COLOURS, add_legend, format_log_ticks, make_panels

Tables = Mapping[str, pd.DataFrame]
GAP_LABEL, MIN_GAP_DB = "gap to the oracle (dB)", 1e-3  # smaller gaps are clipped to this value on a log axis


def assign_colours(tables: Tables) -> dict[str, str]:
    """Return the same colours for each method in all `tables`."""
    default_colours = cycle(f"C{i}" for i in range(2, 10))
    return {name: COLOURS.get(name) or next(default_colours) for name in pd.concat(tables.values())["method"].unique()}


def plot_gaps(tables: Tables, by: Sequence[str] = ("method",)) -> Figure:
    """Plot each method's gap and its standard deviation over seeds, in one row for each value of the columns `by`."""
    tables = {title: table[table["method"] != "oracle"] for title, table in tables.items()}
    height = max(0.4 * table.groupby(list(by)).ngroups for table in tables.values()) + 1.7
    figure, panels = make_panels(len(tables), size=(5.8, height), sharex=True)
    colours, max_offset = assign_colours(tables), 0 if "method" in by else 0.25
    for axes, (title, table) in zip(panels, tables.items(), strict=True):
        row_indices, names = pd.factorize(table[list(by)].astype(str).agg(", ".join, axis=1))
        table = table.assign(row_index=row_indices, gap=table["gap_db"].clip(lower=MIN_GAP_DB))
        offsets = np.linspace(-max_offset, max_offset, table["method"].nunique())
        offsets -= offsets.mean()  # centres a single method
        for offset, (name, rows) in zip(offsets, table.groupby("method", sort=False), strict=True):
            error_bars = [np.minimum(rows["std"], rows["gap"] * 2 / 3), rows["std"]]  # must stay positive on a log axis
            label = None if "method" in by else name
            axes.errorbar(
                rows["gap"], rows["row_index"] + offset, xerr=error_bars, fmt="o", color=colours[name], label=label
            )
            if not name.startswith("hyperdn+") and rows["paper_gap_db"].notna().any():
                style = {"marker": "D", "facecolor": "none", "edgecolor": colours[name]}
                axes.scatter(rows["paper_gap_db"], rows["row_index"] + offset, 55, **style)
        if table["paper_gap_db"].notna().any():
            axes.scatter([], [], 55, marker="D", facecolor="none", edgecolor="grey", label="the paper's figure")
        axes.set(title=title, xlabel=GAP_LABEL, xscale="log", ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names, fontsize=8)
        axes.set_yticks(np.arange(len(names) - 1) + 0.5, minor=True)
        axes.grid(axis="y", which="minor", color="0.9")
    for axes in panels:
        format_log_ticks(axes)
    return add_legend(figure)


def plot_gaps_by_label_count(tables: Tables) -> Figure:
    """Plot gaps against the number of labels, with the paper's gaps dotted.

    A band is the table's confidence interval if it has one, and else the standard deviation over seeds.
    """
    figure, panels = make_panels(len(tables), size=(5.8, 4.4), sharey=True)
    colours = assign_colours(tables)
    for axes, (title, table) in zip(panels, tables.items(), strict=True):
        for name, rows in table[table["method"] != "oracle"].groupby("method", sort=False):
            gap, count = rows["gap_db"].clip(lower=MIN_GAP_DB), rows["labels"]
            axes.plot(count, gap, "o-", label=name, color=colours[name])
            low = np.maximum(rows.get("ci_lower_db", np.maximum(gap - rows["std"], gap / 3)), MIN_GAP_DB)
            axes.fill_between(
                count, low, rows.get("ci_upper_db", gap + rows["std"]), color=colours[name], alpha=0.12, linewidth=0
            )
            if not name.startswith("hyperdn+") and rows["paper_gap_db"].notna().any():
                axes.plot(count, rows["paper_gap_db"], ":", color=colours[name], label=f"{name}, in the paper")
        axes.set(title=title, xscale="log", yscale="log", xlabel="labels", ylabel=GAP_LABEL)
    # An interval from two photographs spans many decades, so the means set the limits of the shared axis.
    gaps = np.concatenate([line.get_ydata() for axes in panels for line in axes.lines])
    panels[0].set_ylim(np.nanmin(gaps) / 3, 3 * np.nanmax(gaps))
    for axes, table in zip(panels, tables.values(), strict=True):
        format_log_ticks(axes)
        axes.set_xticks(table["labels"].unique())
    return add_legend(figure)


def plot_learning_curves(tables: Tables) -> Figure:
    """Plot each seed's validation loss and validation gap against the epoch. A star marks each minimum."""
    figure, panels = make_panels(2 * len(tables), size=(3.1, 2.9))
    for (title, table), *panel_pair in zip(tables.items(), panels[::2], panels[1::2], strict=True):
        for axes, column in zip(panel_pair, ("validation_loss", "validation_gap_db"), strict=True):
            for _, run in table.groupby("seed"):
                axes.plot(run["epoch"], run[column], ".-", markersize=3)
                axes.plot(run["epoch"].iloc[run[column].argmin()], run[column].min(), "k*")
            axes.set(xlabel="epoch", ylabel=column.replace("_db", " (dB)").replace("_", " "))
            axes.set_title(title, fontsize=8)
        if "constant_gap_db" in table:
            panel_pair[1].axhline(table["constant_gap_db"].iloc[0], color="grey", linestyle="--", label="a constant")
            panel_pair[1].legend(fontsize=8)
        panel_pair[1].set(yscale="log")
        format_log_ticks(panel_pair[1])
    return figure


def plot_validation_gaps(tables: Tables) -> Figure:
    """Plot each seed's validation gap against the epoch, with one panel for each denoiser and a colour by method."""
    panel_tables = {
        f"{title}\n{denoiser}": rows
        for title, table in tables.items()
        for denoiser, rows in table.groupby("denoiser", sort=False)
    }
    figure, panels = make_panels(len(panel_tables), size=(3.9, 3.4), sharey=True)
    colours = assign_colours(tables)
    for axes, (title, table) in zip(panels, panel_tables.items(), strict=True):
        for (method, _), run in table.groupby(["method", "seed"], sort=False):
            axes.plot(run["epoch"], run["validation_gap_db"], ".-", markersize=3, color=colours[method], label=method)
        axes.set(xlabel="epoch", ylabel="validation gap (dB)", yscale="log")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set_title(title, fontsize=8)
    for axes in panels:
        format_log_ticks(axes)
    return add_legend(figure)


def plot_speed_ratios(tables: Tables) -> Figure:
    """Plot speed-up factors as bars, with one group for each row and one bar for each column."""
    figure, panels = make_panels(len(tables), size=(5.8, 3.4), sharey=True)
    for axes, (title, table) in zip(panels, tables.items(), strict=True):
        table.plot.bar(ax=axes, rot=0, legend=False, title=title, ylabel="times faster", fontsize=8)
    return add_legend(figure)
