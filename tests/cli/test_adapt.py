import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy.ndimage import gaussian_filter

import hyperdn_lib as hd
from hyperdn_lib.cli import main
from hyperdn_lib.image.conversion import to_uint8

DENOISER_SOURCE = """
from pathlib import Path
from scipy.ndimage import gaussian_filter

Path("ran").touch()

def blur(y, width, mode):
    return gaussian_filter(y, width, mode=mode, axes=(0, 1))
"""
ADAPT_COMMAND = "adapt mine.py:blur --range width=0.2:5 --range mode=reflect,constant --noisy noisy --clean clean -o p"


@pytest.fixture(autouse=True)
def example_directories(photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(DENOISER_SOURCE)
    Path("noisy").mkdir(), Path("clean").mkdir()
    for name, x, sigma in (("a", photo[:64, :64], 0.05), ("b", photo[100:164, 100:180], 0.15)):
        Image.fromarray(to_uint8(x)).save(f"clean/{name}.tif")
        Image.fromarray(to_uint8(hd.add_noise(x, "gaussian", 0, sigma=sigma).image)).save(f"noisy/{name}.png")


def run_command(command):
    return CliRunner().invoke(main, command.split(), catch_exceptions=False)


def test_adapted_predictor_is_used_by_denoise():
    assert "leave-one-out" in run_command(ADAPT_COMMAND).stderr and "--overwrite" in run_command(ADAPT_COMMAND).stderr
    Path("ran").unlink()
    assert "which denoiser" in run_command("denoise noisy/b.png -o out.png --predictor p").stderr
    assert not Path("ran").exists()  # loading a predictor file runs no code

    command = "denoise noisy/b.png --denoiser mine.py:blur --predictor p --json"
    report = json.loads(run_command(f"{command} -o out.png").stdout)
    y, x, u = (np.asarray(Image.open(name)) for name in ("noisy/b.png", "clean/b.tif", "out.png"))
    best = max(hd.psnr(gaussian_filter(y / 255, width, axes=(0, 1)), x) for width in np.geomspace(0.3, 4, 40))
    assert (report["denoiser"], report["params"]["mode"]) == ("blur", "reflect") and hd.psnr(u, x) > best - 0.2
    run_command(f"{command} -o same.png --strength 0")
    assert np.array_equal(Image.open("same.png"), y)


@pytest.mark.parametrize(("mode", "suffix"), [("L", "tif"), ("LA", "png")])
def test_custom_denoiser_receives_grey_files_as_2d_arrays(mode, suffix):
    Path("grey.py").write_text("def shrink(y, k):\n    height, width = y.shape\n    return y + k * (y.mean() - y)")
    Image.open("noisy/b.png").convert(mode).save(f"in.{suffix}")
    result = run_command(f"denoise in.{suffix} -o out.{suffix} --denoiser grey.py:shrink --range k=0:1:linear --json")
    assert 0.3 < json.loads(result.stdout)["params"]["k"] < 0.9


@pytest.mark.parametrize(
    ("modify_files", "command", "message"),
    [
        (lambda: Path("clean/a.tif").unlink(), ADAPT_COMMAND, "noisy/a.png needs one file with the same stem"),
        (lambda: Path("noisy/a.png").unlink(), ADAPT_COMMAND, "clean/a.tif needs one file with the same stem"),
        (lambda: Image.new("RGB", (9, 9)).save("clean/b.tif"), ADAPT_COMMAND, "noisy/b.png has shape"),
        (lambda: Path("noisy/b.png").write_text("words"), ADAPT_COMMAND, "noisy/b.png: truncated"),
        (lambda: Path("mine.py").write_text("1 / 0"), ADAPT_COMMAND, "ZeroDivisionError"),
        (None, ADAPT_COMMAND.replace(":blur", ":other"), "cannot load other"),
        (None, ADAPT_COMMAND.replace("0.2:5", "0.2"), "a range is"),
        (None, ADAPT_COMMAND.replace("0.2:5", "a:5"), "finite bounds"),
        (None, ADAPT_COMMAND.replace("--clean clean", "--metric ssim"), "needs clean images"),
        (None, "denoise noisy -o out --denoiser mine.py:blur", "needs a --range"),
        (None, "denoise noisy -o out --predictor mine.py", "not a saved predictor"),
    ],
)
def test_invalid_arguments_print_one_line(modify_files, command, message):
    if modify_files:
        modify_files()
    result = run_command(command)
    assert result.exit_code == 1 and len(result.stderr.splitlines()) == 1 and message in result.stderr
    assert not Path("p").exists()
