"""Saving a run's tables, figures and checkpoints, and showing them beside the committed ones."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock
from matplotlib.figure import Figure

from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.study import display
from hyperdn_lib.study.claims.rules import Claim
from hyperdn_lib.study.verification import records
from hyperdn_lib.utils.files import write_atomically

View = Callable[[pd.DataFrame], pd.DataFrame]  # selects or rearranges a table for display
VERDICT_SCORE_COLUMNS = "method dataset denoiser noise labels seed image photo gap_db relative_error".split()  # noqa: SIM905


@dataclass(eq=False)
class ResultStore:
    """The result files of one notebook: this run's in `output_directory`, and those in `committed_directory`."""

    output_directory: Path
    committed_directory: Path
    notebook: str
    evaluations: list[pd.DataFrame] = field(default_factory=list)  # the records of each `evaluate_selectors` call

    @property
    def run_name(self) -> str:
        """The run's name in captions: "committed" if it writes the committed results, else "this run"."""
        is_committed = self.output_directory.resolve() == self.committed_directory.resolve()
        return display.COMMITTED_RUN if is_committed else display.LIVE_RUN

    def get_output_path(self, filename: str) -> Path:
        """Return a top-level path for the paper's numbered tables and figures, else one in the notebook's directory."""
        return self.output_directory / ("" if is_numbered(filename) else self.notebook) / filename

    def save_table(self, table: pd.DataFrame, name: str) -> None:
        """Write `table` to `name`.csv; and if it has a column `gap_db`, its per-image scores for `hyperdn verify`.

        The name "tableN_rows" also rebuilds tableN.csv from every notebook's rows.
        """
        path = self.get_output_path(f"{name}.csv")
        write_csv(table, path)
        if "gap_db" in table:
            score_path = self.get_output_path(f"{name}.scores.parquet")
            records.write_records(records.match_rows(table, self.evaluations), score_path, path)
        if match := re.fullmatch(r"(table\d)_rows\w*", name):
            with FileLock(self.output_directory / "cache" / "rows.lock"):
                parts = map(pd.read_csv, sorted(self.output_directory.glob(f"*/{match[1]}_rows*.csv")))
                write_csv(pd.concat(parts), self.get_output_path(f"{match[1]}.csv"))

    def show_verdicts(self, claims: Iterable[Claim], scores: pd.DataFrame, unit: str = "images") -> None:
        """Save and display this run's verdicts, if it has any, followed by the committed ones.

        `scores` are the per-image gaps from which they follow, which are saved too.
        """
        verdicts = pd.DataFrame(claims, columns=Claim._fields)
        if verdicts.empty:
            self.show_committed("verdicts", "The verdicts")
            return
        with write_atomically(self.get_output_path("scores.parquet")) as temporary_path:
            scores.filter(VERDICT_SCORE_COLUMNS).to_parquet(temporary_path, index=False, compression="zstd")
        self.show_table(verdicts, "verdicts", "The verdicts", size=describe_scores(scores, unit))

    def save_figure(self, figure: Figure, name: str) -> None:
        """Write `figure` to `name`.png."""
        with write_atomically(self.get_output_path(f"{name}.png")) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=100, bbox_inches="tight", metadata={"Software": None})

    def save_checkpoint(self, predictor: Predictor, name: str) -> None:
        """Write `predictor` to checkpoints/`name`.safetensors."""
        predictor.save(self.output_directory / "checkpoints" / f"{name}.safetensors")

    def save_size(self, name: str, size: str) -> None:
        """Record the size of the experiment behind the table `name`, for its caption once it is committed."""
        path = self.get_output_path("sizes.json")
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(read_sizes(path.parent) | {name: size}, indent=2) + "\n")

    def read_committed(self, name: str, notebook: str, unit: str) -> dict[str, pd.DataFrame]:
        """Return the committed table `name` keyed by its caption, or {} if there is none. `notebook` may be a glob."""
        pattern = f"{name}.csv" if is_numbered(f"{name}.csv") or not notebook else f"{notebook}/{name}.csv"
        if not (table_paths := sorted(self.committed_directory.glob(pattern))):
            return {}
        table = pd.concat(map(pd.read_csv, table_paths), ignore_index=True)
        size = read_sizes(self.committed_directory / notebook).get(name) or display.describe_size(table, unit)
        return {f"{display.COMMITTED_RUN}: {size}": table}

    def compare_with_reference(
        self, table: pd.DataFrame, name: str | None, size: str | None = None, unit: str = "images"
    ) -> dict[str, pd.DataFrame]:
        """Return this run's `table`, then the committed table `name` if there is one, keyed by their captions."""
        live = {f"{self.run_name}: {size or display.describe_size(table, unit)}": table}
        if not name or self.run_name == display.COMMITTED_RUN:
            return live
        return live | self.read_committed(name, self.notebook, unit)

    def publish_table(
        self, table: pd.DataFrame, name: str | None, view: View | None, size: str | None, unit: str
    ) -> dict[str, pd.DataFrame]:
        """Save `table` unless `name` is None, and return `compare_with_reference` with `view` applied."""
        if name:
            self.save_table(table, name)
        if name and size:
            self.save_size(name, size)
        tables = self.compare_with_reference(table, name, size, unit)
        return {origin: view(each) if view else each for origin, each in tables.items()}

    def show_table(
        self,
        table: pd.DataFrame,
        name: str | None,
        title: str,
        *,
        view: View | None = None,
        size: str | None = None,
        unit: str = "images",
        digits: int = 3,
    ) -> None:
        """Save `table` as `name`, and display it, followed by the committed table of that name.

        Each caption holds `title`, the run and its size. The size is read from the columns, where `unit` names what
        `images` counts; `size` overrides it. `view` transforms both tables for display only.
        """
        for origin, each in self.publish_table(table, name, view, size, unit).items():
            display.show_table(each, title, origin, digits)

    def show_chart(
        self,
        plot: Callable[..., Figure],
        table: pd.DataFrame,
        name: str | None,
        title: str,
        *,
        figure_name: str | None = None,
        view: View | None = None,
        size: str | None = None,
        unit: str = "images",
        **plot_options: Any,
    ) -> None:
        """Like `show_table`, but display and save `plot(tables_by_caption, **plot_options)`."""
        figure = display.add_caption(plot(self.publish_table(table, name, view, size, unit), **plot_options), title)
        self.publish_figure(figure, figure_name or name)

    def show_figure(
        self, figure: Figure, name: str | None, title: str, size: str = "1 image", is_displayed: bool = True
    ) -> None:
        """Caption a figure of this run with `title` and `size`, save it unless `name` is None, and display it."""
        self.publish_figure(display.add_caption(figure, f"{title} — {self.run_name}: {size}"), name, is_displayed)

    def publish_figure(self, figure: Figure, name: str | None, is_displayed: bool = True) -> None:
        """Save a captioned figure unless `name` is None, and display it."""
        if name:
            self.save_figure(figure, name)
        display.show_figure(figure, is_displayed)

    def show_committed(
        self,
        name: str,
        title: str,
        *,
        view: View | None = None,
        notebook: str | None = None,
        unit: str = "images",
        digits: int = 3,
    ) -> None:
        """Display a committed table that this run has no counterpart of. `notebook` is a directory name or a glob."""
        if not (tables := self.read_committed(name, notebook or self.notebook, unit)):
            raise FileNotFoundError(f"{self.committed_directory} has no table {name!r} for {notebook or self.notebook}")
        for origin, table in tables.items():
            display.show_table(view(table) if view else table, title, origin, digits)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` without its index, with 6 significant digits."""
    with write_atomically(path) as temporary_path:
        table.to_csv(temporary_path, index=False, float_format="%.6g")


def describe_scores(scores: pd.DataFrame, unit: str) -> str:
    """Describe the size of the experiment behind a table of per-image scores, by its rows for `hyperdn`."""
    cells = scores[scores["method"] == "hyperdn"].groupby(["dataset", "denoiser"], as_index=False)
    return display.describe_size(cells.agg(images=("image", "nunique"), seeds=("seed", "nunique")), unit)


def is_numbered(filename: str) -> bool:
    """Return whether the file is one of the paper's numbered tables or figures, which are stored at the top level."""
    return bool(re.fullmatch(r"(table|figure)\d\.\w+", filename))


def read_sizes(directory: Path) -> dict[str, str]:
    """Return the sizes that `ResultStore.save_size` recorded in a notebook's directory."""
    path = directory / "sizes.json"
    return json.loads(path.read_bytes()) if path.exists() else {}
