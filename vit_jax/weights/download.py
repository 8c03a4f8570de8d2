"""Downloads weights from a web address or a bucket into a cache, which holds only whole files."""

import base64
import hashlib
import logging
import os
import shutil
import tempfile
import urllib.parse
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO

import google_crc32c
import requests
from rich import progress

from vit_jax.errors import MissingExtraError, UserError
from vit_jax.io import storage
from vit_jax.io.bucket_path import BucketPath
from vit_jax.io.console import STDERR
from vit_jax.io.files import cache_folder, replacing

_LOG = logging.getLogger(__name__)

_CHUNK = 1 << 20
_TIMEOUT_SECONDS = 60
# These are public, so HTTPS reads them with no Google credentials.
_PUBLIC_BUCKETS = ("gs://vit_models/", "gs://big_vision/", "gs://mixer_models/")
_PUBLIC_ENDPOINT = os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com"


def cache_path(address: str) -> Path:
    """Returns where an address is cached. Folders reuse file names, so the whole address counts."""
    digest = hashlib.sha256(address.encode()).hexdigest()[:16]
    name = Path(urllib.parse.urlsplit(address).path).name
    return cache_folder() / "downloads" / f"{digest}-{name}"


def is_folder(address: str) -> bool:
    """Returns whether an address is a folder in a private bucket."""
    is_known_file = not _is_private(address) or cache_path(address).is_file()
    return not is_known_file and storage.locate(address).is_dir()


def fetch_files(folder: str, names: Collection[str]) -> Path:
    """Returns a cached folder with these files of a bucket's folder, and no others."""
    copy = cache_folder() / "folders" / cache_path(folder).name
    for name in names:
        fetch_file(f"{folder}/{name}", copy / name)
    for path in copy.glob("[!.]*"):
        if path.name not in names:
            path.unlink(missing_ok=True)
    return copy


def fetch_file(address: str, path: Path) -> Path:
    """Downloads an `http(s)://` or `gs://` file to `path`, unless a current copy is there."""
    if path.exists() and _is_current(address, path):
        return path
    _LOG.info("Downloading %s", address)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The download has no name until it is whole, so not even a kill leaves part of it behind.
    with tempfile.TemporaryFile(dir=path.parent) as download:
        try:
            _download(address, download)
        except OSError as error:
            raise UserError(f"the download failed ({error}).") from error
        download.seek(0)
        with replacing(path) as scratch, scratch.open("wb") as stream:
            shutil.copyfileobj(download, stream, _CHUNK)
    return path


def _is_private(address: str) -> bool:
    return storage.is_bucket(address) and not address.startswith(_PUBLIC_BUCKETS)


def _is_current(address: str, path: Path) -> bool:
    """Returns whether a cached copy is up to date. Only files in private buckets ever change."""
    if not _is_private(address):
        return True
    try:
        with path.open("rb") as stream:
            return _checksums_match(BucketPath(address), stream)
    except (OSError, MissingExtraError) as error:
        raise UserError(
            f"its earlier download can't be checked against the bucket ({error}). Try again or, "
            f"to use that copy as it is, load {path}."
        ) from error


def _checksums_match(source: BucketPath, stream: IO[bytes]) -> bool:
    checksum = google_crc32c.Checksum()
    stream.seek(0)
    while chunk := stream.read(_CHUNK):
        checksum.update(chunk)
    return bool(source.facts().get("crc32c") == base64.b64encode(checksum.digest()).decode())


def _download(address: str, target: IO[bytes]) -> None:
    if _is_private(address):
        source = BucketPath(address)
        _copy_with_progress(source.chunks(), target, storage.size(source))
        if not _checksums_match(source, target):
            raise OSError("the file changed meanwhile, or was damaged on its way")
        return
    if storage.is_bucket(address):
        address = f"{_PUBLIC_ENDPOINT}/{urllib.parse.quote(address.removeprefix('gs://'))}"
    with requests.get(address, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        size = int(response.headers.get("Content-Length", 0)) or None
        _copy_with_progress(response.iter_content(_CHUNK), target, size)


def _copy_with_progress(chunks: Iterable[bytes], target: IO[bytes], size: int | None) -> None:
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=STDERR) as bar:
        task = bar.add_task("", total=size)
        for chunk in chunks:
            bar.advance(task, target.write(chunk))
