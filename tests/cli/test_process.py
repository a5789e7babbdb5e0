"""The command as a process: permissions, signals, the console's encoding and the import path."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from PIL import Image

from hyperdn_lib.cli import main
from hyperdn_lib.utils.files import write_atomically

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and signals")
BLOCKING_DENOISER = """
import threading

def block(y, k):
    print("started", flush=True)
    threading.Event().wait(120)
"""


@pytest.fixture
def default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@requires_posix
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("input_mode", "replaced_mode", "expected"),
    [(0o600, None, 0o600), (0o440, None, 0o640), (0o777, None, 0o644), (0o644, 0o600, 0o600), (0o640, 0o644, 0o640)],
)
def test_output_is_no_more_readable_than_its_input_or_the_replaced_file(
    suffix, input_mode, replaced_mode, expected, run_denoise, noisy, default_umask
):
    Image.fromarray(noisy).save(f"in.{suffix}")
    os.chmod(f"in.{suffix}", input_mode)
    if replaced_mode:
        Path(f"out.{suffix}").touch(replaced_mode)
    run_denoise(f"in.{suffix}", f"out.{suffix}", "--overwrite")
    assert os.stat(f"out.{suffix}").st_mode & 0o777 == expected


@requires_posix
def test_temporary_file_grants_nothing_to_a_different_group(tmp_path, default_umask):
    (source := tmp_path / "source").touch(0o640)
    other_groups = {1} if os.geteuid() == 0 else set(os.getgroups()) - {source.stat().st_gid}
    if not other_groups:
        pytest.skip("the user has only one group")
    os.chown(source, -1, other_groups.pop())
    with write_atomically(tmp_path / "output", source=source) as temporary_path:
        assert temporary_path.stat().st_mode & 0o777 == 0o600


@requires_posix
def test_sigterm_leaves_no_temporary_file(tmp_path, noisy):
    (tmp_path / "blocking.py").write_text(BLOCKING_DENOISER)
    tifffile.imwrite(tmp_path / "in.tif", noisy)
    arguments = ["in.tif", "-o", "out/", "--denoiser", "blocking.py:block", "--range", "k=1:2", "--noise", "gaussian"]
    command = [sys.executable, "-m", "hyperdn_lib", "denoise", *arguments]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n" and len(os.listdir(tmp_path / "out")) == 1
        process.terminate()
        assert not process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM and not os.listdir(tmp_path / "out")


def test_non_latin_names_are_escaped_on_a_cp1252_console(tmp_path, monkeypatch, noisy):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(noisy).save("写真.png")
    result = CliRunner("cp1252").invoke(main, ["denoise", "写真.png", "жук.png", "-o", "é/", "--strength", "0"])
    assert result.exit_code == 1 and os.listdir("é") == ["写真.png"]
    assert result.stdout.startswith(f"é{os.sep}\\u5199\\u771f.png: ") and "\\u0436\\u0443\\u043a.png" in result.stderr


def test_custom_denoiser_imports_sibling_modules(run_denoise, monkeypatch, noisy):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("code").mkdir()
    Path("code/sibling_at_import.py").write_text("from scipy.ndimage import gaussian_filter")
    Path("code/sibling_at_call.py").write_text("AXES = 0, 1")
    Path("code/custom.py").write_text(
        "from sibling_at_import import gaussian_filter\n"
        "def blur(y, width):\n"
        "    from sibling_at_call import AXES\n"
        "    return gaussian_filter(y, width, axes=AXES)\n"
    )
    np.save("in.npy", noisy)
    assert (
        "blur" in run_denoise("in.npy", "out.npy", "--denoiser", "code/custom.py:blur", "--range", "width=0.2:5").stdout
    )
