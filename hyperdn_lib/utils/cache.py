"""The on-disk cache of labels, features, predictors, scores and other results."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from hyperdn_lib.utils.cache_keys import hash_file
from hyperdn_lib.utils.file_reads import ignore_reads, record_reads, report_reads
from hyperdn_lib.utils.files import write_atomically
from hyperdn_lib.utils.parallel import run_in_parallel
from hyperdn_lib.utils.progress import make_progress_bar


class Codec(NamedTuple):
    """A file format: its suffix, `save(value, path)` and `load(path)`."""

    suffix: str
    save: Callable[[Any, Path], object]
    load: Callable[[Path], Any]


class CacheTask(NamedTuple):
    """A function without arguments, and the key under which its result is stored. The key may contain "/"."""

    key: str
    function: Callable[[], Any]


def _save_npy(array: np.ndarray, path: Path) -> None:
    with path.open("wb") as file:  # given a path, np.save would append ".npy"
        np.save(file, array)


JSON_CODEC = Codec(
    ".json",
    save=lambda value, path: path.write_text(json.dumps(value, default=lambda numpy_value: numpy_value.tolist())),
    load=lambda path: json.loads(path.read_bytes()),
)
NPY_CODEC = Codec(".npy", _save_npy, partial(np.load, mmap_mode="c"))


def _run_task(task: CacheTask) -> tuple[Any, dict[str, str]]:
    """Return the result, and the hash of each data file that the task read.

    A path below the working directory is relative to it, so that a copy of a project checks its own files.
    """
    with record_reads() as paths:
        value = task.function()
    return value, {path.removeprefix(os.path.join(os.getcwd(), "")): hash_file(Path(path)) for path in sorted(paths)}


def _run_batch(tasks: Sequence[CacheTask]) -> dict[str, tuple[Any, dict[str, str]]]:
    return {task.key: _run_task(task) for task in tasks}


def _get_record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.check")


def _compute_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            crc = zlib.crc32(chunk, crc)
    return crc


def _is_valid(path: Path) -> bool:
    """Return whether the result at `path` is complete and undamaged, and the files that it read are unchanged."""
    ignore_reads(path, _get_record_path(path))
    try:
        record = json.loads(_get_record_path(path).read_bytes())
        report_reads(record["inputs"])  # an enclosing task depends on them too
        inputs = {name: hash_file(Path(name)) for name in record["inputs"]}
        return record == {"crc32": _compute_crc(path), "inputs": inputs}
    except OSError, ValueError, KeyError:
        return False


class Cache:
    """A directory with one file for each result, at `<kind>/<key><suffix>`. `hit_counts` counts hits by kind.

    A `.check` file beside each result holds its CRC, and the hashes of the data files that its task read. A result is
    recomputed if any of them differs.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self.hit_counts: Counter[str] = Counter()

    def __cache_key__(self) -> None:
        """No result depends on where it is cached."""

    def contains(self, kind: str, key: str, codec: Codec = JSON_CODEC) -> bool:
        """Return whether `get_or_compute` would reuse a stored result for `key`."""
        return _is_valid(self.directory / kind / f"{key}{codec.suffix}")

    def get_or_compute(
        self,
        kind: str,
        tasks: Sequence[CacheTask],
        codec: Codec = JSON_CODEC,
        *,
        code: Any = None,
        batch_size: int = 1,
        jobs: int = 1,
        scheduler: str | None = None,
        description: str = "",
    ) -> list[Any]:
        """Return each task's result as `codec` loads it, after running the tasks that are not yet cached.

        Workers receive `batch_size` consecutive tasks at a time. Only the calling process writes files, as each
        batch ends, so an interrupted call resumes. `code`, `jobs` and `scheduler` are passed to `run_in_parallel`,
        and `description` labels the progress bar.
        """
        paths = {task.key: self.directory / kind / f"{task.key}{codec.suffix}" for task in tasks}
        missing = {task.key: task for task in tasks if not _is_valid(paths[task.key])}
        hit_count = len(tasks) - len(missing)
        self.hit_counts[kind] += hit_count
        batches = [partial(_run_batch, batch) for batch in batched(missing.values(), batch_size, strict=False)]
        # A single task has no progress to show.
        bar_options: dict[str, Any] = {"disable": True} if len(batches) < 2 else {}
        with make_progress_bar(desc=description, total=len(tasks), initial=hit_count, delay=2, **bar_options) as bar:
            for results in run_in_parallel(batches, code, jobs, scheduler):
                for key, (value, inputs) in results.items():
                    self._store(paths[key], value, inputs, codec)
                bar.update(len(results))
        return [codec.load(paths[task.key]) for task in tasks]

    def _store(self, path: Path, value: Any, inputs: dict[str, str], codec: Codec) -> None:
        """Keep a result that another process has stored meanwhile: on Windows, a mapped file cannot be replaced."""
        ignore_reads(self.directory / "write.lock")
        with FileLock(self.directory / "write.lock"):
            if not _is_valid(path):
                with write_atomically(path) as temporary_path:
                    codec.save(value, temporary_path)
                with write_atomically(_get_record_path(path)) as temporary_path:
                    temporary_path.write_text(json.dumps({"crc32": _compute_crc(path), "inputs": inputs}))
