"""Metadata is copied to the output, or named on stderr. Pillow writes the inputs and reads the outputs."""

import io
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, IptcImagePlugin, PngImagePlugin

import hyperdn_lib as hd

SUFFIXES = ["jpg", "png", "tif", "webp"]
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6" dc:rights="SECRET-XMP"/></x:xmpmeta>'
IPTC = b"\x1c\x02\x74\x00\x0bSECRET-IPTC"
VIDEO = b"\0\0\0\x18ftypmp42SECRET-VIDEO" + bytes(range(256))
CAPTURE_TIME, LATITUDE = "2020:01:02 03:04:05", (52.0, 31.0, 12.5)


def make_exif(byteorder=">"):
    exif = Image.Exif()
    exif.endian = byteorder
    exif.update({274: 6, 315: "SECRET-ARTIST Zoë".encode()})
    exif.get_ifd(ExifTags.IFD.Exif).update({36867: CAPTURE_TIME, 37380: -1.5, 40962: 96, 40963: 64, 40965: {1: "R98"}})
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({2: LATITUDE, 18: "SECRET-DATUM"})
    return exif.tobytes()


def encode_jpeg(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **{"quality": 95, "subsampling": 0} | options)
    return file.getvalue()


def pack_segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def pack_resources(resources):
    return b"".join(struct.pack(">4sHHI", b"8BIM", k, 0, len(v)) + v + bytes(len(v) % 2) for k, v in resources.items())


def write_photograph(path, pixels, byteorder=">"):
    """Write a rotated photograph with every kind of metadata that its format can store."""
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode(), zip=True)
    options = {"exif": make_exif(byteorder), "icc_profile": PROFILE, "dpi": (300, 150), "quality": 95, "lossless": True}
    if path.endswith("tif"):
        (exif := Image.Exif()).load(options.pop("exif"))
        tags = {code: exif.get_ifd(code) if code in ExifTags.IFD else exif[code] for code in exif}
        tags[34665] = tags[34665] | {40965: exif.get_ifd(40965)}
        tags |= {315: "SECRET-ARTIST Zoë".encode(), 700: XMP, 34377: pack_resources({0x404: IPTC})}
        return Image.fromarray(pixels).save(path, tiffinfo=tags, icc_profile=PROFILE, dpi=(300, 150))
    extra = pack_segment(0xED, b"Photoshop 3.0\0" + pack_resources({0x404: IPTC}))
    Image.fromarray(pixels).save(path, xmp=XMP, pnginfo=text, extra=extra, **options)


def read_upright(path):
    return np.asarray(ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize("output_suffix", SUFFIXES)
@pytest.mark.parametrize("input_suffix", SUFFIXES)
def test_metadata_is_preserved_between_formats(input_suffix, output_suffix, run_denoise, clean, noisy):
    write_photograph(f"in.{input_suffix}", noisy, "<" if output_suffix == "png" else ">")
    stderr = run_denoise(f"in.{input_suffix}", path := f"out.{output_suffix}").stderr
    output, content = Image.open(path), Path(path).read_bytes()
    exif, is_rotated = output.getexif(), (input_suffix, output_suffix) != ("tif", "tif")
    details = exif.get_ifd(ExifTags.IFD.Exif)
    assert (details[36867], details[37380], exif.get_ifd(ExifTags.IFD.Interop)[1]) == (CAPTURE_TIME, -1.5, "R98")
    assert (details[40962], details[40963]) == ((64, 96) if is_rotated else (96, 64))
    assert exif.get_ifd(ExifTags.IFD.GPSInfo)[2] == LATITUDE and "SECRET-ARTIST Zoë".encode() in content
    assert output.info["icc_profile"] == PROFILE and output.info["xmp"] == XMP.replace(
        b"6", b"1" if is_rotated else b"6"
    )
    assert hd.psnr(read_upright(path), np.rot90(clean, -1)) > hd.psnr(noisy, clean) + 2
    if input_suffix != "webp" and output_suffix != "webp":
        assert output.info["dpi"] == pytest.approx((150, 300) if is_rotated else (300, 150), abs=0.1)
    if input_suffix in ("jpg", "tif"):
        assert (IPTC in content or IPTC.hex().encode() in content) == (output_suffix != "webp")
        assert ("IPTC" in stderr) == (output_suffix == "webp")
    assert not stderr or output_suffix == "webp"


@pytest.mark.parametrize("strength", ["0", "1"])
@pytest.mark.parametrize(("input_suffix", "output_suffix"), [*zip(SUFFIXES, SUFFIXES, strict=True), ("jpg", "tif")])
def test_strip_metadata_keeps_only_what_display_needs(input_suffix, output_suffix, strength, run_denoise, noisy):
    write_photograph(source := f"in.{input_suffix}", noisy)
    if input_suffix in ("jpg", "png"):
        Path(source).write_bytes(Path(source).read_bytes() + VIDEO)
    result = run_denoise(source, path := f"out.{output_suffix}", "--strip-metadata", "--strength", strength)
    output = Image.open(path)
    assert b"SECRET" not in Path(path).read_bytes() and not output.getexif().keys() & set(ExifTags.IFD)
    assert output.info["icc_profile"] == PROFILE and "xmp" not in output.info and not result.stderr
    assert hd.psnr(read_upright(path), read_upright(source)) > 20
    assert np.array_equal(read_upright(path), read_upright(source)) == (strength == "0")


@pytest.mark.parametrize("suffix", ["bmp", "npy"])
def test_formats_without_metadata_name_what_they_lack(suffix, run_denoise, noisy):
    write_photograph("in.jpg", noisy)
    (line,) = run_denoise("in.jpg", f"out.{suffix}").stderr.splitlines()
    assert all(name in line for name in ("in.jpg", "colour profile", "EXIF", "XMP", "IPTC"))


@pytest.mark.parametrize("options", [["--strength", "0"], ["--noise", "none"]])
def test_unchanged_jpeg_is_not_encoded_again(options, run_denoise, noisy):
    Path("in.jpg").write_bytes(encode_jpeg(noisy, quality=100, progressive=True, exif=make_exif()))
    run_denoise("in.jpg", "copy.jpg", *options)
    run_denoise("in.jpg", "stripped.jpg", *options, "--strip-metadata")
    assert Path("copy.jpg").read_bytes() == Path("in.jpg").read_bytes()
    assert np.array_equal(read_upright("stripped.jpg"), read_upright("in.jpg"))


def test_png_text_and_private_chunks_are_preserved_or_named(run_denoise, noisy):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Copyright", "example")
    chunks.add_text("Description", "long " * 99, zip=True)
    chunks.add_itxt("Title", "写真")
    chunks.add(b"prVt", b"safe to copy", after_idat=True)
    chunks.add(b"prVT", b"depends on the pixels")
    Image.fromarray(noisy).save("in.png", pnginfo=chunks)
    assert run_denoise("in.png", "out.png").stderr == "Warning: in.png: the output lacks its prVT chunk\n"
    assert Image.open("out.png").text == Image.open("in.png").text and b"safe to copy" in Path("out.png").read_bytes()
    assert re.findall(r"text \((\w+)\)", run_denoise("in.png", "out.jpg").stderr) == [
        "Copyright",
        "Description",
        "Title",
    ]


@pytest.mark.parametrize(("source", "path"), [("in.bmp", "out.bmp"), ("in.bmp", "out.png"), ("in.png", "out.bmp")])
def test_bmp_resolution_is_preserved(source, path, run_denoise, noisy):
    Image.fromarray(noisy).save(source, dpi=(300, 200))
    run_denoise(source, path)
    assert Image.open(path).info["dpi"] == pytest.approx((300, 200), abs=0.1)


def test_jpeg_comment_and_vendor_segments_are_preserved_or_named(run_denoise, noisy):
    resources = pack_resources({0x404: IPTC, 0x40C: b"NOISY-THUMBNAIL", 0x7D0: b"clipping path"})
    extra = pack_segment(0xE5, b"vendor data") + pack_segment(0xED, b"Photoshop 3.0\0" + resources)
    Path("in.jpg").write_bytes(encode_jpeg(noisy, comment="a comment", extra=extra))
    assert run_denoise("in.jpg", "out.jpg").stderr == "Warning: in.jpg: the output lacks its Photoshop thumbnail\n"
    output = Image.open("out.jpg")
    assert (output.info["comment"], output.app["APP5"]) == (b"a comment", b"vendor data")
    assert output.info["photoshop"] == {0x404: IPTC, 0x7D0: b"clipping path"}
    assert IptcImagePlugin.getiptcinfo(output)[2, 116] == b"SECRET-IPTC"
    assert re.search("APP5 segment, comment", run_denoise("in.jpg", "out.png").stderr)


def write_multi_picture(noisy, second, trailer=b""):
    Image.fromarray(noisy).save(
        "in.jpg", "MPO", save_all=True, append_images=[Image.fromarray(second)], exif=make_exif(), quality=95
    )
    Path("in.jpg").write_bytes(Path("in.jpg").read_bytes() + trailer)


def read_second_image(path):
    (image := Image.open(path)).seek(1)
    return np.asarray(image)


def test_secondary_image_and_video_are_preserved_or_named(run_denoise, clean, noisy):
    write_multi_picture(noisy, noisy[::-2, ::2], VIDEO)
    assert not run_denoise("in.jpg", "out.jpg").stderr
    output, content = Image.open("out.jpg"), Path("out.jpg").read_bytes()
    # A gain map or a depth map stays aligned only if the primary image keeps its stored orientation.
    assert output.getexif()[274] == 6 and hd.psnr(np.asarray(output), clean) > hd.psnr(noisy, clean) + 2
    assert np.array_equal(read_second_image("out.jpg"), read_second_image("in.jpg")) and content.endswith(VIDEO)
    assert sum(entry["Size"] for entry in output.mpinfo[0xB002]) == len(content) - len(VIDEO)
    assert "secondary images, video" in run_denoise("in.jpg", "out.png").stderr


def test_multi_picture_preview_is_rendered_again(run_denoise, clean, noisy):
    write_multi_picture(noisy, 255 - noisy)
    content = bytearray(Path("in.jpg").read_bytes())
    entry = Image.open("in.jpg").mpinfo[0xB002][1]
    position = content.index(struct.pack("<III", 0, entry["Size"], entry["DataOffset"]))
    struct.pack_into("<I", content, position, 0x010001)  # the type "large thumbnail"
    Path("in.jpg").write_bytes(content)
    run_denoise("in.jpg", "out.jpg")
    assert hd.psnr(read_second_image("out.jpg"), clean) > hd.psnr(noisy, clean) + 1


def make_exif_with_thumbnail(thumbnail):
    root = struct.pack("<HHHII", 1, 274, 3, 1, 6) + struct.pack("<I", 26)
    second = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 56, 514, 4, 1, len(thumbnail), 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + root + second + thumbnail


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_exif_thumbnail_is_rendered_again(suffix, run_denoise, clean, noisy):
    Path("in.jpg").write_bytes(encode_jpeg(noisy, exif=make_exif_with_thumbnail(encode_jpeg(noisy))))
    assert not run_denoise("in.jpg", f"out.{suffix}").stderr
    exif = Image.open(f"out.{suffix}").info["exif"].removeprefix(b"Exif\0\0")
    assert hd.psnr(np.asarray(Image.open(io.BytesIO(exif[56:]))), np.rot90(clean, -1)) > hd.psnr(noisy, clean) + 2
    assert "EXIF thumbnail" in run_denoise("in.jpg", "out.tif").stderr


def test_other_thumbnails_are_erased_and_named(run_denoise, noisy):
    xmp = b"<x:xmpmeta><xmp:Thumbnails><rdf:Alt>NOISY</rdf:Alt></xmp:Thumbnails></x:xmpmeta>"
    Path("in.jpg").write_bytes(encode_jpeg(noisy, exif=make_exif_with_thumbnail(b"NOISY, and no JPEG"), xmp=xmp))
    assert "XMP thumbnail, EXIF thumbnail" in run_denoise("in.jpg", "out.jpg").stderr
    assert b"NOISY" not in Path("out.jpg").read_bytes()


def test_metadata_that_exceeds_a_jpeg_segment_is_named(run_denoise, noisy):
    Image.fromarray(noisy).save("in.webp", lossless=True, xmp=XMP + b" " * 70_000)
    assert "XMP data" in run_denoise("in.webp", "out.jpg").stderr


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_damaged_metadata_does_not_prevent_denoising(suffix, run_denoise, noisy):
    rng, exif = np.random.default_rng(0), make_exif()
    for _ in range(25):
        damaged = np.frombuffer(exif, np.uint8).copy()
        damaged[rng.integers(6, len(exif), 4)] = rng.integers(0, 256, 4)
        extra = pack_segment(0xE1, damaged[: rng.integers(8, 2 * len(exif))].tobytes())
        Path("in.jpg").write_bytes(encode_jpeg(noisy[:32, :32], extra=extra))
        run_denoise("in.jpg", f"out.{suffix}", "--overwrite")
