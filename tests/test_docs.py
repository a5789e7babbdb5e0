import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hyperdn_lib as hd

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/interface.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", hd.__all__)
def test_public_docstring_has_numpy_sections(name):
    """`pytest --doctest-modules` runs the examples."""
    member = getattr(hd, name)
    sections = set(re.findall(r"^(\w+)\n-+$", inspect.getdoc(member), re.M))
    if inspect.isclass(member):
        assert sections & {"Parameters", "Attributes"}
    else:
        assert {"Parameters", "Returns"} <= sections
        parameter_section = inspect.getdoc(member).split("\nReturns\n")[0]
        documented = re.findall(r"\w+", " ".join(re.findall(r"^([\w*, ]+?)(?: :.*)?$", parameter_section, re.M)))
        assert set(inspect.signature(member).parameters) <= set(documented)
    assert "Examples" in sections and doctest.DocTestParser().get_examples(member.__doc__)


def test_solve_and_oracle_do_not_import_torch():
    code = "import sys, numpy as np, hyperdn_lib as hd\n"
    code += "hd.oracle(hd.solve(np.tri(8), 'l2-tv', lam=0.1), np.tri(8), 'l2-tv')\n"
    code += "assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
