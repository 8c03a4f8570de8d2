"""An `etils.epath` path in Google Cloud Storage that several processes can share.

epath's own client keeps each listing for good, so one host would never see another's files, and
epath changes to TensorFlow's client wherever that is installed. This one always asks the bucket.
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
    """Every failure is an `OSError` that names the address. It can't append or rename."""

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Any]:
        client = _client()
        try:
            yield client
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{self} or its bucket does not exist.") from error
        except Exception as error:  # Those of gcsfs, aiohttp and google-auth share no base.
            cause = " ".join(str(error).split()) or type(error).__name__
            raise BucketError(f"The request for {self} failed ({cause}).") from error

    def facts(self) -> dict[str, Any]:
        """What the bucket says of the object, such as its `size`, `mtime` and `crc32c`."""
        with self._asking() as client:
            return client.info(str(self))

    def stat(self) -> stat_utils.StatResult:
        """A folder is any name that objects are under."""
        facts = self.facts()
        written = int(facts["mtime"].timestamp()) if "mtime" in facts else 0
        return stat_utils.StatResult(facts["type"] == "directory", facts["size"], written)

    def _is_folder(self) -> bool | None:
        try:
            return self.stat().is_directory
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        """A refusal is an error, and never taken for absence."""
        return self._is_folder() is not None

    def is_dir(self) -> bool:
        """Whether any object is under this name."""
        return self._is_folder() is True

    def is_file(self) -> bool:
        """Whether an object has this name."""
        return self._is_folder() is False

    def iterdir(self) -> Iterator[Self]:
        """The files and folders in this one. There are no empty folders, so none is missing."""
        names: list[str] = []
        with contextlib.suppress(FileNotFoundError), self._asking() as client:
            names = client.ls(str(self), detail=False)
        paths = (type(self)(f"gs://{name}") for name in names)
        return (path for path in paths if path != self)

    def glob(self, pattern: str) -> Iterator[Self]:
        """Only `pattern` is a pattern, whatever characters this path has."""
        first, _, rest = pattern.partition("/")
        for path in self.iterdir():
            if fnmatch.fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path]

    def rglob(self, pattern: str) -> Iterator[Self]:
        """The files at any depth whose own names match."""
        paths = (self / name for name in self.objects())
        return (path for path in paths if fnmatch.fnmatchcase(path.name, pattern))

    def objects(self) -> dict[str, dict[str, Any]]:
        """What the bucket says of each object under this folder, by its name from here."""
        found: dict[str, dict[str, Any]] = {}
        with contextlib.suppress(FileNotFoundError), self._asking() as client:
            found = client.find(str(self), detail=True)
        start = str(self).removeprefix("gs://") + "/"
        inside = (name for name in sorted(found) if name.startswith(start) and name[-1] != "/")
        return {name.removeprefix(start): found[name] for name in inside}

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        """A file that is written appears once it is closed."""
        if mode not in ("r", "rb", "w", "wb"):
            raise io.UnsupportedOperation(f"{self} can't be opened with mode {mode!r}.")
        with self._asking() as client:
            stream = client.open(str(self), mode[0] + "b")
        return stream if "b" in mode else io.TextIOWrapper(stream, **options)

    def read_bytes(self) -> bytes:
        """All of one version of the object."""
        with self._asking() as client:
            return client.cat_file(str(self))

    def read_text(self, encoding: str | None = None) -> str:
        """UTF-8, by default."""
        return self.read_bytes().decode(encoding or "utf-8")

    def read_range(self, start: int, length: int) -> bytes:
        """Part of the object."""
        with self._asking() as client:
            return client.cat_file(str(self), start, start + length)

    def chunks(self) -> Iterator[bytes]:
        """All of the object, a part at a time."""
        for start in range(0, self.stat().length, _CHUNK_BYTES):
            yield self.read_range(start, _CHUNK_BYTES)

    def write_bytes(self, data: bytes) -> int:
        """The object appears whole or not at all."""
        with self._asking() as client:
            client.pipe_file(str(self), data)
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        """UTF-8, by default."""
        self.write_bytes(data.encode(encoding or "utf-8", errors or "strict"))
        return len(data)

    def upload(self, file: Path) -> None:
        """A local file of any size. The object appears whole or not at all."""
        with self._asking() as client:
            client.put_file(str(file), str(self))

    def copy_from(self, source: "BucketPath") -> None:
        """The bucket makes the copy itself. The object appears whole or not at all."""
        with self._asking() as client:
            client.cp_file(str(source), str(self))

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder comes with its first file."""

    def unlink(self, missing_ok: bool = False) -> None:
        """Deletes the object. gcsfs would delete a bucket that was named alone."""
        with contextlib.suppress(*[FileNotFoundError] * missing_ok), self._asking() as client:
            if "/" not in str(self).removeprefix("gs://"):
                raise FileNotFoundError
            client.rm_file(str(self))

    def rmtree(self, missing_ok: bool = False) -> None:
        """Deletes the object, or those under it."""
        paths = [self / name for name in self.objects()]
        with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(lambda path: path.unlink(missing_ok=True), paths))
        if not paths:
            self.unlink(missing_ok)

    def resolve(self, strict: bool = False) -> Self:
        """An address is already absolute. epath would put the working directory before it."""
        return self

    def rename(self, target: Any) -> NoReturn:
        """It would be a copy and a deletion, which a kill can part."""
        raise io.UnsupportedOperation(f"{self} can't be renamed.")

    replace = rename
