"""The checkpoint and the oracle labels that the paper's authors published. They are not part of this package."""

import os
from pathlib import Path
from typing import NamedTuple

import pooch

from hyperdn_lib.data.download import DataError, download_file, has_checksum

BASE_URL = "https://github.com/JianminLiao/HyperDn-NeurIPS2026/raw/d71f1562fe473cf1bcb3fd2c4643be6e92a8c4e8"


class AuthorsFile(NamedTuple):
    """A file in the authors' repository."""

    repository_path: str
    sha256: str
    size_mb: int


CHECKPOINT = AuthorsFile(
    "checkpoints/hyperdn_source_s43.pt", "5ed67feb2bd4e60fa51f6efd468b5f847a241989f60ce9d4e72223df76201714", 11
)
ORACLE_LABELS = AuthorsFile(
    "assets/oracle_labels.tar.gz", "d56c5d03b1f25267536976cc7aa2968beb01b9f8f42a5153127ec1e4dcd93586", 18
)


def find_authors_file(file: AuthorsFile) -> Path | None:
    """Return the file's path under HYPERDN_DATA/authors, or None if it is not there."""
    data_directory = os.environ.get("HYPERDN_DATA")
    path = Path(data_directory or "", "authors", Path(file.repository_path).name).expanduser()
    return path if data_directory and path.is_file() else None


def fetch_authors_file(file: AuthorsFile) -> Path:
    """Return a verified copy: the one under HYPERDN_DATA/authors, else one that is downloaded to the user's cache."""
    name, url = Path(file.repository_path).name, f"{BASE_URL}/{file.repository_path}"
    if path := find_authors_file(file):
        if not has_checksum(path, f"sha256:{file.sha256}"):
            raise DataError(f"{path} does not have the published SHA-256 hash. Replace it with a copy from {url}.")
        return path
    try:
        return download_file(url, Path(pooch.os_cache("hyperdn"), "authors", name), f"sha256:{file.sha256}")
    except (DataError, OSError) as error:
        raise DataError(
            f"{name} ({file.size_mb} MB) is missing, and the download failed: {error}. "
            f"Download it from {url} and put it in $HYPERDN_DATA/authors."
        ) from error
