"""Captions that name a result's run and size, and the rendering of captioned tables and figures."""

import html
import textwrap

import matplotlib.pyplot as plt
import pandas as pd
from IPython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure

LIVE_RUN, COMMITTED_RUN = "this run", "committed"
CELL_STYLE = 'style="text-align: left; max-width: 26em"'  # max-width keeps a long cell from narrowing other columns


def format_count(values: pd.Series | list[int], unit: str) -> str:
    """Format the range of `values` with the plural noun `unit`.

    >>> format_count([1], "seeds"), format_count([24, 5000, 68], "images")
    ('1 seed', '24–5,000 images')
    """
    low, high = int(min(values)), int(max(values))
    return f"{low:,}–{high:,} {unit}" if low != high else f"{high:,} {unit.removesuffix('s') if high == 1 else unit}"


def describe_size(table: pd.DataFrame, unit: str = "images") -> str:
    """Describe the size of the experiment behind `table` from its columns. `unit` names what `images` counts.

    >>> describe_size(pd.DataFrame({"denoiser": ["tv", "tv", "tgv"], "seeds": [4, 1, 6]}))
    '4–6 seeds'
    """
    columns = {name: values.dropna() for name, values in table.items() if values.notna().any()}
    counts = {}
    if "images" in columns:
        counts[unit] = columns["images"]
    elif "labels" in columns:  # beside `images`, this column is an axis of the experiment
        counts["labels"] = columns["labels"]
    if "label_count" in columns:
        counts["labels"] = columns["label_count"]
    # Each denoiser may have its own numbers of epochs and seeds.
    denoiser_tables = [rows for _, rows in table.groupby("denoiser")] if "denoiser" in columns else [table]
    if "epoch" in columns:
        counts["epochs"] = [round(rows["epoch"].max()) for rows in denoiser_tables]
    if "seed" in columns:
        counts["seeds"] = [rows["seed"].nunique() for rows in denoiser_tables]
    for name in {"seeds", "seed_count"} & set(columns):  # baselines have one seed, so the maximum is the run's
        counts["seeds"] = [rows[name].max() for rows in denoiser_tables]
    return ", ".join(format_count(values, noun) for noun, values in (counts or {"rows": [len(table)]}).items())


def format_table(table: pd.DataFrame, digits: int) -> pd.DataFrame:
    """Return `table` as text, with floats to `digits` decimals, missing values blank, and its index as columns."""
    if any(table.index.names) or not pd.api.types.is_integer_dtype(table.index):
        table = table.reset_index(names=[name or " " * (i + 1) for i, name in enumerate(table.index.names)])

    def format_column(values: pd.Series) -> pd.Series:
        has_fractions = any(isinstance(value, float) and value % 1 > 0 for value in values)
        pattern = f"z.{digits if has_fractions else 0}f"
        text = [format(value, pattern) if isinstance(value, float) else str(value) for value in values]
        return pd.Series(text, values.index).where(values.notna(), "")

    return table.apply(format_column).rename_axis(columns=[None] * table.columns.nlevels)


def show_table(table: pd.DataFrame, title: str, origin: str, digits: int = 3) -> None:
    """Display `table` in full, under the caption "`title` — `origin`". `origin` names the run and its size."""
    text = format_table(table, digits)
    body = text.to_html(index=False, justify="left")
    for tag in ("th", "td"):  # JupyterLab's style sheet overrides an alignment that a cell only inherits
        body = body.replace(f"<{tag}>", f"<{tag} {CELL_STYLE}>").replace(
            f"<{tag} colspan", f"<{tag} {CELL_STYLE} colspan"
        )
    caption = f"<p><strong>{html.escape(title)}</strong> — {html.escape(origin)}</p>"
    _show_text({"text/html": caption + body, "text/plain": f"{title} — {origin}\n{text.to_string(index=False)}"})


def _show_text(formats: dict[str, str]) -> None:
    """Display one output that `formats` holds by MIME type. Outside IPython, print the last format."""
    if get_ipython():
        display(formats, raw=True)
    else:
        print(list(formats.values())[-1])


def show_list(items: list[str]) -> None:
    """Display the Markdown `items` as a numbered list."""
    text = "\n".join(f"{number}. {item}" for number, item in enumerate(items, 1))
    _show_text({"text/markdown": text, "text/plain": text})


def add_caption(figure: Figure, caption: str) -> Figure:
    """Write `caption` above the panels, wrapped to the figure's width, and make the figure taller to fit it."""
    lines = textwrap.wrap(caption, int(12 * figure.get_figwidth()))
    height, extra_height = figure.get_figheight(), 0.2 * len(lines) + 0.05
    figure.set_figheight(height + extra_height)
    if not figure.get_layout_engine():
        figure.subplots_adjust(top=figure.subplotpars.top * height / (height + extra_height))
    figure.suptitle("\n".join(lines), fontsize=10, parse_math=False)
    return figure


def show_figure(figure: Figure, is_displayed: bool = True) -> None:
    """Display `figure` now if `is_displayed`, and close it, so that the end of the cell does not display it."""
    if is_displayed:
        display(figure)
    plt.close(figure)
