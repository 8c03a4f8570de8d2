"""An `etils.epath` path in Google Cloud Storage that several processes can share.

This class replaces epath's own access to buckets, for two reasons. epath's client caches each
listing for good, so one host would never see another's files. And epath switches to TensorFlow's
client wherever that is installed. Here every call asks the bucket, through gcsfs.
"""

import concurrent.futures
import contextlib
import fnmatch
import functools
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn, Self

from etils.epath import gpath, stat_utils

from vit_jax.errors import MissingExtraError

_REQUESTS_AT_ONCE = 16
_CHUNK_BYTES = 32 << 20


@functools.cache
def _client() -> Any:
    try:
        from gcsfs.core import GCSFileSystem
    except ImportError as error:
        raise MissingExtraError("A gs:// address", "gcs") from error
    # It logs a traceback for each error that it also raises.
    logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)
    return GCSFileSystem(use_listings_cache=False)


class BucketError(OSError):
    """A request was refused or got no answer, so nothing is known of what it asked for."""


class BucketPath(gpath.PosixGPath):
    """A `gs://` path, which can't append or rename. Every failure is an `OSError` naming it."""

    @contextlib.contextmanager
    def _request(self) -> Iterator[Any]:
        client = _client()
        try:
            yield client
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{self} or its bucket does not exist.") from error
        except Exception as error:  # Those of gcsfs, aiohttp and google-auth share no base.
            cause = " ".join(str(error).split()) or type(error).__name__
            raise BucketError(f"The request for {self} failed ({cause}).") from error

    def facts(self) -> dict[str, Any]:
        """Returns the object's metadata, such as its `size`, `mtime` and `crc32c`."""
        with self._request() as client:
            return client.info(str(self))

    def stat(self) -> stat_utils.StatResult:
        """Returns the size and the time. Any name that has objects under it is a folder."""
        facts = self.facts()
        written = int(facts["mtime"].timestamp()) if "mtime" in facts else 0
        return stat_utils.StatResult(facts["type"] == "directory", facts["size"], written)

    def _is_folder_or_none(self) -> bool | None:
        try:
            return self.stat().is_directory
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        """Returns whether anything has this name. A refused request is an error, not absence."""
        return self._is_folder_or_none() is not None

    def is_dir(self) -> bool:
        """Returns whether any object is under this name."""
        return self._is_folder_or_none() is True

    def is_file(self) -> bool:
        """Returns whether an object has this name."""
        return self._is_folder_or_none() is False

    def iterdir(self) -> Iterator[Self]:
        """Yields the files and folders in this folder, or nothing if it doesn't exist."""
        names: list[str] = []
        with contextlib.suppress(FileNotFoundError), self._request() as client:
            names = client.ls(str(self), detail=False)
        paths = (type(self)(f"gs://{name}") for name in names)
        return (path for path in paths if path != self)

    def glob(self, pattern: str) -> Iterator[Self]:
        """Yields the matching paths. A `*` or `[` in this path's own name is not a pattern."""
        first, _, rest = pattern.partition("/")
        for path in self.iterdir():
            if fnmatch.fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path]

    def rglob(self, pattern: str) -> Iterator[Self]:
        """Yields the files at any depth whose own names match."""
        paths = (self / name for name in self.objects())
        return (path for path in paths if fnmatch.fnmatchcase(path.name, pattern))

    def objects(self) -> dict[str, dict[str, Any]]:
        """Returns the metadata of each object under this folder, by its relative name."""
        found: dict[str, dict[str, Any]] = {}
        with contextlib.suppress(FileNotFoundError), self._request() as client:
            found = client.find(str(self), detail=True)
        start = str(self).removeprefix("gs://") + "/"
        inside = (name for name in sorted(found) if name.startswith(start) and name[-1] != "/")
        return {name.removeprefix(start): found[name] for name in inside}

    def open(self, mode: str = "r", encoding: str | None = None, **options: Any) -> IO[Any]:
        """Opens the object. One that is being written appears when it is closed."""
        if mode not in ("r", "rb", "w", "wb"):
            raise io.UnsupportedOperation(f"{self} can't be opened with mode {mode!r}.")
        with self._request() as client:
            stream = client.open(str(self), mode[0] + "b")
        encoding = encoding or "utf-8"
        return stream if "b" in mode else io.TextIOWrapper(stream, encoding, **options)

    def read_bytes(self) -> bytes:
        """Returns the contents, all from one version of the object."""
        with self._request() as client:
            return client.cat_file(str(self))

    def read_range(self, start: int, length: int) -> bytes:
        """Returns `length` bytes from `start`, in one request."""
        with self._request() as client:
            return client.cat_file(str(self), start, start + length)

    def chunks(self) -> Iterator[bytes]:
        """Yields the contents in parts, so that a large object need not fit in memory."""
        for start in range(0, self.stat().length, _CHUNK_BYTES):
            yield self.read_range(start, _CHUNK_BYTES)

    def write_bytes(self, data: bytes) -> int:
        """Writes the object, whole or not at all."""
        with self._request() as client:
            client.pipe_file(str(self), data)
        return len(data)

    def upload(self, file: Path) -> None:
        """Writes the object from a local file of any size, whole or not at all."""
        with self._request() as client:
            client.put_file(str(file), str(self))

    def copy_from(self, source: "BucketPath") -> None:
        """Copies another object to this one without a download, whole or not at all."""
        with self._request() as client:
            client.cp_file(str(source), str(self))

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, because a folder appears with its first file."""

    def unlink(self, missing_ok: bool = False) -> None:
        """Deletes the object."""
        ignored = [FileNotFoundError] if missing_ok else []
        with contextlib.suppress(*ignored), self._request() as client:
            if "/" not in str(self).removeprefix("gs://"):  # gcsfs would delete the whole bucket.
                raise FileNotFoundError
            client.rm_file(str(self))

    def rmtree(self, missing_ok: bool = False) -> None:
        """Deletes the object, or all those under this name."""
        paths = [self / name for name in self.objects()]
        with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(lambda path: path.unlink(missing_ok=True), paths))
        if not paths:
            self.unlink(missing_ok)

    def resolve(self, strict: bool = False) -> Self:
        """Returns the path as it is, where epath would put the working directory before it."""
        return self

    def rename(self, target: Any) -> NoReturn:
        """Raises an error, because a kill could come between the copy and the deletion."""
        raise io.UnsupportedOperation(f"{self} can't be renamed.")

    replace = rename
