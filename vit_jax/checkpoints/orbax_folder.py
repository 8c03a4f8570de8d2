"""One checkpoint of format 1, 2 or 3. Orbax wrote it, with no checksums on its arrays."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from vit_jax.checkpoints.checksummed import DESCRIPTION, DamageError
from vit_jax.io import storage
from vit_jax.io.files import json_object


class OrbaxFolder:
    """Reads it, as `Checksummed` reads a later one."""

    def __init__(self, folder: storage.Location) -> None:
        self.folder = folder

    def description(self) -> dict[str, Any]:
        """Its JSON item."""
        try:
            description = json_object((self.folder / DESCRIPTION).read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise DamageError(str(error)) from error
        if not isinstance(description.get("format_version"), int):
            raise DamageError(f"{DESCRIPTION} has no format_version")
        return description

    def restore(self, item: str, like: Any) -> Any:
        """Whole arrays on the host, in the structure and the types of `like`, or as stored."""
        import orbax.checkpoint as ocp  # It is slow to import, and only old workdirs need it.

        host = jax.process_index()  # Orbax would otherwise wait for every host to do the same.
        alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
        on_host = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), like)
        with _local(self.folder / item) as folder, contextlib.closing(handler):
            try:
                return handler.restore(folder, args=ocp.args.StandardRestore(on_host))
            except Exception as error:  # Orbax reports unreadable arrays as a bare Exception.
                raise _meaning(error, self.folder / item) from error

    def verify(self) -> None:
        """Finds only the damage that stops Orbax."""
        for name in storage.files_under(self.folder):  # Orbax would call a locked file damaged.
            storage.read_range(self.folder / name, 0, 1)
        self.restore("params", None)
        if (self.folder / "optimizer").exists():
            self.restore("optimizer", None)


@contextlib.contextmanager
def _local(folder: storage.Location) -> Iterator[epath.Path]:
    """Orbax would reach a bucket with clients and credentials of its own."""
    if not storage.is_bucket(folder):
        yield epath.Path(folder)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name in storage.files_under(folder):
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes((folder / name).read_bytes())
        yield epath.Path(scratch)


def _meaning(error: Exception, folder: storage.Location) -> Exception:
    """A resume deletes what is damaged, so a failure of the machine must not pass for damage.

    Orbax wraps the cause, and TensorStore has the system's code deep in a long message.
    """
    cause: BaseException | None = error
    while cause:
        found = re.search(r"os_error_code='(\d+)'", str(cause))
        code = int(found[1]) if found else getattr(cause, "errno", None)
        code = errno.ENOMEM if isinstance(cause, MemoryError) else code
        if code == errno.ENOENT:
            return DamageError(f"a file of {folder.name} is missing")
        if code:
            return OSError(code, os.strerror(code), str(folder))
        cause = cause.__cause__
    return DamageError(str(error).partition("\n")[0][:160])
