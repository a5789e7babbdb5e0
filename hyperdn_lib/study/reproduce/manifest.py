"""manifest.json: the parameters, versions, hardware, run times and commits behind a results directory."""

import json
import math
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from hyperdn_lib.inference.predictor import Predictor
from hyperdn_lib.search import labelling
from hyperdn_lib.study import paths
from hyperdn_lib.study.profiles import EXECUTION_KEYS, Profile
from hyperdn_lib.study.timing import describe_hardware
from hyperdn_lib.utils.files import write_atomically

PACKAGES = ("hyperdn", "numpy", "scipy", "numba", "scikit-image", "torch", "timm", "pandas", "papermill")


def sum_core_seconds(directory: Path, notebook: str = "*") -> float:
    """Return the original cost of the cached results that the notebooks used. Shared results count once."""
    entries = directory.glob(f"cache/ledger/{notebook}/[!.]*")
    return sum({entry.name: float(entry.read_text()) for entry in entries}.values())


def find_file_commits(directory: Path, previous: dict[str, str]) -> dict[str, str]:
    """Return the commit that made each label file and checkpoint. Old formats store none, and keep `previous`."""
    commits = {path: labelling.read(path)[1].get("commit") for path in directory.glob("labels/*.parquet")}
    commits |= {path: Predictor.load(path).notes.get("commit") for path in directory.glob("checkpoints/*.safetensors")}
    by_name = {path.relative_to(directory).as_posix(): commit for path, commit in sorted(commits.items())}
    return {name: commit or previous.get(name, "") for name, commit in by_name.items()}


def build_manifest(directory: Path, previous: dict, config: Profile, notebook: str, seconds: float) -> dict[str, Any]:
    """Return the manifest with one more run. The `previous` runs are kept only if their parameters are the same."""
    has_same_parameters = all(
        value == getattr(config, key, None)
        for key, value in previous.get("parameters", {}).items()
        if key not in {*EXECUTION_KEYS, "committed"}
    )
    runs, commit = previous.get("notebooks", {}) if has_same_parameters else {}, paths.get_git_commit()
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    for run in runs.values():  # older manifests state the versions only once
        run.setdefault("versions", previous.get("versions"))
    runs[notebook] = {
        "seconds": round(seconds, 1),
        "work_core_seconds": round(sum_core_seconds(directory, notebook)),
        "commit": commit,
        "versions": versions,
    }
    # For runs whose ledger has been deleted, shared results count more than once.
    without_ledger = [run for name, run in runs.items() if not (directory / "cache/ledger" / name).exists()]
    total_seconds = (
        sum_core_seconds(directory)
        + sum(run.get("seconds", 0) for run in runs.values())
        + sum(run.get("work_core_seconds", 0) for run in without_ledger)
    )
    return {
        "parameters": config.model_dump(),
        "commit": commit,
        "versions": versions,
        "hardware": describe_hardware(),
        "notebooks": dict(sorted(runs.items())),
        "files": find_file_commits(directory, previous.get("files", {})),
        "hours_at_most": round(total_seconds / 3600, 2),  # the cached results on one core, plus the notebooks' runs
    }


def update_manifest(directory: Path, config: Profile, notebook: str, seconds: float) -> None:
    """Record one notebook's run, under a lock, because concurrent runs may share `directory`."""
    path = directory / "manifest.json"
    with FileLock(directory / "cache" / "manifest.lock"), write_atomically(path) as temporary_path:
        previous = json.loads(path.read_text().strip() or "{}") if path.exists() else {}
        manifest = build_manifest(directory, previous, config, notebook, seconds)
        temporary_path.write_text(json.dumps(manifest, indent=2) + "\n")


def tabulate_costs(directory: Path) -> tuple[pd.DataFrame, str]:
    """Return every notebook's core-minutes in the manifest of `directory`, and the hardware of those runs."""
    manifest, rows = json.loads((directory / "manifest.json").read_bytes()), []
    for path in sorted(paths.find_project_directory().glob("notebooks/[0-9][0-9]_*.ipynb")):
        run = manifest["notebooks"].get(path.stem, {})
        minutes = math.ceil((run["seconds"] + run["work_core_seconds"]) / 60) if "seconds" in run else "not recorded"
        rows.append({"notebook": path.stem, "core_minutes": minutes})
    return pd.DataFrame(rows), manifest["hardware"]
