"""Run nbval from an empty cache, so that it checks the current code, and without progress bars."""

import os
import tempfile

import pytest


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # a pytest-xdist worker inherits the controller's output directory
        return
    output_directory = tempfile.TemporaryDirectory()
    config.add_cleanup(output_directory.cleanup)
    os.environ.update(HYPERDN_OUT=output_directory.name, TQDM_DISABLE="1")


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Skip Markdown outputs: a cell's report of cache hits depends on which notebooks ran before it."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/markdown",)
