"""Fetching weights into a cache, which holds only whole files."""

import hashlib
import logging
import os
import shutil
import tempfile
import urllib.parse
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import requests
from etils import epath
from rich import progress

from vit_jax.checkpoints.hub import fetch_repository as fetch_repository  # Public here too.
from vit_jax.console import STDERR
from vit_jax.errors import UserError
from vit_jax.files import cache_folder, replacing

_LOG = logging.getLogger(__name__)

_CHUNK = 1 << 20
_TIMEOUT_SECONDS = 60
# These are public, so HTTPS reads them with no Google credentials.
_PUBLIC_BUCKETS = ("gs://vit_models/", "gs://big_vision/")
_PUBLIC_ENDPOINT = (
    os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com"
) + "/"


def cache_path(address: str) -> Path:
    """Where an address is kept. Published folders reuse file names, so the whole address counts."""
    digest = hashlib.sha256(address.encode()).hexdigest()[:16]
    return (
        cache_folder() / "downloads" / f"{digest}-{Path(urllib.parse.urlsplit(address).path).name}"
    )


def fetch_file(address: str) -> Path:
    """Returns the cached copy of an `http(s)://` or `gs://` file, downloading it if need be."""
    path = cache_path(address)
    if path.exists():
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


def _download(address: str, target: IO[bytes]) -> None:
    if address.startswith(_PUBLIC_BUCKETS):
        address = _PUBLIC_ENDPOINT + urllib.parse.quote(address.removeprefix("gs://"))
    if address.startswith("gs://"):
        source = epath.Path(address)
        with source.open("rb") as stream:
            _copy(iter(lambda: stream.read(_CHUNK), b""), target, source.stat().length)
        return
    with requests.get(address, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        size = int(response.headers.get("Content-Length", 0)) or None
        _copy(response.iter_content(_CHUNK), target, size)


def _copy(chunks: Iterable[bytes], target: IO[bytes], size: int | None) -> None:
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=STDERR) as bar:
        task = bar.add_task("", total=size)
        for chunk in chunks:
            bar.advance(task, target.write(chunk))
