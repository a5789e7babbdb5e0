"""Sphinx configuration for `make site`. The source directory is the repository's root."""

import shutil
import tomllib
from pathlib import Path
from typing import Any

project = "HyperDn"
release = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text("utf-8"))["project"]["version"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "numpydoc", "sphinx-mathjax-offline"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/site/api.rst", "notebooks/*.ipynb"]
include_patterns += ["results/laptop/README.md"]
exclude_patterns = [".*", "_site", "results/*/cache"]  # directories that are slow to search

# Notebooks are shown with their committed outputs. Each widget is followed by a still image, which needs no kernel.
nb_execution_mode = "off"
nb_mime_priority_overrides = [("html", "application/vnd.jupyter.widget-view+json", None)]
nb_render_markdown_format = "myst"
myst_enable_extensions = ["amsmath", "dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 6

default_role = "code"  # `name` in a docstring
autodoc_typehints = "none"
autodoc_member_order = "bysource"
numpydoc_show_class_members = False
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False

# This is appended to the README, so that the file itself stays plain Markdown.
NAVIGATION = """
```{toctree}
:caption: Notebooks
:hidden:
:glob:

notebooks/*
```

```{toctree}
:caption: Manual
:hidden:
:glob:

docs/*
```

```{toctree}
:caption: Reference
:hidden:

docs/site/api
results/laptop/README
CHANGELOG
```
"""


def append_navigation(app: Any, docname: str, source: list[str]) -> None:
    if docname == root_doc:
        source[0] += NAVIGATION


def redirect_notebook_outputs(app: Any) -> None:
    """Keep extracted figures in the build directory. MyST-NB would write them beside it, into the repository."""
    app.env.mystnb_config = app.env.mystnb_config.copy(output_folder=str(Path(app.doctreedir, "outputs")))


def write_index_page(app: Any, error: Exception | None) -> None:
    if error is None:
        shutil.copyfile(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Any) -> None:
    app.connect("source-read", append_navigation)
    app.connect("builder-inited", redirect_notebook_outputs, priority=900)
    app.connect("build-finished", write_index_page)
