import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

from hyperdn_lib.study import display, paths
from hyperdn_lib.study.plotting import charts, figures
from hyperdn_lib.study.study import Study


@pytest.fixture
def outputs(monkeypatch):
    displayed = []
    monkeypatch.setattr(display, "get_ipython", object)
    monkeypatch.setattr(display, "display", lambda value, raw=False: displayed.append(value))
    return displayed


@pytest.fixture
def make_study(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "get_committed_directory", lambda: tmp_path / "committed")

    def make(directory):
        study = Study(out=tmp_path / directory, notebook="01_test")
        study.output_directory = tmp_path / directory
        return study

    return make


def make_table(gap, images, seeds):
    return pd.DataFrame({"method": ["a", "oracle"], "gap_db": [gap, 0], "seeds": [seeds, 1]}).assign(
        std=0.0, images=images, paper_gap_db=float("nan")
    )


def test_committed_table_follows_live_table_with_own_caption(make_study, outputs):
    make_study("committed").show_table(make_table(0.25, 300, 5), "gaps", "Gaps")
    make_study("live").show_table(make_table(0.5, 2, 1), "gaps", "Gaps", view=lambda t: t[["gap_db"]], unit="crops")
    assert [output["text/plain"].split("\n")[:3] for output in outputs[1:]] == [
        ["Gaps — this run: 2 crops, 1 seed", "gap_db", " 0.500"],
        ["Gaps — committed: 300 crops, 5 seeds", "gap_db", " 0.250"],
    ]
    assert outputs[0]["text/plain"].startswith("Gaps — committed: 300 images, 5 seeds")


def test_explicit_size_is_stored_with_its_own_run(make_study, outputs):
    make_study("committed").show_table(pd.DataFrame({"ms": [1.5]}), "times", "Times", size="60 crops")
    make_study("live").show_table(pd.DataFrame({"ms": [2.5]}), "times", "Times", size="3 crops")
    make_study("live").show_committed("times", "Times")
    captions = [output["text/plain"].split("\n")[0] for output in outputs[1:]]
    assert captions == ["Times — this run: 3 crops", *["Times — committed: 60 crops"] * 2]
    with pytest.raises(FileNotFoundError, match="no table 'absent'"):
        make_study("live").show_committed("absent", "Absent")


def test_figures_name_their_run_and_size(make_study, outputs, crop):
    make_study("committed").save_table(make_table(0.25, 300, 5), "gaps")
    study = make_study("live")
    study.show_chart(charts.plot_gaps, make_table(0.5, 2, 1), "gaps", "Gaps")
    study.show_figure(figures.plot_images({"a": crop, "b": crop}), "crop", "A crop")
    chart, gallery = outputs
    assert [axes.get_title() for axes in chart.axes] == ["this run: 2 images, 1 seed", "committed: 300 images, 5 seeds"]
    assert gallery.get_suptitle() == "A crop — this run: 1 image"
    assert {"gaps.csv", "gaps.png", "crop.png"} <= {path.name for path in study.get_output_path("").iterdir()}


def test_table_shows_index_escapes_text_and_aligns_headers_with_cells(outputs):
    table = pd.DataFrame({"value": [-1e-9, None], "count": [3.0, None]}, pd.Index(["<b>", "y"], name="method"))
    display.show_table(table, "Title", "origin")
    assert outputs[0]["text/plain"].split("\n")[2].split() == ["<b>", "0.000", "3"]
    markup = outputs[0]["text/html"]
    assert "<b>" not in markup and "<th>" not in markup and "<td>" not in markup and "nan" not in markup.lower()


@pytest.mark.slow
def test_saved_notebook_keeps_widget_image_and_no_progress_bar(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    widget_cell = """
from hyperdn_lib.study.plotting import figures, widgets
import ipywidgets
slider = ipywidgets.FloatSlider(2)
widgets.make_log_slider = lambda *bounds: slider
widgets.show_interactive(lambda a: figures.plot_lines({"line": ([0, 1], [0, a])}), a=(1, 2, 4))
"""
    bar_cell = "from hyperdn_lib.utils.progress import make_progress_bar\nfor _ in make_progress_bar(range(3)): pass"
    cells = [widget_cell, widget_cell, "slider.value = 3", bar_cell]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in cells])
    NotebookClient(notebook, kernel_name="python3", store_widget_state=False).execute()
    (_, _, initial), (_, _, moved), _, (bar,) = (cell.outputs for cell in notebook.cells)
    assert set(initial.data) == {"image/png", "text/plain"} and initial.data["image/png"] != moved.data["image/png"]
    assert bar.data == {"text/html": ""}
