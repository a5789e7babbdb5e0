"""The structure of a TIFF file is preserved, or its loss is named. tifffile writes the inputs and reads the outputs."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage.transform import downscale_local_mean

import hyperdn_lib as hd
from hyperdn_lib.image.ifd import Directory, Entry
from hyperdn_lib.image.tiff import list_images, open_tiff
from hyperdn_lib.image.tiff_tags import append_directories, make_pointer_tags


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_image_in_subifd_replaces_its_thumbnail(suffix, run_denoise, clean, noisy):
    with tifffile.TiffWriter("in.tif") as writer:
        writer.write(noisy[::4, ::4], subifds=1, subfiletype=1, extratags=[(315, "s", 0, "Artist")])
        writer.write(noisy)
    assert "thumbnail" in run_denoise("in.tif", f"out.{suffix}").stderr
    output = Image.open(f"out.{suffix}")
    assert output.getexif()[315] == "Artist" and hd.psnr(np.asarray(output), clean) > hd.psnr(noisy, clean) + 3


def test_full_size_images_in_subifds_are_denoised(run_denoise, clean, noisy):
    with tifffile.TiffWriter("in.tif") as writer:
        writer.write(noisy, subifds=1, metadata=None)
        writer.write(noisy[..., 0], metadata=None)
    assert not run_denoise("in.tif", "out.tif").stderr
    with tifffile.TiffFile("out.tif") as file:
        assert hd.psnr(file.pages[0].pages[0].asarray(), clean[..., 0]) > hd.psnr(noisy, clean) + 3
    assert "2 frames" in run_denoise("in.tif", "out.png", exit_code=1).stderr


def test_pyramid_levels_are_computed_from_the_denoised_image(run_denoise, noisy):
    stack, options = np.moveaxis(noisy, 2, 0), {"photometric": "minisblack", "tile": (16, 16)}
    with tifffile.TiffWriter("in.ome.tif", bigtiff=True) as writer:
        writer.write(stack, subifds=2, metadata={"axes": "CYX"}, **options)
        for step in (2, 4):
            writer.write(stack[:, ::step, ::step], subfiletype=1, **options)
    assert not run_denoise("in.ome.tif", "out.ome.tif").stderr
    with tifffile.TiffFile("out.ome.tif") as file:
        full, *levels = (level.asarray() for level in file.series[0].levels)
        assert file.pages[0].tile == (16, 16) and full.shape == stack.shape and not np.array_equal(full, stack)
    for step, level in zip((2, 4), levels, strict=True):
        assert np.abs(level - downscale_local_mean(full, (1, step, step))).max() <= 0.501


def test_overview_pages_are_named(run_denoise, noisy):
    with tifffile.TiffWriter("in.tif") as writer:
        for step in (1, 2, 4):
            writer.write(noisy[::step, ::step], subfiletype=int(step > 1), metadata=None)
    assert "thumbnail or overview pages (2)" in run_denoise("in.tif", "out.tif").stderr
    assert "reduced levels" in run_denoise("in.tif", "out.png").stderr


@pytest.mark.parametrize("big_tiff", [False, True])
def test_each_page_keeps_its_exif_directory(big_tiff, run_denoise, noisy):
    expected = [b"first\0", None, b"third\0"]
    with tifffile.TiffWriter("in.tif", bigtiff=big_tiff) as writer:
        children = [{34665: Directory(writer.tiff, {36867: Entry(2, 6, text)})} if text else {} for text in expected]
        for page_children in children:
            writer.write(noisy, metadata=None, extratags=make_pointer_tags(page_children, writer.tiff))
    with open("in.tif", "r+b") as file:  # neither tifffile nor Pillow can write these directories
        append_directories(file, list(filter(None, children)))
    run_denoise("in.tif", "out.tif")
    with tifffile.TiffFile("out.tif") as file:
        times = [page.tags.valueof("ExifTag", {}).get("DateTimeOriginal") for page in file.pages]
    assert times == ["first", None, "third"]


@pytest.mark.parametrize("suffix", ["tif", "npy"])
def test_valid_samples_never_become_no_data(suffix, run_denoise, noisy):
    y = (noisy[..., 0] // 12).astype(np.int16) - 11
    y[y == 0] = 1
    y[:20] = 0
    tifffile.imwrite("in.tif", y, extratags=[(42113, "s", 0, "0")])
    stderr = run_denoise("in.tif", f"out.{suffix}").stderr
    u = (np.load if suffix == "npy" else tifffile.imread)(f"out.{suffix}")
    assert np.array_equal(u == 0, y == 0) and not np.array_equal(u, y)
    assert ("GDAL_NODATA" in stderr) == (suffix == "npy")


def test_scattered_no_data_does_not_bias_valid_samples(run_denoise, clean, noisy):
    mask = np.random.default_rng(0).random(noisy.shape[:2]) < 0.3
    y = np.where(mask, -9999, noisy[..., 0].astype("f4"))
    tifffile.imwrite("in.tif", y, extratags=[(42113, "s", 0, "-9999")])
    run_denoise("in.tif", "out.tif")
    u = tifffile.imread("out.tif")
    error, noise = (u - clean[..., 0])[~mask], (y - clean[..., 0])[~mask]
    assert abs(error.mean() - noise.mean()) < 1 and error.std() < 0.8 * noise.std()
    expected = hd.denoise(np.ma.MaskedArray(y, mask), "l2-tv", "gaussian").image
    assert np.array_equal(u, expected.filled(-9999))


def test_file_without_valid_samples_is_copied(run_denoise):
    tifffile.imwrite("in.tif", np.full((8, 8), -1, "i2"), extratags=[(42113, "s", 0, "-1")])
    assert json.loads(run_denoise("in.tif", "out.tif", "--json").stdout)["denoiser"] == "none"
    assert (tifffile.imread("out.tif") == -1).all()


def test_12_bit_samples_keep_their_depth(run_denoise, clean, noisy):
    tifffile.imwrite("in.tif", noisy[..., 0].astype("u2") * 16, bitspersample=12)
    run_denoise("in.tif", "out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].bitspersample == 12
        assert hd.psnr(file.asarray() / 4080, clean[..., 0]) > hd.psnr(noisy, clean) + 3


def test_unequal_bit_depths_become_8_bits(run_denoise):
    tifffile.imwrite("in.tif", np.full((8, 8, 3), 255, "u1"), photometric="rgb")
    with tifffile.TiffFile("in.tif", mode="r+") as file:
        file.pages[0].tags["BitsPerSample"].overwrite((5, 6, 5))
        file.pages[0].tags["StripByteCounts"].overwrite(8 * 8 * 2)
        file.pages[0].tags["ImageDescription"].overwrite("")
    for path in ("out.tif", "out.png"):
        run_denoise("in.tif", path, "--strength", "0")
        assert np.array_equal(Image.open(path), np.full((8, 8, 3), 255))


@pytest.mark.parametrize(("ome", "expected_shape"), [(False, (2, 64, 96, 3)), (True, (2, 64, 96))])
def test_description_of_a_palette_stack_matches_the_output(ome, expected_shape, run_denoise, noisy):
    palette = np.tile(np.arange(256, dtype="u2") * 257, (3, 1))
    tifffile.imwrite("in.tif", np.moveaxis(noisy, 2, 0)[:2], colormap=palette, ome=ome, metadata={"axes": "TYX"})
    run_denoise("in.tif", "out.tif", "--strength", "0")
    with tifffile.TiffFile("out.tif") as file:
        assert (file.series[0].shape, file.series[0].axes[:3]) == (expected_shape, "TYX")


def test_zero_strength_is_exact_for_64_bit_integers(run_denoise, noisy):
    tifffile.imwrite("in.tif", y := noisy[..., 0].astype("i8") + 2**60)
    run_denoise("in.tif", "out.tif", "--strength", "0")
    assert np.array_equal(tifffile.imread("out.tif"), y)


def test_premultiplied_alpha_is_converted_for_png(run_denoise):
    tifffile.imwrite(
        "in.tif", np.full((8, 8, 4), (10, 20, 51, 51), "u1"), photometric="rgb", extrasamples=["assocalpha"]
    )
    run_denoise("in.tif", "out.png", "--strength", "0")
    assert Image.open("out.png").getpixel((0, 0)) == (50, 100, 255, 51)


def write_ome(path, planes, file_names):
    data = "".join(
        f'<TiffData FirstT="{index}" IFD="{file_names[:index].count(name)}" PlaneCount="1">'
        f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
        for index, name in enumerate(file_names)
    )
    xml = (
        '<?xml version="1.0" encoding="UTF-8"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
        '<Experimenter ID="Experimenter:0" LastName="SECRET"/><Image ID="Image:0" Name="SECRET">'
        '<Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" SizeX="96" SizeY="64" SizeC="1" SizeZ="1" '
        'SizeT="2" PhysicalSizeX="0.65" PhysicalSizeXUnit="µm"><Channel ID="Channel:0:0" SamplesPerPixel="1"/>'
        f"{data}</Pixels></Image></OME>"
    )
    tifffile.imwrite(path, planes, description=xml.encode(), metadata=None)


@pytest.mark.parametrize("options", [[], ["--strip-metadata"]])
def test_ome_xml_names_the_output_file(options, run_denoise, clean, noisy):
    write_ome("in.ome.tif", np.moveaxis(noisy, 2, 0)[:2], ["in.ome.tif"] * 2)
    run_denoise("in.ome.tif", "a & é.ome.tif", *options)
    Path("in.ome.tif").unlink()
    with tifffile.TiffFile("a & é.ome.tif") as file:
        assert (file.series[0].kind, file.series[0].axes) == ("ome", "TYX") and 'Unit="µm"' in file.ome_metadata
        assert hd.psnr(np.dstack(file.asarray()), clean[..., :2]) > hd.psnr(noisy, clean) + 3
        assert ("SECRET" in file.ome_metadata) == (not options)


def test_multi_file_ome_data_set_must_keep_its_names(run_denoise, clean, noisy):
    names = ["a.ome.tif", "b.ome.tif"]
    Path("in").mkdir()
    for index, name in enumerate(names):
        write_ome(f"in/{name}", noisy[..., index], names)
    assert "multi-file OME" in run_denoise("in/a.ome.tif", "renamed.ome.tif", exit_code=1).stderr
    run_denoise("in", "out")
    assert hd.psnr(np.dstack(tifffile.imread("out/a.ome.tif")), clean[..., :2]) > hd.psnr(noisy, clean) + 3


@pytest.mark.parametrize("imagej", [False, True])
def test_strip_metadata_keeps_the_axes_of_a_stack(imagej, run_denoise, noisy):
    metadata, tags = {"axes": "TYX", "Info": "SECRET", "patient": "SECRET"}, [(34737, "s", 0, "SECRET|")]
    tifffile.imwrite("in.tif", np.moveaxis(noisy, 2, 0)[:2], imagej=imagej, metadata=metadata, extratags=tags)
    run_denoise("in.tif", "out.tif", "--strip-metadata")
    with tifffile.TiffFile("out.tif") as file:
        assert (file.series[0].axes, file.series[0].shape) == ("TYX", (2, 64, 96))
    assert b"SECRET" not in Path("out.tif").read_bytes()
    run_denoise("out.tif", "again.tif")


def test_truncated_file_in_another_thread_does_not_affect_a_valid_file(tmp_path, noisy):
    valid_path, truncated_path, errors = tmp_path / "valid.tif", tmp_path / "truncated.tif", []
    for _ in range(4):
        tifffile.imwrite(valid_path, noisy, append=True, metadata=None)
    with tifffile.TiffFile(valid_path) as file:
        truncated_path.write_bytes(valid_path.read_bytes()[: file.pages[2].offset])

    def read_truncated():
        with pytest.raises(ValueError, match="truncated") as caught, open_tiff(truncated_path) as file:
            list_images(file)
        errors.append(caught.value)

    with open_tiff(valid_path) as file:
        (thread := threading.Thread(target=read_truncated)).start()
        thread.join()
        assert len(list_images(file)[0]) == 4 and len(errors) == 1
