"""Plots of images, surfaces and searches. Each function returns one figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch import nn

from hyperdn_lib.image.conversion import Array, to_float32
from hyperdn_lib.image.metrics import compute_mse
from hyperdn_lib.search.oracle import OracleResult
from hyperdn_lib.search.tuning import Objective, TuneResult
from hyperdn_lib.study.plotting.layout import COLOURS, add_credit, add_legend, format_log_ticks, make_panels

SYMBOLS = {"lam": "λ", "delta": "δ", "gamma": "γ", "delta/lam": "δ/λ"}


def plot_images(
    images: Mapping[str, Array] | Sequence[tuple[str, Array]],
    column_count: int = 4,
    source: str | Sequence[str] = (),
    inches: float = 2.2,
) -> Figure:
    """Show titled images, as floats on 0–1 or unsigned integers, and credit the data sets named by `source`."""
    items = list(images.items() if isinstance(images, Mapping) else images)
    figure, panels = make_panels(len(items), column_count, (inches, inches + 0.35))
    for axes, (title, image) in zip(panels, items, strict=True):
        axes.imshow(to_float32(image).clip(0, 1).squeeze(), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title, fontsize=9)
        axes.axis("off")
    return add_credit(figure, source) if source else figure


def plot_weight_maps(rows: Mapping[str, tuple[Array, Array, Array]], source: str) -> Figure:
    """Show one row for each (noisy image, weight map, result)."""
    figure, panels = make_panels(3 * len(rows), 3, (3.3, 3))
    for i, (title, (y, weights, u)) in enumerate(rows.items()):
        left, middle, right = panels[3 * i : 3 * i + 3]
        for axes, name, image in ((left, title, y), (right, "result", u)):
            axes.imshow(to_float32(image).clip(0, 1), cmap="gray", vmin=0, vmax=1)
            axes.set_title(name, fontsize=9)
        figure.colorbar(middle.imshow(weights, vmin=0, vmax=np.quantile(weights, 0.99), cmap="magma"), shrink=0.8)
        middle.set_title("weights (bright: strong smoothing)", fontsize=9)
    for axes in panels:
        axes.axis("off")
    return add_credit(figure, source)


def plot_histograms(samples: Mapping[str, Any], xlabel: str = "", log: bool = False) -> Figure:
    """Plot one histogram for each titled array."""
    figure, panels = make_panels(len(samples), size=(2.8, 2.2))
    for axes, (title, values) in zip(panels, samples.items(), strict=True):
        axes.hist(np.ravel(values), bins=40, log=log)
        axes.set(title=title, xlabel=xlabel, ylabel="count")
    return figure


def plot_surfaces(oracles: Mapping[str, OracleResult], depth_db: float = 4) -> Figure:
    """Plot each PSNR surface over its first two parameters, maximised over any third. A star marks the optimum."""
    figure, panels = make_panels(len(oracles), 3)
    for axes, (title, oracle) in zip(panels, oracles.items(), strict=True):
        names, coordinates = list(oracle.grid)[:2], list(oracle.grid.values())[:2]
        optimum = [oracle.params[name.split("/")[0]] / oracle.params.get(name.partition("/")[2], 1) for name in names]
        if len(names) == 1:
            axes.plot(coordinates[0], oracle.surface, "o-")
            axes.plot(optimum[0], oracle.psnr, "r*", markersize=13)
            axes.set(ylabel="PSNR (dB)")
        else:
            gap = oracle.psnr - oracle.surface.reshape(*oracle.surface.shape[:2], -1).max(axis=2)
            levels = depth_db * np.array([0, 0.025, 0.0625, 0.125, 0.25, 0.5, 1])
            contours = axes.contourf(
                coordinates[0],
                coordinates[1],
                np.maximum(gap.T, 0),
                levels,
                colors=plt.get_cmap("viridis_r")(np.linspace(0, 1, 7)),
                extend="max",
            )
            figure.colorbar(contours, label="dB under the oracle")
            axes.plot(*optimum, "r*", markersize=13, clip_on=False)
            axes.set(ylabel=SYMBOLS.get(names[1], names[1]), yscale="linear" if names[1] == "gamma" else "log")
        axes.set(title=title, xlabel=SYMBOLS.get(names[0], names[0]), xscale="log")
        format_log_ticks(axes)
    return figure


def plot_lines(curves: Mapping[str, tuple[Any, Any]], **style: Any) -> Figure:
    """Plot named (x, y) curves on one set of axes. `style` is passed to `Axes.set`."""
    figure, (axes,) = make_panels(1, size=(6, 3.4))
    for name, (x, y) in curves.items():
        axes.plot(x, y, ".-", label=name, color=COLOURS.get(name))
    axes.set(**style)
    format_log_ticks(axes)
    axes.legend()
    return figure


def plot_signals(clean: Array, noisy: Array, results: Mapping[str, Array]) -> Figure:
    """Plot each denoised 1-D signal over the noisy and the clean signal."""
    figure, panels = plt.subplots(1, len(results), figsize=(4.6 * len(results), 2.8), sharey=True, squeeze=False)
    figure.subplots_adjust(0.07, 0.17, 0.99, 0.9, 0.05)  # a fixed layout redraws faster
    for axes, (title, result) in zip(panels.flat, results.items(), strict=True):
        axes.plot(noisy, ".", color="0.7", markersize=3, label="noisy")
        axes.plot(clean, "k:", linewidth=1, label="clean")
        axes.plot(result, color="tab:red", label="result")
        axes.set(title=title, xlabel="position")
    panels[0, 0].set(ylabel="value")
    panels[0, 0].legend(loc="upper left", fontsize=8)
    return figure


def plot_principal_components(
    features: Mapping[str, Array], kinds: Sequence[str], strengths: Sequence[float]
) -> Figure:
    """Project each set of feature vectors onto two principal components. Marker size shows `strengths`."""
    figure, panels = make_panels(len(features), size=(4.6, 3.8))
    for axes, (title, vectors) in zip(panels, features.items(), strict=True):
        left_vectors, singular_values, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
        for kind in dict.fromkeys(kinds):
            is_of_kind = np.array(kinds) == kind
            axes.scatter(
                *(left_vectors * singular_values)[is_of_kind, :2].T,
                4 + 60 * np.array(strengths)[is_of_kind],
                alpha=0.6,
                label=kind,
            )
        axes.set(title=title, xlabel="first component", ylabel="second component")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot_search_paths(searches: Mapping[str, TuneResult], y: Array, x: Array) -> Figure:
    """Plot the steps of each one-parameter search on its loss curve, and the true error in a last panel."""
    figure, panels = make_panels(len(searches) + 1, sharex=True)
    first = next(iter(searches.values())).objective
    denoiser, loss = first.denoiser, Objective(first.denoiser, first.risk, first.observed)
    (name,), points = denoiser.space.names, np.linspace(denoiser.space.lower, denoiser.space.upper, 40)
    values, curve = [denoiser.space.decode_point(point)[name] for point in points], [loss(point) for point in points]
    for (title, search), axes, style in zip(searches.items(), panels, ("r:", "b--", "g-."), strict=False):
        visited, losses = np.array([(params[name], value) for params, value in search.objective.path]).T
        axes.plot(values, curve, "grey", visited, losses, "k:", linewidth=0.8)
        markers = axes.scatter(visited, losses, c=np.arange(len(losses)) + 1, zorder=3, cmap="plasma")
        figure.colorbar(markers, label="step")
        axes.set(title=title, ylabel="loss")
        panels[-1].axvline(search.params[name], color=style[0], linestyle=style[1:], label=title)
    panels[-1].plot(values, [compute_mse(denoiser(y, **{name: value}), x) for value in values], "k")
    panels[-1].set(title="true error", ylabel="mean squared error")
    panels[-1].legend()
    for axes in panels:
        axes.set(xlabel=name, xscale="log", yscale="log")
        format_log_ticks(axes)
    return figure


def plot_scatter(
    table: pd.DataFrame, x: str, y: str, panel_column: str, diagonal: bool = False, **style: Any
) -> Figure:
    """Plot column `y` against `x`, with a colour for each method and a panel for each value of `panel_column`."""
    groups = table.groupby(panel_column, sort=False)
    figure, panels = make_panels(len(groups), 4 if diagonal else 3, (3.1, 2.8) if diagonal else (4.2, 3.4))
    other_methods = [name for name in table["method"].unique() if name not in COLOURS]
    colours = COLOURS | {name: f"C{2 + i}" for i, name in enumerate(other_methods)}
    for axes, (title, rows) in zip(panels, groups, strict=True):
        for method, points in rows.groupby("method", sort=False):
            axes.scatter(
                points[x], points[y], s=40 if len(rows) < 50 else 10, alpha=0.75, label=method, color=colours[method]
            )
        if diagonal:
            axes.plot(*[[rows[x].min(), rows[x].max()]] * 2, color="grey", linewidth=0.8)
        axes.set(**style)
        axes.set_title(str(title), fontsize=9)
        format_log_ticks(axes)
    return add_legend(figure)


def plot_diagram(boxes: Mapping[str, tuple[float, float, str]], arrows: Sequence[tuple[str, str]]) -> Figure:
    """Draw boxes, each given as (x, y, text) with coordinates on 0–1, and arrows between their keys."""
    figure, (axes,) = make_panels(1, size=(11, 2.8))
    box_style = {"boxstyle": "round,pad=0.5", "facecolor": "aliceblue", "edgecolor": "steelblue"}
    text_boxes = {
        key: axes.text(x, y, text, ha="center", va="center", fontsize=9, bbox=box_style)
        for key, (x, y, text) in boxes.items()
    }
    for start, end in arrows:
        patches = {"patchA": text_boxes[start].get_bbox_patch(), "patchB": text_boxes[end].get_bbox_patch()}
        axes.annotate("", boxes[end][:2], boxes[start][:2], arrowprops={"arrowstyle": "->", **patches})
    axes.set(xlim=(-0.04, 1.02))
    axes.axis("off")
    return figure


def plot_network_diagram(network: nn.Module) -> Figure:
    """Draw the paper's Figure 2 with the parameter counts of `network`."""

    def describe_size(part: str) -> str:
        return f"{sum(weight.numel() for weight in getattr(network, part).parameters()):,} weights"

    boxes = {
        "y": (0.05, 0.78, "noisy image y"),
        "c": (0.05, 0.22, "data term d, prior r,\nnoise and metadata c"),
        "encoder": (0.28, 0.78, f"image encoder\n{describe_size('encoder')}"),
        "conditions": (0.28, 0.22, f"condition encoder\n{describe_size('conditions')}"),
        "trunk": (0.52, 0.5, f"trunk → h\n{describe_size('trunk')}"),
        "slots": (0.76, 0.92, "slot embedding e = role + scale"),
        "head": (0.76, 0.5, f"slot readout: g·s + b + aᵀh\n{describe_size('head')}"),
        "p": (0.96, 0.5, "(δ, λ, γ)"),
    }
    edges = "y encoder", "c conditions", "encoder trunk", "conditions trunk", "trunk head", "slots head", "head p"
    return plot_diagram(boxes, [(step.split()[0], step.split()[1]) for step in edges])
