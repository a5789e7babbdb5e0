"""Static checks of every notebook. tests/study/test_runner.py executes each cell twice."""

import ast
import re
from collections import Counter
from pathlib import Path

import nbformat
import pytest

from hyperdn_lib.study.profiles import Profile

PATHS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
NOTEBOOKS = {path.stem: nbformat.read(path, 4).cells for path in PATHS}
SCOPE_NODES = ast.FunctionDef, ast.Lambda, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp
CAPTION = re.compile(r" — (this run|committed|the paper): \S")
CAPTIONED_FIGURE_CALL = re.compile(r"study\.show_\w+|widgets\.show_interactive|show_\w+|compare_variants")
UNCAPTIONED_CALL = re.compile(r"display|plt\.show|.*\.(save_figure|render_table|to_string|to_html|to_markdown)")


def get_code_cells(notebook_name):
    return [cell for cell in NOTEBOOKS[notebook_name] if cell.cell_type == "code"]


def iterate_global_names(node, context, local_names=frozenset()):
    """Yield the global names that are read (`context` is ast.Load) or bound (ast.Store) under `node`."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef) and context is ast.Store and not local_names:
        yield node.name
    if isinstance(node, SCOPE_NODES):
        nested = list(ast.walk(node))
        # The empty string keeps `local_names` non-empty, which marks a nested scope.
        local_names = local_names | {""} | {child.arg for child in nested if isinstance(child, ast.arg)}
        local_names |= {
            child.id for child in nested if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)
        }
    if isinstance(node, ast.Name) and isinstance(node.ctx, context) and node.id not in local_names:
        yield node.id
    for child in ast.iter_child_nodes(node):
        yield from iterate_global_names(child, context, local_names)


@pytest.mark.parametrize("notebook_name", NOTEBOOKS)
def test_no_cell_rebinds_a_name_that_another_cell_or_a_function_reads(notebook_name):
    trees = [ast.parse(cell.source) for cell in get_code_cells(notebook_name)]
    bound_by_cell = [set(iterate_global_names(tree, ast.Store)) for tree in trees]
    binding_counts = Counter(name for names in bound_by_cell for name in names)
    rebound = {name for name, count in binding_counts.items() if count > 1}
    for tree, bound in zip(trees, bound_by_cell, strict=True):
        functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        read_by_functions = {name for function in functions for name in iterate_global_names(function, ast.Load)}
        assert not rebound & ((set(iterate_global_names(tree, ast.Load)) - bound) | read_by_functions)


@pytest.mark.parametrize("notebook_name", NOTEBOOKS)
def test_notebook_has_answers_and_links_to_the_next_one(notebook_name):
    last_cell = NOTEBOOKS[notebook_name][-1].source
    next_path = PATHS[(list(NOTEBOOKS).index(notebook_name) + 1) % len(PATHS)]
    assert sum(cell.source.count("<details>") for cell in NOTEBOOKS[notebook_name]) >= 2
    assert f"({next_path.name})" in last_cell


@pytest.mark.parametrize("notebook_name", NOTEBOOKS)
def test_parameter_cell_lists_only_profile_fields(notebook_name):
    assert set(re.findall(r'"(\w+)": None,  # ', get_code_cells(notebook_name)[0].source)) <= set(Profile.model_fields)


def test_widgets_are_saved_as_still_images():
    widget_cells = [
        (name, cell) for name in NOTEBOOKS for cell in get_code_cells(name) if "widgets.show_interactive" in cell.source
    ]
    assert len(dict(widget_cells)) >= 6
    assert all(set(cell.outputs[-1].data) == {"image/png", "text/plain"} for _, cell in widget_cells)


@pytest.mark.parametrize("notebook_name", NOTEBOOKS)
def test_tables_and_figures_are_displayed_only_with_captions(notebook_name):
    for cell in get_code_cells(notebook_name):
        calls = [ast.unparse(node.func) for node in ast.walk(ast.parse(cell.source)) if isinstance(node, ast.Call)]
        assert not [call for call in calls if UNCAPTIONED_CALL.fullmatch(call)]
        for output in cell.outputs:
            bundle = output.get("data", {})
            if "<table" in bundle.get("text/html", ""):
                assert CAPTION.search(bundle["text/plain"].partition("\n")[0]), cell.source
            if "image/png" in bundle:  # a cell's value, or a figure that it leaves open, is displayed without a caption
                assert output.output_type == "display_data", cell.source
                assert any(CAPTIONED_FIGURE_CALL.fullmatch(call) for call in calls), cell.source


def test_nbval_compares_most_outputs():
    cells = [cell for name in NOTEBOOKS for cell in get_code_cells(name) if cell.outputs]
    assert sum("nbval-ignore-output" in cell.metadata.get("tags", []) for cell in cells) < 0.15 * len(cells)
