import hashlib
import shutil
import threading
import zlib
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hyperdn_lib.data import authors_files, datasets, download
from hyperdn_lib.data.datasets import DataError
from hyperdn_lib.study.reproduce import runner

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)
PIXEL_CHECKSUM = f"crc:{zlib.crc32(PIXELS.tobytes()):08x}"
FILE_NAMES = ("kodim01.png", "kodim02.png")


class FlakyHandler(SimpleHTTPRequestHandler):
    """Serves files with support for ranges. The server's `faults` maps a file name to what its next replies do."""

    def do_GET(self):
        name, offset = self.path.lstrip("/"), int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((name, offset))
        path, fault = Path(self.directory, name), (self.server.faults.get(name) or [None]).pop(0)
        if fault == "busy" or not path.exists():
            return self.send_error(503 if fault else 404)
        offset = 0 if fault == "ignore range" else offset
        content = b"<!DOCTYPE html><title>Log in</title>" if fault == "html" else path.read_bytes()[offset:]
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:20_000] if fault == "disconnect" else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server of the directory `site`, with two images. The user's cache directory starts empty."""
    (tmp_path / "site").mkdir()
    for name, image in zip(FILE_NAMES, PIXELS, strict=True):
        Image.fromarray(image).save(tmp_path / "site" / name)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(FlakyHandler, directory=tmp_path / "site"))
    server.url, server.requests, server.faults = f"http://127.0.0.1:{server.server_port}", [], {}
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.delenv("HYPERDN_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(datasets.pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0))
    for name, spec in datasets.DATASET_SPECS.items():
        monkeypatch.setitem(datasets.DATASET_SPECS, name, replace(spec, url=f"{server.url}/absent"))
    datasets._build_index.cache_clear()
    yield server
    datasets._build_index.cache_clear()
    server.shutdown()
    server.server_close()


def set_spec(name, **fields):
    """The `server` fixture restores the original."""
    datasets.DATASET_SPECS[name] = replace(datasets.DATASET_SPECS[name], **fields)


def test_single_files_are_downloaded_and_verified(server, tmp_path, capsys):
    set_spec("kodak24", url=server.url, image_count=2, file_names=FILE_NAMES)
    with pytest.raises(DataError, match="checksum does not match.*put the images in"):
        datasets.index_dataset("kodak24")
    assert not list((tmp_path / "cache").rglob("*.png")) and not (tmp_path / "cache/kodak24").exists()
    set_spec("kodak24", checksum=PIXEL_CHECKSUM)
    assert np.array_equal(datasets.index_dataset("kodak24")["kodim02"](), PIXELS[1])
    assert "Downloading kodak24 (about 15 MB)" in capsys.readouterr().err


@pytest.mark.parametrize(("faults", "message"), [(["busy"] * 3, "503"), (["html"], "not an image.*DOCTYPE")])
def test_failed_download_keeps_the_files_that_arrived(faults, message, server):
    set_spec("kodak24", url=server.url, image_count=2, file_names=FILE_NAMES, checksum=PIXEL_CHECKSUM)
    server.faults["kodim02.png"] = faults
    with pytest.raises(DataError, match=f"kodim02.png.*{message}"):
        datasets.index_dataset("kodak24")
    server.requests.clear()
    assert len(datasets.index_dataset("kodak24")) == 2 and server.requests == [("kodim02.png", 0)]


@pytest.mark.parametrize("last_fault", [None, "ignore range"])
def test_download_retries_and_resumes(last_fault, server, tmp_path):
    content = (tmp_path / "site/kodim01.png").read_bytes()
    arguments = f"{server.url}/kodim01.png", tmp_path / "copy", f"sha256:{hashlib.sha256(content).hexdigest()}"
    server.faults["kodim01.png"] = ["busy", "disconnect", last_fault]
    assert download.download_file(*arguments).read_bytes() == content
    assert download.download_file(*arguments).read_bytes() == content
    assert [offset > 0 for _, offset in server.requests] == [False, False, True]
    (tmp_path / "copy").write_text("damaged")
    assert download.download_file(*arguments).read_bytes() == content


def test_stl10_is_downloaded_and_read_in_column_major_order(server, tmp_path):
    (tmp_path / "stl10_binary").mkdir()
    (tmp_path / "stl10_binary" / "train_X.bin").write_bytes(b"".join(image.tobytes(order="F") for image in PIXELS))
    (tmp_path / "stl10_binary" / "unlabeled_X.bin").write_text("not used")
    shutil.make_archive(tmp_path / "site" / "stl", "gztar", tmp_path, "stl10_binary")
    set_spec("stl10", url=f"{server.url}/stl.tar.gz")
    with pytest.raises(DataError, match="MD5"):
        datasets.index_dataset("stl10")
    set_spec("stl10", checksum=f"md5:{hashlib.md5((tmp_path / 'site/stl.tar.gz').read_bytes()).hexdigest()}")
    assert np.array_equal(datasets.index_dataset("stl10")["00001"](), PIXELS[1])
    assert [path.name for path in (tmp_path / "cache").rglob("[!.]*.*")] == ["train_X.bin"]


def test_zip_archive_is_verified_by_pixel_checksum(server, tmp_path):
    for part, image in zip(("test", "train", "unused"), (*PIXELS, PIXELS[0]), strict=True):
        (tmp_path / "repository" / part).mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / "repository" / part / f"{part}.png")
    (tmp_path / "repository" / "train" / "Thumbs.db").write_text("not an image")
    shutil.make_archive(tmp_path / "site" / "master", "zip", tmp_path, "repository")
    set_spec("bsds500", url=f"{server.url}/master.zip", image_count=2, archive_root="repository")
    server.faults["master.zip"] = ["html"]
    with pytest.raises(DataError, match="master.zip is not a complete archive.*DOCTYPE"):
        datasets.index_dataset("bsds500")
    with pytest.raises(DataError, match="checksum does not match"):
        datasets.index_dataset("bsds500")
    set_spec("bsds500", checksum=PIXEL_CHECKSUM)
    assert np.array_equal(datasets.index_dataset("bsds500")["train"](), PIXELS[1])
    assert {path.name for path in (tmp_path / "cache").rglob("[!.]*.*")} == {"test.png", "train.png"}


def test_missing_or_damaged_dataset_raises_with_instructions(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERDN_DATA", str(tmp_path))
    with pytest.raises(DataError, match=f"download failed.*404.*{tmp_path / 'cbsd68'}"):
        datasets.index_dataset("cbsd68")
    assert len(server.requests) == 1
    with pytest.raises(DataError, match=f"put pristine_images in {tmp_path / 'wed'}"):
        datasets.index_dataset("wed")
    shutil.copytree(tmp_path / "site", tmp_path / "kodak24")
    with pytest.raises(DataError, match="holds 2 images of 24"):
        datasets.index_dataset("kodak24")
    directory = shutil.copytree(tmp_path / "site", tmp_path / "wed" / "pristine_images")
    (directory / "Thumbs.db").write_text("not an image")
    (directory / "kodim01.png").write_bytes((directory / "kodim01.png").read_bytes()[:500])
    assert list(datasets.index_dataset("wed")) == ["kodim01", "kodim02"]
    with pytest.raises(DataError, match="kodim01.png is damaged"):
        datasets.index_dataset("wed")["kodim01"]()


def test_polyu_uses_only_the_listed_pairs_and_their_split(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERDN_DATA", str(tmp_path))
    (tmp_path / "polyu").mkdir()
    for name in (*datasets.POLYU_FILES, "Canon_other_1_real.JPG", "Canon_other_1_mean.JPG"):
        Image.fromarray(PIXELS[0, :8, :8]).save(tmp_path / "polyu" / name)
    scenes = [scene for scene, _, _ in datasets.iterate_camera_pairs("polyu")]
    test_scenes = datasets.get_test_scenes("polyu")
    assert len(scenes) == 45 and sum(scene in test_scenes for scene in scenes) == 29
    assert set(scenes) - test_scenes == set(sorted(set(scenes))[::3])


def test_reproduce_names_all_missing_data_before_any_work(server, tmp_path, monkeypatch):
    settings = ["pretrained=false"]
    monkeypatch.setattr(authors_files, "BASE_URL", server.url)
    with pytest.raises(runner.ProfileError, match="nothing was run") as raised:
        runner.reproduce("laptop", settings=settings, out=tmp_path / "out")
    assert all(f"{name} is missing" in str(raised.value) for name in ("bsds500", "kodak24", "urban100", "polyu"))
    assert "hyperdn_source_s43.pt" in str(raised.value) and "oracle_labels.tar.gz" in str(raised.value)
    assert not (tmp_path / "out").exists()
    with pytest.raises(runner.ProfileError, match="bsds500 is missing") as raised:
        runner.reproduce("laptop", ["08"], settings, tmp_path / "out")
    assert "polyu" not in str(raised.value)


def test_bundled_photographs_keep_their_pixels():
    """Committed labels hold checksums of them, so a change in scikit-image's files would invalidate those labels."""
    photos = datasets.index_dataset("bundled-train") | datasets.index_dataset("bundled-test")
    means = {name: round(float(load().mean()), 1) for name, load in photos.items()}
    assert means == {
        "astronaut": 114.6,
        "coffee": 98.6,
        "hubble_deep_field": 19.2,
        "ihc": 160.3,
        "rocket": 65.3,
        "chelsea": 115.3,
        "motorcycle_left": 107.7,
    }


def test_crops_are_nested_and_lie_inside_their_photographs():
    short_list, long_list = (datasets.sample_crops("bundled-train", 48, count, (0.1, 1)) for count in (5, 60))
    assert long_list[:5] == short_list and len(set(long_list)) == 60 and len({crop.window for crop in long_list}) > 10
    for crop in long_list:
        height, width = datasets.index_dataset(crop.dataset)[crop.photo]().shape[:2]
        assert crop.top + crop.window <= height and crop.left + crop.window <= width
        assert crop.load_pixels().shape == (48, 48, 3)
