"""Records which data files a computation reads, through Python's audit event for `open`.

A cache key covers code and objects, but not a file that the code opens by name. The audit hook is installed at the
first recording, and does nothing between recordings.
"""

import os
import site
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

CODE_SUFFIXES = (".py", ".pyc", ".nbi", ".nbc")  # cache keys cover source code, and so numba's compiled code


class _Recorder:
    """The audit hook, and the process-wide state of the recordings."""

    def __init__(self) -> None:
        self.recordings: list[tuple[set[str], set[str]]] = []  # the paths read and written in each open block
        self.lock = threading.Lock()
        self.paths_by_owner: dict[str, set[str]] = defaultdict(set)
        self.ignored_paths: set[str] = set()
        installed = *site.getsitepackages(), site.getusersitepackages(), Path(os.__file__).parent
        directories = *installed, Path(__file__).parents[1], "/proc", "/sys", "/dev"
        self.ignored_prefixes = tuple(os.path.join(str(directory), "") for directory in directories)

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self.recordings and isinstance(arguments[0], str | bytes | os.PathLike):
            path, is_truncated = os.path.abspath(os.fsdecode(arguments[0])), arguments[2] & (os.O_TRUNC | os.O_EXCL)
            if is_truncated or not arguments[2] & os.O_WRONLY:
                for read_paths, written_paths in self.recordings:
                    (written_paths if is_truncated else read_paths).add(path)

    def is_data_file(self, path: str) -> bool:
        is_ignored = path in self.ignored_paths or path.startswith(self.ignored_prefixes)
        return not is_ignored and not path.endswith(CODE_SUFFIXES) and os.path.isfile(path)


@cache
def _get_recorder() -> _Recorder:
    """Return the only recorder. As a global, its changing state would alter cache keys."""
    recorder = _Recorder()
    sys.addaudithook(recorder.handle_event)
    return recorder


@contextmanager
def record_reads(owner: str | None = None) -> Iterator[set[str]]:
    """Yield a set that, after the block, holds the absolute paths of the files that it read but did not create.

    With an `owner`, the set includes the files of earlier blocks with that owner. A user's function may read a file
    at its first call only, and keep the content for later calls.
    """
    recorder = _get_recorder()
    paths: set[str] = set()
    recording: tuple[set[str], set[str]] = set(), set()
    with recorder.lock:
        recorder.recordings = [*recorder.recordings, recording]
    try:
        yield paths
    finally:
        with recorder.lock:
            recorder.recordings = [other for other in recorder.recordings if other is not recording]
        paths.update(filter(recorder.is_data_file, recording[0] - recording[1]))
        if owner is not None:
            recorder.paths_by_owner[owner] |= paths
            paths |= recorder.paths_by_owner[owner]
            report_reads(paths)


def report_reads(paths: Collection[str]) -> None:
    """Add files to the open recordings, for a result that depends on them but does not open them again."""
    for read_paths, _ in _get_recorder().recordings:
        read_paths.update(map(os.path.abspath, paths))


def ignore_reads(*paths: Path) -> None:
    """Exclude files from all recordings, because cache keys already cover their content."""
    _get_recorder().ignored_paths.update(map(os.path.abspath, paths))
