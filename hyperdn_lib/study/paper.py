"""The values that the papers report, read from paper.csv."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from hyperdn_lib.denoisers import PAPER_SOLVERS


@cache
def load_all_tables() -> pd.DataFrame:
    """Return every row of paper.csv."""
    return pd.read_csv(Path(__file__).with_suffix(".csv"), comment="#", dtype={"table": str})


def get_table(table: str) -> pd.DataFrame:
    """Return the rows of one of the paper's tables, such as "3", without its empty columns."""
    rows = load_all_tables()[load_all_tables()["table"] == table]
    return rows.drop(columns="table").dropna(axis=1, how="all").reset_index(drop=True)


def get_value(table: str, row: dict[Any, Any], column: str) -> float:
    """Return the paper's value for one of our table rows, or NaN if it has none.

    The `hyperdn+` methods and the authors' checkpoint are matched with the paper's HyperDn. Converged solvers
    match nothing, because the paper uses other solvers.
    """
    model_by_solver = {solver: model for model, solver in PAPER_SOLVERS.items()}
    if row.get("denoiser") in PAPER_SOLVERS and row["denoiser"] not in model_by_solver:
        return float("nan")
    method = re.sub(r"\+.*|-authors.*", "", row["method"])
    row = row | {"method": method, "denoiser": model_by_solver.get(row.get("denoiser", ""), row.get("denoiser"))}
    for paper_row in load_all_tables()[load_all_tables()["table"] == table].to_dict("records"):
        key_columns = [name for name in ("dataset", "denoiser", "noise", "labels") if pd.notna(paper_row[name])]
        if all(paper_row[name] == row.get(name) for name in ("method", *key_columns)):
            return float(paper_row[column])
    return float("nan")


def get_gap(table: str, row: dict[Any, Any]) -> float:
    """Return the paper's gap to the oracle in dB for one of our table rows, or NaN."""
    return get_value(table, row, "gap_db")
