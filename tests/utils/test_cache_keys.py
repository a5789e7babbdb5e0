"""An edit changes the keys of the work that it can affect, and no others."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hyperdn_lib as hd
from hyperdn_lib.utils.cache_keys import compute_cache_key

PRINT_KEYS = """
from hyperdn_lib.predictor import encoders, training
from hyperdn_lib.search.labels import Source, compute_label
from hyperdn_lib.utils.cache_keys import compute_cache_key

for name in ("l2-tv", "l2-tv-bregman", "diffpir"):
    print(compute_cache_key(compute_label, Source(name, "gaussian", "bundled-train")))
print(compute_cache_key(training.train_network), compute_cache_key(encoders.ConvNeXt))
"""


@pytest.mark.slow
def test_library_edits_change_only_the_affected_keys(tmp_path):
    shutil.copytree(Path(hd.__file__).parent, tmp_path / "hyperdn_lib", ignore=shutil.ignore_patterns("__pycache__"))

    def compute_keys_after(*edits):
        for name, old, new in edits:
            path = tmp_path / "hyperdn_lib" / name
            assert old in path.read_bytes()
            path.write_bytes(path.read_bytes().replace(old, new, 1))
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.check_output([sys.executable, "-c", PRINT_KEYS], cwd=tmp_path, env=environment).split()

    first = compute_keys_after()
    second = compute_keys_after(
        ("denoisers/tv/kernels.py", b'"""Return the argmin', b'# A comment.\n    """Find the argmin'),
        ("denoisers/tv/bregman.py", b"f32(2 / 9)", b"f32(2 / 8)"),
        ("weights/prior.safetensors", b"bias", b"BIAS"),
        ("predictor/encoders.py", b"flip(-1)", b"flip(-2)"),
    )
    third = compute_keys_after(
        ("search/optimisers.py", b"radius /= 2.5", b"radius /= 2"),
        ("predictor/training.py", b"(), 1.0, foreach", b"(), 2.0, foreach"),
    )
    assert [a != b for a, b in zip(first, second, strict=True)] == [False, True, True, False, True]
    assert [a != b for a, b in zip(second, third, strict=True)] == [True, True, True, True, False]


def test_key_covers_lazily_imported_functions(monkeypatch):
    from hyperdn_lib.denoisers.tv import primal_dual

    original_key = compute_cache_key(lambda y: hd.solve(y, "l2-tv", lam=1))
    monkeypatch.setattr(primal_dual, "CONVEX_SAFETY_FACTOR", 2)
    assert compute_cache_key(lambda y: hd.solve(y, "l2-tv", lam=1)) != original_key


def test_key_accepts_closure_with_c_pointer():
    pointer = ctypes.pointer(ctypes.c_int(1))
    assert compute_cache_key(lambda y: y * pointer[0]) != compute_cache_key(lambda y: y + pointer[0])
