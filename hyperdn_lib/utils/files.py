"""Atomic file writes, and the location of the pretrained weights."""

import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
_TEMPORARY_PATHS: set[Path] = set()
_TEMPORARY_PATHS_LOCK = threading.RLock()  # re-entrant, because a signal handler runs in the main thread


@contextmanager
def write_atomically(path: str | Path, overwrite: bool = True, source: Path | None = None) -> Iterator[Path]:
    """Yield an empty temporary file to write to, and rename it to `path` if the block raises no exception.

    The file is never more widely readable than the file that it replaces, or than the file `source`.
    With `overwrite=False`, raise FileExistsError if `path` exists when the block ends.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with _TEMPORARY_PATHS_LOCK:
            _TEMPORARY_PATHS.add(temporary_path)
            _create_restricted(temporary_path, [other.stat() for other in (path, source) if other and other.exists()])
        yield temporary_path
        with _TEMPORARY_PATHS_LOCK:
            if not overwrite:
                path.touch(exist_ok=False)  # exclusive creation, so a concurrent writer's file is never replaced
            os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
        _TEMPORARY_PATHS.discard(temporary_path)


def _create_restricted(path: Path, references: list[os.stat_result]) -> None:
    """Create a file that grants the group and other users only what the umask and all `references` grant them."""
    mode = 0o666
    for reference in references:
        mode &= reference.st_mode | 0o600
    path.touch(mode, exist_ok=False)
    if any(reference.st_gid != path.stat().st_gid for reference in references):
        # The group's permissions would reach different users. Grant only what the group and others both have.
        shared = mode & mode >> 3 & 0o007
        path.unlink()  # not chmod, which leaves descriptors valid that were opened in the meantime
        path.touch(0o600 | shared << 3 | shared, exist_ok=False)


def exit_without_temporary_files(status: int) -> NoReturn:
    """Delete the temporary files of all threads, and end the process at once. For use in a signal handler."""
    with _TEMPORARY_PATHS_LOCK:
        for path in list(_TEMPORARY_PATHS):
            with suppress(OSError):
                path.unlink()
        os._exit(status)
