import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import hyperdn_lib as hd
from hyperdn_lib.image.conversion import to_uint8
from hyperdn_lib.image.io import read_rgb8


def write_12_bit_png(path, rgb):
    path.write_bytes(imagecodecs.png_encode(rgb.astype("u2") * 16))


WRITERS = {
    "palette.tif": lambda path, rgb: Image.fromarray(rgb).quantize(256).save(path),
    "min-is-white.tif": lambda path, rgb: tifffile.imwrite(path, 255 - rgb[..., 0], photometric="miniswhite"),
    "float-min-is-white.tif": lambda path, rgb: tifffile.imwrite(path, 1 - rgb[..., 0] / 255, photometric="miniswhite"),
    "planar.tif": lambda path, rgb: tifffile.imwrite(path, np.moveaxis(rgb, 2, 0), photometric="rgb"),
    "4-bit.tif": lambda path, rgb: tifffile.imwrite(path, np.rint(rgb[..., 0] / 17).astype("u1"), bitspersample=4),
    "12-bit.png": write_12_bit_png,
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_rgb8_interprets_the_colour_model(name, crop, tmp_path):
    WRITERS[name](tmp_path / name, to_uint8(crop))
    pixels = read_rgb8(tmp_path / name)
    assert (pixels.dtype, pixels.shape) == (np.uint8, crop.shape) and hd.psnr(pixels[..., 0], crop[..., 0]) > 30


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "avif"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_read_rgb8_equals_pillow_and_ignores_orientation(suffix, mode, crop, tmp_path):
    """Label files hold checksums of the pixels that Pillow decoded."""
    (exif := Image.Exif())[274] = 6
    Image.fromarray(to_uint8(crop[:, :37])).convert(mode).save(path := tmp_path / f"photo.{suffix}", exif=exif)
    expected = np.asarray(Image.open(path).convert("RGB"))
    assert np.array_equal(read_rgb8(path), expected)
    assert suffix == "bmp" or np.array_equal(read_rgb8(path, upright=True), np.rot90(expected, -1))


@pytest.mark.parametrize("suffix", ["tif", "jpg"])
def test_read_rgb8_refuses_cmyk(suffix, tmp_path):
    Image.new("CMYK", (9, 9)).save(tmp_path / f"print.{suffix}")
    with pytest.raises(ValueError, match="CMYK"):
        read_rgb8(tmp_path / f"print.{suffix}")


def test_changed_file_is_read_again(tmp_path):
    for value in (10, 20):
        Image.new("L", (8, 8), value).save(tmp_path / "flat.png")
        assert (read_rgb8(tmp_path / "flat.png") == value).all()
