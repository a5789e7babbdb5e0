import subprocess
import sys

# Third-party packages add warning filters and environment variables of their own, so they are imported first.
SCRIPT = """
import ast, importlib, os, sys, warnings
from pathlib import Path
import hyperdn_lib, pyvips
from PIL import Image

def get_global_state():
    return {
        "Pillow's size guard": Image.MAX_IMAGE_PIXELS,
        "libvips' cache size": pyvips.cache_get_max(),
        "warning filters": list(warnings.filters),
        "environment": dict(os.environ),
    }

root = Path(hyperdn_lib.__file__).parent
paths = sorted(path for path in root.rglob("*.py") if path.stem != "__main__")
for path in paths:
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and "hyperdn_lib" not in (source := ast.unparse(node)):
            exec(source, {})
before = get_global_state()
for path in paths:
    importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"))
    if changed := [name for name, value in get_global_state().items() if value != before[name]]:
        sys.exit(f"importing {path} changed {changed}")
print(len(paths))
"""


def test_importing_every_module_changes_no_global_state():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert int(process.stdout) > 50
