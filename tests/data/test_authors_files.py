import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hyperdn_lib.data import authors_files
from hyperdn_lib.data.authors_files import AuthorsFile, fetch_authors_file
from hyperdn_lib.data.datasets import DataError

CONTENT = b"published bytes"
FILE = AuthorsFile("checkpoints/model.pt", hashlib.sha256(CONTENT).hexdigest(), 1)


@pytest.fixture
def published_path(tmp_path, monkeypatch):
    """The path that a loopback server publishes as FILE. The data directory and the user's cache start empty."""
    for directory in ("site/checkpoints", "data/authors"):
        (tmp_path / directory).mkdir(parents=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site"))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setattr(authors_files, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(authors_files.pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("HYPERDN_DATA", str(tmp_path / "data"))
    yield tmp_path / "site" / FILE.repository_path
    server.shutdown()
    server.server_close()


def test_missing_file_is_downloaded_once(published_path):
    published_path.write_bytes(CONTENT)
    path = fetch_authors_file(FILE)
    published_path.unlink()
    assert fetch_authors_file(FILE) == path and path.read_bytes() == CONTENT


@pytest.mark.parametrize(("content", "message"), [(None, "404"), (b"<html>", "SHA256 hash")])
def test_failed_download_raises_and_leaves_no_file(content, message, published_path, tmp_path):
    if content:
        published_path.write_bytes(content)
    with pytest.raises(DataError, match=f"{message}.*put it in"):
        fetch_authors_file(FILE)
    assert not list((tmp_path / "cache" / "authors").glob("*model.pt*"))


def test_local_copy_takes_precedence_and_is_verified(published_path, tmp_path):
    published_path.write_bytes(CONTENT)
    path = tmp_path / "data" / "authors" / "model.pt"
    path.write_bytes(CONTENT)
    assert fetch_authors_file(FILE) == path
    path.write_bytes(CONTENT[:-1])
    with pytest.raises(DataError, match="published SHA-256"):
        fetch_authors_file(FILE)
