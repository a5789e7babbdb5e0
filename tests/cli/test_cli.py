import json
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from PIL import Image, ImageCms, ImageOps

import hyperdn_lib as hd
from hyperdn_lib.cli import main
from hyperdn_lib.image.conversion import to_float32, to_uint8


@pytest.fixture
def y(crop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return hd.add_noise(crop[:, :41], "gaussian", 0, sigma=0.1).image.clip(0, 1)


def run_denoise(*arguments):
    return CliRunner().invoke(main, ["denoise", *map(str, arguments)], catch_exceptions=False)


def is_refused(result, message):
    return result.exit_code == 1 and len(result.stderr.splitlines()) == 1 and message in result.stderr


# These writers and readers are independent of the code under test.
def write_with_pillow(path, pixels):
    Image.fromarray(pixels).save(path, lossless=True, exact=True)


def write_lzw_tiff(path, pixels):
    tifffile.imwrite(path, pixels, compression="lzw")


WRITERS = {"png": imagecodecs.imwrite, "tif": write_lzw_tiff, "npy": np.save}
READERS = {"png": imagecodecs.imread, "tif": tifffile.imread, "npy": np.load}


@pytest.mark.parametrize(
    ("suffix", "dtype", "channels"),
    [("png", t, c) for t in ("uint8", "uint16") for c in (1, 2, 3, 4)]
    + [("tif", t, c) for t in ("uint8", "uint16", "float32") for c in (1, 3, 4)]
    + [("npy", "float64", 3), ("npy", "uint16", 1), ("webp", "uint8", 4), ("bmp", "uint8", 3), ("bmp", "uint8", 1)],
)
def test_bit_depth_and_alpha_are_preserved(suffix, dtype, channels, y):
    alpha = np.tri(*y.shape[:2]) * np.linspace(0.2, 1, y.shape[1])
    pixels = {1: y[..., 0], 2: np.dstack([y[..., 0], alpha]), 3: y, 4: np.dstack([y, alpha])}[channels]
    pixels = np.ascontiguousarray(pixels if "float" in dtype else np.rint(pixels * np.iinfo(dtype).max), dtype)
    WRITERS.get(suffix, write_with_pillow)(f"in.{suffix}", pixels)
    result = run_denoise(f"in.{suffix}", "-o", f"out.{suffix}", "--json")
    report, out = json.loads(result.stdout), READERS.get(suffix, lambda p: np.asarray(Image.open(p)))(f"out.{suffix}")
    assert (out.dtype, out.shape) == (pixels.dtype, pixels.shape)
    repeated = hd.solve(pixels, report["denoiser"], **report["params"])
    assert np.abs(to_float32(out).clip(0, 1) - repeated.clip(0, 1)).max() <= (0.501 / 255 if dtype == "uint8" else 1e-5)
    assert channels in (1, 3) or np.array_equal(out[..., -1], pixels[..., -1])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_orientation_and_colour_profile_are_preserved(suffix, y):
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x0112] = 6
    Image.fromarray(to_uint8(y)).save("Été [1] 2.JPG", exif=exif, icc_profile=profile, quality=95)
    assert run_denoise("Été [1] 2.JPG", "-o", f"out [Q=1].{suffix}").exit_code == 0
    original, out = (ImageOps.exif_transpose(Image.open(name)) for name in ("Été [1] 2.JPG", f"out [Q=1].{suffix}"))
    assert out.size == original.size == (48, 41) and hd.psnr(np.asarray(out), np.asarray(original)) > 19
    assert out.info["icc_profile"] == profile


def test_palette_image_is_denoised_as_rgb(y, crop):
    Image.fromarray(to_uint8(y)).quantize(256, dither=Image.Dither.NONE).save("in.png")
    run_denoise("in.png", "-o", "out.png")
    assert hd.psnr(np.asarray(Image.open("out.png")), crop[:, :41]) > hd.psnr(y, crop[:, :41]) + 3


def write_animated_png(path, y):
    Image.fromarray(to_uint8(y)).save(path, save_all=True, append_images=[Image.fromarray(to_uint8(1 - y))])


def write_oversized_png(path, y):
    write_with_pillow(path, to_uint8(y))
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def write_truncated_tiles(path, y):
    tifffile.imwrite(path, to_uint8(y), tile=(16, 16))
    path.write_bytes(path.read_bytes()[:-1000])


def write_truncated(path, y):
    Image.fromarray(to_uint8(y)).save(path) if path.suffix != ".npy" else np.save(path, y)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


@pytest.mark.parametrize(
    ("name", "write_file", "output", "message"),
    [
        ("a.npy", lambda p, y: np.save(p, y * np.nan), "o.npy", "NaN"),
        ("a.npy", lambda p, y: np.save(p, y.transpose(2, 0, 1)), "o.npy", "channels-first"),
        ("a.npy", lambda p, y: np.save(p, np.array([{}])), "o.npy", "not a plain array"),
        ("a.npy", lambda p, y: np.save(p, y), "o.png", "cannot store float32"),
        ("a.tif", lambda p, y: tifffile.imwrite(p, np.stack([y, y])), "o.npy", "2 frames"),
        ("a.png", lambda p, y: imagecodecs.imwrite(p, (y * 65535).astype("uint16")), "o.jpg", "cannot store uint16"),
        ("a.png", lambda p, y: write_with_pillow(p, to_uint8(y[..., [0, 1, 2, 2]])), "o.jpg", "alpha"),
        ("a.tif", lambda p, y: Image.new("CMYK", (9, 9)).save(p), "o.tif", "CMYK"),
        ("a.png", lambda p, y: write_with_pillow(p, to_uint8(y)), "o.xyz", "extension"),
        ("a.jpg", lambda p, y: Image.new("CMYK", (9, 9)).save(p), "o.jpg", "CMYK"),
        ("a.png", lambda p, y: p.write_text("words"), "o.png", "not an image"),
        ("a.png", lambda p, y: None, "o.png", "no such file"),
        ("a.tif", write_truncated_tiles, "o.tif", "truncated"),
        ("a.png", write_animated_png, "o.png", "2 pages"),
        ("a.png", write_oversized_png, "o.png", "over the limit"),
        *[
            (f"a.{suffix}", write_truncated, "o.npy", "truncated")
            for suffix in ("png", "jpg", "tif", "webp", "bmp", "npy")
        ],
    ],
)
def test_invalid_file_prints_one_line_and_writes_no_output(name, write_file, output, message, y, tmp_path):
    write_file(tmp_path / name, y)
    assert is_refused(run_denoise(name, "-o", output), message)
    assert {path.name for path in tmp_path.iterdir()} <= {name}


def test_existing_output_requires_overwrite(y, tmp_path):
    write_with_pillow("a.png", to_uint8(y))
    before = (tmp_path / "a.png").read_bytes()
    assert is_refused(run_denoise("a.png", "-o", "a.png"), "--overwrite") and is_refused(
        run_denoise(".", "-o", "."), "--overwrite"
    )
    assert (tmp_path / "a.png").read_bytes() == before
    assert (
        run_denoise("a.png", "-o", "a.png", "--overwrite").exit_code == 0
        and (tmp_path / "a.png").read_bytes() != before
    )


def test_invalid_file_does_not_stop_the_batch(y, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.png", "c.PNG"):
        write_with_pillow(tmp_path / "in" / name, to_uint8(y))
    for name in ("b.png", "notes.txt", "._a.png"):
        (tmp_path / "in" / name).write_text("words")
    (tmp_path / "in" / "deeper").mkdir()
    result = run_denoise("in", "-o", "out")
    lines = zip(result.stderr.splitlines(), ("._a.png", "deeper", "notes.txt", "b.png"), strict=True)
    assert result.exit_code == 1 and all(name in line for line, name in lines)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.png", "c.PNG"]
    assert is_refused(run_denoise("in/a.png", "out/a.png", "-o", "more"), "two inputs are named a.png")


def test_cli_import_loads_neither_numpy_nor_torch():
    code = "import sys, hyperdn_lib.cli; sys.exit(bool({'numpy', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
