"""Execute notebooks in place, under the `quick` profile and from an empty cache: `make notebooks`."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient


def refresh_notebook(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    resources = {"metadata": {"path": path.parent}}
    NotebookClient(notebook, record_timing=False, store_widget_state=False, resources=resources).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):  # without a kernel, a widget view shows an error and hides the PNG
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    with TemporaryDirectory() as output_directory:
        os.environ.setdefault("HYPERDN_OUT", output_directory)
        os.environ.update(TQDM_DISABLE="1", OMP_NUM_THREADS="1")
        for name in sys.argv[1:]:
            refresh_notebook(Path(name))
