"""Downloads that retry and resume, and are verified by a checksum before they are used."""

import hashlib
import shutil
import sys
import tarfile
import time
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import requests
from filelock import FileLock

from hyperdn_lib.data.image_directory import IMAGE_SUFFIXES
from hyperdn_lib.image.io import read_rgb8
from hyperdn_lib.utils.progress import make_progress_bar

RETRY_DELAYS_SECONDS = (1, 4, 15)
TIMEOUT_SECONDS = 30
TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


class DataError(RuntimeError):
    """A data file is missing or damaged."""


@dataclass(frozen=True)
class DatasetSpec:
    """Where a data set is stored under the data directory, and where it is published."""

    directory: str
    parts: tuple[str, ...]  # the subdirectories or files in use
    url: str  # an archive, or the directory of `file_names`
    checksum: str | None = None  # the CRC-32 of all pixels or the MD5 of the archive; None if it cannot be downloaded
    size_mb: int = 0  # of the download, approximately
    image_count: int | None = None
    archive_root: str = ""  # the directory in the archive that becomes `directory`
    file_names: tuple[str, ...] = ()


def has_checksum(path: Path, checksum: str) -> bool:
    """Return whether the file has `checksum`, which has the form "sha256:DIGEST" or "md5:DIGEST"."""
    algorithm, digest = checksum.split(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == digest


def compute_pixel_checksum(paths: list[Path]) -> str:
    """Return the CRC-32 of the images' pixels, which does not depend on how they are encoded or archived."""
    crc = 0
    for path in paths:
        crc = zlib.crc32(read_rgb8(path).tobytes(), crc)
    return f"crc:{crc:08x}"


def download_file(url: str, path: Path, checksum: str | None = None) -> Path:
    """Download `url` to `path`, unless that file exists with `checksum`. Return `path`, or raise DataError.

    After a network error, this call retries and a later call resumes, from the bytes that have arrived.
    """
    partial_path = path.with_name(f".{path.name}.part")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".download.lock")):
        if path.exists() and (not checksum or has_checksum(path, checksum)):
            return path
        for delay in (*RETRY_DELAYS_SECONDS, None):
            try:
                _append_remaining_bytes(url, partial_path)
                break
            except requests.RequestException as error:
                status = error.response.status_code if error.response is not None else None
                if delay is None or status not in (None, *TRANSIENT_STATUS_CODES):
                    raise DataError(f"{url} could not be downloaded ({error})") from error
                time.sleep(delay)
        if checksum and not has_checksum(partial_path, checksum):
            raise _reject_reply(
                url, partial_path, f"the published file (its {checksum.split(':')[0].upper()} hash differs)"
            )
        return partial_path.replace(path)


def _append_remaining_bytes(url: str, path: Path) -> None:
    """Request the bytes that `path` lacks. If the server does not support ranges, replace the whole file."""
    offset = path.stat().st_size if path.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if offset and response.status_code == 416:  # no bytes remain
            return
        response.raise_for_status()
        offset = offset if response.status_code == 206 else 0
        total = offset + int(response.headers["Content-Length"]) if "Content-Length" in response.headers else None
        bar = make_progress_bar(
            desc=url.split("/")[-1], initial=offset, total=total, unit="B", unit_scale=True, delay=2
        )
        with bar, path.open("ab" if offset else "wb") as file:
            for chunk in response.iter_content(2**14):
                bar.update(file.write(chunk))


def _reject_reply(url: str, path: Path, expected: str) -> DataError:
    """Delete a downloaded file, and return an error that shows what it was, such as a proxy's login page."""
    with path.open("rb") as file:
        reply = f"{path.stat().st_size:,} bytes that start with {file.read(40)!r}"
    path.unlink()
    return DataError(f"the reply from {url} is not {expected}: it has {reply}")


def _iterate_archive(path: Path) -> Iterator[tuple[PurePosixPath, IO[bytes] | None]]:
    """Yield the name and the content of each regular file in a zip or tar archive."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as zip_file:
            entries = [each for each in zip_file.infolist() if not each.is_dir()]
            yield from ((PurePosixPath(each.filename), zip_file.open(each)) for each in entries)
    else:
        with tarfile.open(path) as tar_file:
            yield from ((PurePosixPath(each.name), tar_file.extractfile(each)) for each in tar_file if each.isfile())


def _download_archive(spec: DatasetSpec, parts: Collection[str], directory: Path) -> None:
    """Download the archive beside `directory`, and extract the files in `parts` and the images directly under them."""
    checksum = None if str(spec.checksum).startswith("crc:") else spec.checksum
    archive_path = download_file(spec.url, directory.parent / spec.url.split("/")[-1], checksum)
    used_paths = {PurePosixPath(spec.archive_root, part) for part in parts}
    try:
        for name, content in _iterate_archive(archive_path):
            if content and (name in used_paths or (name.parent in used_paths and name.suffix in IMAGE_SUFFIXES)):
                path = directory / name.relative_to(spec.archive_root)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise _reject_reply(spec.url, archive_path, "a complete archive") from error


def _download_images(spec: DatasetSpec, directory: Path) -> None:
    for name in make_progress_bar(spec.file_names, desc=spec.directory, unit="file", delay=2):
        path = download_file(f"{spec.url}/{name}", directory / name)
        try:
            read_rgb8(path)
        except (OSError, ValueError) as error:
            raise _reject_reply(f"{spec.url}/{name}", path, "an image") from error


def download_dataset(spec: DatasetSpec, parts: Collection[str], target: Path) -> None:
    """Download and verify `parts` of a data set, or raise DataError.

    `target` appears only once it is complete. Until then, a hidden directory keeps the files for a later call.
    """
    staging = target.with_name(f".{target.name}.partial")
    directory = staging / "files"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(".datasets.lock")):
        if target.is_dir():  # another process has downloaded it
            return
        print(f"Downloading {spec.directory} (about {spec.size_mb} MB) from {spec.url} to {target}", file=sys.stderr)
        directory.mkdir(parents=True, exist_ok=True)
        if spec.archive_root:
            _download_archive(spec, parts, directory)
        else:
            _download_images(spec, directory)
        paths = sorted(path for path in directory.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)
        is_verified = not str(spec.checksum).startswith("crc:") or compute_pixel_checksum(paths) == spec.checksum
        if is_verified:
            directory.rename(target)
        shutil.rmtree(staging)
    if not is_verified:
        raise DataError("the pixel checksum does not match the published images")
