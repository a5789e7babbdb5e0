"""Scientific files keep their frames and tags. tifffile and Pillow write them, and read the results."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from PIL import Image, ImageOps, PngImagePlugin

import hyperdn_lib as hd
from hyperdn_lib.cli import main
from hyperdn_lib.image.conversion import to_uint8

PALETTE = np.outer([0, 1, 0], np.arange(256) * 257).astype(np.uint16)
LAYOUT_TAGS = {259, 273, 278, 279, 322, 323, 324, 325}  # compression, strips and tiles


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_denoise(*arguments):
    return CliRunner().invoke(main, ["denoise", *arguments], catch_exceptions=False)


def make_planes(crop, count):
    """Return `count` clean planes and their noisy versions, on 0–1."""
    x = np.stack([0.2 + 0.6 * np.rot90(crop[..., i % 3], i) for i in range(count)])
    return x, np.clip(x + np.random.default_rng(0).normal(0, 0.08, x.shape), 0, 1)


# Name: the array's shape before its last two axes, its type, its black and white levels, and tifffile's options.
TIFF_CASES = {
    "ImageJ, one directory": ((3,), ">u2", 0, 65535, {"imagej": True, "truncate": True, "metadata": {"axes": "TYX"}}),
    "ImageJ, calibrated": ((2, 2), "f4", 0, 1e-6, {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um"}}),
    "ImageJ, with a palette": ((), "u1", 0, 255, {"imagej": True, "colormap": PALETTE}),
    "OME": ((2, 2), "u2", 100, 400, {"ome": True, "metadata": {"axes": "ZCYX", "PhysicalSizeX": 0.65}}),
    "plain pages": (
        (3,),
        "u1",
        0,
        255,
        {"photometric": "minisblack", "metadata": None, "description": "25 µs".encode()},
    ),
    "one directory": ((2,), "u2", 0, 4095, {"truncate": True}),
    "CT": ((), "i2", -1000, 1000, {"compression": "zstd", "byteorder": ">"}),
    "kelvin": ((), "f8", 293, 293.01, {"photometric": "miniswhite", "bigtiff": True}),
    "map": (
        (),
        "f4",
        0,
        900,
        {"extratags": [(33550, "d", 3, (10, 10, 0)), (65000, "2I", 1, (1, 3)), (274, "H", 1, 6)]},
    ),
    "five bands": ((5,), "u2", 0, 65535, {"photometric": "minisblack", "planarconfig": "separate", "tile": (32, 32)}),
    "RGB and infrared": ((4,), "u1", 0, 255, {"photometric": "rgb", "planarconfig": "separate", "extrasamples": [0]}),
}


@pytest.mark.parametrize("name", TIFF_CASES)
def test_tiff_planes_are_denoised_and_tags_are_preserved(name, crop):
    leading, dtype, black, white, options = TIFF_CASES[name]
    x, y = (black + (white - black) * array for array in make_planes(crop, int(np.prod(leading))))
    tifffile.imwrite("in.tif", y.astype(dtype).reshape(*leading, 48, 48), **options)
    assert run_denoise("in.tif", "-o", "out.tif").exit_code == 0
    with tifffile.TiffFile("in.tif") as before, tifffile.TiffFile("out.tif") as after:
        (old,), (new,) = before.series, after.series
        assert (new.shape, new.axes, new.dtype, new.kind) == (old.shape, old.axes, old.dtype, old.kind)
        for tag in before.pages[0].tags:
            copied = after.pages[0].tags.valueof(tag.code)
            assert tag.code in LAYOUT_TAGS or np.array_equal(copied, tag.value) or "truncated" in tag.value, tag.name
        errors = [np.square(array.reshape(x.shape) - x).mean(axis=(1, 2)) for array in (new.asarray(), y)]
    assert (errors[0] < 0.7 * errors[1]).all()


@pytest.mark.parametrize("no_data", [-9999, -3.4028234663852886e38, np.nan])
def test_no_data_samples_are_preserved(no_data, photo):
    x, y = (500 + 100 * array[0] for array in make_planes(photo[:96, :96], 1))
    y[:30] = no_data
    tifffile.imwrite("in.tif", y.astype("f4"), extratags=[(42113, "s", 0, str(no_data))])
    run_denoise("in.tif", "-o", "out.tif")
    u = tifffile.imread("out.tif")
    assert np.array_equal(u[:30], y[:30].astype("f4"), equal_nan=True) and (u - x)[30:].std() < 0.6 * (y - x)[30:].std()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_declared_alpha_is_preserved_even_if_noisy(suffix, crop):
    y = to_uint8(np.moveaxis(make_planes(crop, 4)[1], 0, 2))
    Image.fromarray(y).save(f"in.{suffix}")
    run_denoise(f"in.{suffix}", "-o", f"out.{suffix}")
    u = np.asarray(Image.open(f"out.{suffix}"))
    assert np.array_equal(u[..., 3], y[..., 3]) and not np.array_equal(u[..., 0], y[..., 0])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_to_png_applies_orientation_and_photometric(orientation, crop):
    y = to_uint8(crop[:30, :, 0])
    with tifffile.TiffWriter("in.tif") as file:
        file.write(255 - y, photometric="miniswhite", extratags=[(274, "H", 1, orientation)])
        file.write(y[::4, ::4], subfiletype=1)  # a thumbnail
    run_denoise("in.tif", "-o", "out.png", "--noise", "none")
    rotated = Image.fromarray(y)
    rotated.getexif()[274] = orientation
    assert np.array_equal(Image.open("out.png"), ImageOps.exif_transpose(rotated))


@pytest.mark.parametrize("mode", ["1", "P"])
def test_bilevel_and_palette_tiffs_keep_their_colours(mode, crop):
    image = Image.fromarray(to_uint8(crop)).convert(mode)
    image.save("in.tif")
    for name in ("out.tif", "out.png"):
        run_denoise("in.tif", "-o", name, "--noise", "none")
        assert np.array_equal(Image.open(name).convert("RGB"), image.convert("RGB"))


@pytest.mark.parametrize("options", [{"imagej": True, "truncate": True}, {"compression": "zlib", "metadata": None}, {}])
def test_truncated_stack_is_refused(options, crop):
    tifffile.imwrite("in.tif", to_uint8(make_planes(crop, 6)[1]), **options)
    os.truncate("in.tif", os.path.getsize("in.tif") // 2)
    result = run_denoise("in.tif", "-o", "out.tif")
    assert result.exit_code == 1 and "truncated" in result.stderr and os.listdir() == ["in.tif"]


def test_peak_memory_is_independent_of_frame_count():
    peaks = []
    for count in (2, 2, 40):
        tifffile.imwrite("in.tif", np.ones((count, 256, 256), "u2"), imagej=True)
        tracemalloc.start()
        assert run_denoise("in.tif", "-o", "out.tif", "--noise", "none", "--overwrite").exit_code == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 10 * 256 * 256 * 2


def test_npy_stack_requires_channel_axis_and_its_report_reproduces_it(crop):
    y = make_planes(crop, 3)[1]
    np.save("in.npy", y)
    assert "--channel-axis none" in run_denoise("in.npy", "-o", "out.npy").stderr
    report = json.loads(run_denoise("in.npy", "-o", "out.npy", "--channel-axis", "none", "--json").stdout)
    assert np.array_equal(np.load("out.npy"), hd.solve(y, report["denoiser"], channel_axis=None, **report["params"]))


def test_png_colour_chunks_are_preserved(crop):
    chunks = PngImagePlugin.PngInfo()
    for name, content in ((b"gAMA", (10**5).to_bytes(4)), (b"cHRM", bytes(range(32))), (b"cICP", bytes([9, 16, 0, 1]))):
        chunks.add(name, content)
    Image.fromarray(to_uint8(crop)).save("in.png", pnginfo=chunks)
    run_denoise("in.png", "-o", "out.png")
    before, after = Image.open("in.png").info, Image.open("out.png").info
    assert all(after[key] == before[key] for key in ("gamma", "chromaticity"))
    assert b"cICP\x09\x10\x00\x01" in Path("out.png").read_bytes()


def test_non_utf8_file_names_are_supported(crop):
    names = sorted(os.fsdecode(b"caf\xe9." + suffix) for suffix in (b"png", b"tif", b"jfif", b"bmp"))
    os.mkdir("in")
    for name in names:
        Image.fromarray(to_uint8(crop)).save(f"in/{name}")
    assert run_denoise("in", "-o", "out").exit_code == 0 and sorted(os.listdir("out")) == names
