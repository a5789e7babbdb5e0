"""A notebook's first result is computed, not stored: it changes when a parameter in the first cell changes."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from hyperdn_lib.study.display import LIVE_RUN

PATHS = {path.name[:2]: path for path in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))}
RESULT_CALL = re.compile(r"study\.show_(table|chart)\(")
EDITS = {  # for each notebook, a statement that is appended to its parameter cell
    "00": "sigma = 0.05",
    "01": "seed = 1",
    "02": "seed = 1",
    "03": "changes['labels'] = 8",
    "04": "changes['test_images'] = 1",
    "05": "changes['mixed_tests'] = 3",
    "06": "changes['test_images'] = 1",
    "07": "changes['test_images'] = 1",
    "08": "changes['mixed_tests'] = 3",
    "09": "changes['test_size'] = 96",
    "10": "changes['adapted_tests'] = 4",
    "11": "changes['speed_shapes'] = [[32, 32], [48, 64]]",
    "12": "changes['blind_images'] = 1",
    "13": "changes['test_images'] = 1",
    "14": "changes['test_images'] = 1",
    "15": "changes['transfer_tests'] = 4",
}
SETUP = {"08": "changes['variants'] = ['plain-mlp']"}  # for both runs: by default, Tables 7 and 8 are not trained


def collect_live_results(cell):
    """Return the bodies of the cell's live tables, or else its figures. A caption may only repeat a parameter."""
    bundles = [output.data for output in cell.outputs if "data" in output]
    tables = [bundle["text/plain"].partition("\n") for bundle in bundles if "<table" in bundle.get("text/html", "")]
    images = [bundle["image/png"] for bundle in bundles if "image/png" in bundle]
    return [body for caption, _, body in tables if LIVE_RUN in caption] or images


def test_every_notebook_has_an_edit():
    assert set(PATHS) <= set(EDITS)


@pytest.mark.slow
@pytest.mark.parametrize("number", PATHS)
def test_changed_parameter_changes_the_first_result(number, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HYPERDN_OUT", str(tmp_path_factory.getbasetemp() / "shared-notebook-cache"))
    notebook = nbformat.read(PATHS[number], 4)
    parameters, *sources = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    sources = sources[: next(index for index, source in enumerate(sources, 1) if RESULT_CALL.search(source))]
    parameters += "\n" + SETUP.get(number, "")
    both_runs = [parameters, *sources, f"{parameters}\n{EDITS[number]}", *sources]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in both_runs]
    NotebookClient(notebook, resources={"metadata": {"path": PATHS[number].parent}}).execute()
    default, changed = (collect_live_results(notebook.cells[index]) for index in (len(sources), -1))
    assert default and changed and default != changed
