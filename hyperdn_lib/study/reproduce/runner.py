"""Runs the notebooks with papermill, and writes the manifest and the report."""

import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import nbformat
from joblib import cpu_count
from tqdm import tqdm

from hyperdn_lib.study import custom_data, paths, profiles
from hyperdn_lib.study.profiles import Profile, ProfileError


class NotebookError(RuntimeError):
    """A notebook cell raised an exception."""


def parse_changes(settings: Sequence[str]) -> dict[str, Any]:
    """Parse the `key=value` arguments of --set. Values are YAML."""
    if invalid := [setting for setting in settings if "=" not in setting]:
        raise ProfileError(f"--set takes key=value; got {invalid[0]!r}")
    pairs = (setting.split("=", 1) for setting in settings)
    return {key.strip(): profiles.parse_yaml(value, f"the value of {key}") for key, value in pairs}


def select_notebooks(only: Sequence[str]) -> list[Path]:
    """Return the notebooks with the comma-separated numbers or names in `only`; all of them if it is empty."""
    notebooks = sorted((paths.find_project_directory() / "notebooks").glob("[0-9][0-9]_*.ipynb"))
    numbers = {Path(name.strip()).name.split("_")[0].zfill(2) for names in only for name in names.split(",")}
    if unknown := numbers - {notebook.name[:2] for notebook in notebooks}:
        raise ProfileError(
            f"no notebook {', '.join(sorted(unknown))}; choose from {', '.join(path.stem for path in notebooks)}"
        )
    return [notebook for notebook in notebooks if not numbers or notebook.name[:2] in numbers]


def accepts_changes(notebook: Path) -> bool:
    """Return whether the notebook's parameter cell defines `changes`."""
    cells = nbformat.read(notebook, 4).cells
    return any("changes" in cell.source for cell in cells if "parameters" in cell.metadata.get("tags", []))


def extract_changes(config: Profile) -> dict[str, Any]:
    """Return the `changes` that turn the named profile into `config`."""
    defaults = profiles.load_profile(config.profile).model_dump()
    changes = {key: value for key, value in config.model_dump().items() if value != defaults[key]}
    # A directory becomes the default of other data set parameters, so those must be given explicitly.
    return config.model_dump() if any(map(custom_data.is_image_directory, changes.values())) else changes


def reproduce(profile: str, only: Sequence[str] = (), settings: Sequence[str] = (), out: Path | None = None) -> Path:
    """Run copies of the notebooks in the output directory `out`, and return that directory."""
    config, notebooks = profiles.load_profile(profile, parse_changes(settings)), select_notebooks(only)

    # These imports are slow, so they follow the validation of the arguments.
    from hyperdn_lib.study.reproduce import data_check, manifest, report

    directory = (out or profiles.get_default_output_directory(config)).resolve()
    if directory == paths.find_project_directory().resolve():
        raise ProfileError("--out is the project directory, whose notebooks and README would be overwritten")
    report.check_overwritable(directory / "README.md")
    data_check.check_data(config, notebooks)
    for name in ("notebooks", "cache"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for name, seconds in execute_notebooks(notebooks, config, directory):
        manifest.update_manifest(directory, config, name, seconds)
    report.write_report(directory, config)
    return directory


def execute_notebooks(notebooks: list[Path], config: Profile, directory: Path) -> Iterator[tuple[str, float]]:
    """Yield each notebook's name and run time as it finishes. Those with the metadata `alone` never run in parallel."""
    changes = extract_changes(config)
    parameters = {"profile": config.profile, "changes": changes, "out": str(directory)}
    parallel = [path for path in notebooks if not nbformat.read(path, 4).metadata.get("alone")]
    if (process_count := min(config.side_by_side, cpu_count(), len(parallel))) > 1:
        execute = partial(execute_notebook, parameters=parameters | {"changes": changes | {"jobs": 1}}, progress=False)
        with multiprocessing.get_context("spawn").Pool(process_count, limit_to_one_core) as pool:
            # The first notebooks are the shortest, so running them last keeps every process busy to the end.
            yield from tqdm(pool.imap_unordered(execute, parallel[::-1]), total=len(parallel), unit="notebook")
        notebooks = [path for path in notebooks if path not in parallel]
    yield from (execute_notebook(path, parameters) for path in notebooks)


def limit_to_one_core() -> None:
    """Make the kernels that this process starts single-threaded, without progress bars."""
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1", TQDM_DISABLE="1")


def execute_notebook(notebook: Path, parameters: dict[str, Any], progress: bool = True) -> tuple[str, float]:
    """Run a copy of one notebook, and return its name and its run time in seconds."""
    import papermill

    from hyperdn_lib.study.reproduce.kernel import OwnInterpreterManager

    start, directory = time.perf_counter(), Path(parameters["out"])
    copy_path, ledger_directory = directory / "notebooks" / notebook.name, directory / "cache/ledger" / notebook.stem
    shutil.rmtree(ledger_directory, ignore_errors=True)
    os.environ.update(HYPERDN_LEDGER=str(ledger_directory), HYPERDN_PROGRESS="stderr")
    # papermill treats both paths as format strings.
    input_path, output_path = (str(path).replace("{", "{{").replace("}", "}}") for path in (notebook, copy_path))
    try:
        papermill.execute_notebook(
            input_path,
            output_path,
            {name: value for name, value in parameters.items() if name != "changes" or accepts_changes(notebook)},
            cwd=notebook.parent,
            progress_bar=progress and {"desc": notebook.stem},
            stderr_file=sys.stderr,
            kernel_name="python3",
            language="python",
            kernel_manager_class=OwnInterpreterManager,
        )
    except papermill.PapermillExecutionError as error:
        raise NotebookError(f"{notebook.stem} stopped with {error.ename}: {error.evalue} (see {copy_path})") from error
    finally:
        del os.environ["HYPERDN_LEDGER"], os.environ["HYPERDN_PROGRESS"]
    return notebook.stem, time.perf_counter() - start
