"""Progress bars for terminals and notebooks."""

import multiprocessing
import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class CellOutput:
    """A text stream that shows only its latest line, as one output of the running notebook cell."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.handle: Any = None

    def write(self, text: str) -> None:
        """Replace the line with `text`. tqdm erases a bar with spaces, which leaves an empty output."""
        from IPython.display import display

        if not text.strip("\r\n\x1b[A"):  # cursor movements
            return
        data = {"text/plain": text.strip()} if text.strip() else {"text/html": ""}
        if self.handle:
            self.handle.update(data, raw=True)
        else:
            self.handle = display(data, raw=True, display_id=True)

    def flush(self) -> None:
        """Do nothing: `write` is unbuffered."""


def make_progress_bar(iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Return a tqdm bar that disappears when it closes. `options` are tqdm's.

    Jupyter keeps a coloured strip for any text on stderr, so in a notebook the bar is a cell output instead, and worker
    processes show none. `hyperdn reproduce` sets HYPERDN_PROGRESS=stderr, which it forwards to the terminal.
    """
    if os.environ.get("HYPERDN_PROGRESS") != "stderr":
        if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
            options |= {"file": CellOutput(), "position": 0, "ncols": 100}
        elif multiprocessing.current_process().name != "MainProcess" and not sys.stderr.isatty():
            options["disable"] = True
    return tqdm(iterable, leave=False, **options)
