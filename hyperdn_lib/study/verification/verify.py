"""Finds the tables of gaps in a results directory, checks each row, and prints the outcome."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from hyperdn_lib.study import paths, results
from hyperdn_lib.study.study import Study
from hyperdn_lib.study.verification import records
from hyperdn_lib.study.verification.rebuilding import load_committed_models
from hyperdn_lib.study.verification.reruns import find_rerun
from hyperdn_lib.study.verification.sampling import ORACLE_SEARCH, SELECTION, SOLVE, TOLERANCE_DB, Check, Sampler
from hyperdn_lib.study.verification.verdict_scores import reconstruct_records

NUMBERED_TABLE_NOTEBOOKS = {"table5": "04_few_shot_diffpir", "table7": "08_ablations", "table8": "08_ablations"}
ROW_COLUMNS = ["method", "variant", "rule", "test_set", "dataset", "denoiser", "noise", "size", "labels"]
RERUN, STORED_ONLY, NOT_RERUN = "whole row rerun", "stored scores only", "not rerun (--full does)"
SEED_0_RERUN = "seed 0 rerun"


def find_tables(directory: Path, names: Sequence[str] = ()) -> list[Path]:
    """Return the tables with a column `gap_db` that match `names`, such as "3" or "tuning"; by default, all."""
    candidates = sorted([*directory.glob("table?.csv"), *directory.glob("[0-9][0-9]_*/*.csv")])
    # The ablation lab's tables have `difference_db`. Notebook 08 recomputes them in full under every profile.
    tables = [
        path for path in candidates if {"gap_db", "difference_db"} & set(pd.read_csv(path, nrows=0)) == {"gap_db"}
    ]
    stems = {f"table{name}" if name.isdigit() else name.removesuffix(".csv") for name in names}
    available = {path.stem.partition("_rows")[0] for path in tables}
    if not tables or stems - available:
        missing = ", ".join(sorted(stems - available)) or "any name"
        raise ValueError(f"{directory} has no table of gaps with {missing}; it has: {', '.join(sorted(available))}")
    return [path for path in tables if not stems or path.stem.partition("_rows")[0] in stems]


def get_notebook_directory(path: Path) -> Path:
    """Return the directory of the notebook that saved the table at `path`."""
    return path.parent / NUMBERED_TABLE_NOTEBOOKS.get(path.stem, "") if results.is_numbered(path.name) else path.parent


def describe_row(row: dict[Any, Any]) -> str:
    """Return the values that identify a row."""
    return ", ".join(str(row[name]) for name in ROW_COLUMNS if pd.notna(row.get(name)))


def compare_summary(row: dict[Any, Any], row_records: pd.DataFrame) -> Iterator[Check]:
    """Yield the row's numbers beside those that follow from its records, within the rounding of both files."""
    for name, value in records.summarise_records(row_records).items():
        if name in row:
            yield Check(f"{name} from stored scores", row[name], value, 1e-5 * (1 + abs(value)))


@dataclass
class Verifier:
    """Checks tables, prints a line for each check, and counts the failures."""

    study: Study
    sampler: Sampler
    is_full: bool = False
    failure_count: int = 0

    def report_failure(self, message: str) -> None:
        """Print and count a failure that has no pair of numbers."""
        self.failure_count += 1
        print(f"    FAILED  {message}")

    def report_checks(self, checks: Sequence[Check]) -> None:
        """Print each committed number beside the recomputed one. Of a row's summary, only the gap and mismatches."""
        for check in checks:
            self.failure_count += not check.is_match
            if not check.is_match or not check.quantity.startswith(("psnr ", "psnr,", "std", "seeds", "images")):
                numbers = f"committed {check.committed:z8.4f}  recomputed {check.recomputed:z8.4f}"
                print(f"    {'ok' if check.is_match else 'FAILED':6}  {numbers}  {check.quantity}", flush=True)

    def check_row(self, path: Path, row: dict[Any, Any], row_records: pd.DataFrame) -> str:
        """Check one row, and return the name of the strongest check that it had."""
        if len(row_records):
            checks = [*compare_summary(row, row_records), *self.sampler.check_row(row_records)]
            self.report_checks(checks)
            kinds = [ORACLE_SEARCH] if row_records["method"].iloc[0] == "oracle" else [SELECTION, SOLVE]
            return next((kind for kind in kinds for check in checks if check.quantity.startswith(kind)), STORED_ONLY)
        rerun, is_cheap = find_rerun(path.parent.name, path.stem, row)
        if not self.is_full and not is_cheap:
            return NOT_RERUN
        scores = rerun(self.study, row)
        summary = records.summarise_records(scores[scores["method"] == row["method"]])
        if summary["seeds"] < (seed_count := row["seeds"]):
            # Samuelson's inequality: no value of a sample is further than this from the sample's mean.
            tolerance = row["std"] * (seed_count - 1) / seed_count**0.5 + TOLERANCE_DB
            quantity = f"gap_db, {SEED_0_RERUN}: within {tolerance:.3f} of the mean of {seed_count} seeds"
            self.report_checks([Check(quantity, row["gap_db"], summary["gap_db"], tolerance)])
            return SEED_0_RERUN
        self.report_checks([Check(f"{name}, {RERUN}", row[name], value) for name, value in summary.items()])
        return RERUN

    def check_table(self, path: Path) -> None:
        """Check a table against its checksum, and each of its rows against the current code."""
        notebook_directory, stored = get_notebook_directory(path), pd.DataFrame({"row": []})
        if (score_path := notebook_directory / f"{path.stem}.scores.parquet").exists():
            stored, checksum = records.read_records(score_path)
            if checksum != records.hash_table(path):
                self.report_failure(f"the table has been edited since {score_path.name} was saved with it")
        kinds: Counter[str] = Counter()
        for index, row in enumerate(pd.read_csv(path).to_dict("records")):
            print(f"  {describe_row(row)}")
            try:
                row_records = stored[stored["row"] == index]
                if row_records.empty:
                    row_records = reconstruct_records(self.study, notebook_directory, row)
                kinds[kind := self.check_row(path, row, row_records)] += 1
                if kind in (STORED_ONLY, NOT_RERUN):
                    print(f"    note    {kind}")
            except ValueError as error:
                self.report_failure(str(error))
        print("  Rows by their strongest check: " + "; ".join(f"{kind}: {count}" for kind, count in kinds.items()))

    def check_merged_table(self, path: Path, part_paths: list[Path]) -> None:
        """Check that a numbered table consists of exactly the rows that the notebooks saved for it."""
        table, expected = pd.read_csv(path), pd.concat(map(pd.read_csv, part_paths), ignore_index=True)
        if table.equals(expected):
            print(f"    ok      equals the rows of {', '.join(dict.fromkeys(each.parent.name for each in part_paths))}")
        else:
            self.report_failure(f"the table differs from the notebooks' {path.stem}_rows*.csv")


def verify_results(
    names: Sequence[str] = (), directory: Path | None = None, image_count: int = 1, is_full: bool = False
) -> int:
    """Check the tables `names` in the results `directory`, by default the committed one. Return the failure count."""
    directory = directory or paths.get_committed_directory()
    table_paths = find_tables(directory, names)
    manifest_path = directory / "manifest.json"
    profile = json.loads(manifest_path.read_bytes())["parameters"]["profile"] if manifest_path.exists() else "laptop"
    with TemporaryDirectory() as empty_cache:
        study = Study(profile, {"committed": [], "jobs": 1}, empty_cache)
        study.committed_directory = directory
        models = load_committed_models(paths.get_committed_directory()) | load_committed_models(directory)
        verifier = Verifier(study, Sampler(models, image_count), is_full)
        for path in table_paths:
            print(path.relative_to(directory).as_posix())
            if part_paths := sorted(directory.glob(f"*/{path.stem}_rows*.csv")):
                verifier.check_merged_table(path, part_paths)
            else:
                verifier.check_table(path)
    outcome = f"{verifier.failure_count} checks FAILED" if verifier.failure_count else "every check passed"
    print(f"{len(table_paths)} tables: {outcome}.")
    return verifier.failure_count
