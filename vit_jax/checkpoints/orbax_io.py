"""Writes and reads a checkpoint's files with Orbax, in a folder or a bucket.

Orbax is slow to import, so this module is imported only when a checkpoint's arrays are needed.
"""

import asyncio
import contextlib
import errno
import inspect
import itertools
import logging
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax._src import distributed

from vit_jax.checkpoints.digests import DamageError
from vit_jax.io.storage import Location, is_bucket

_SAVE_TIMEOUT_SECONDS = 24 * 3600  # A host that dies is found much sooner, by JAX's heartbeats.
# How TensorStore and JAX begin the message of an error that says nothing about a file's contents.
_MACHINE_FAILURE = re.compile(
    r"\b(PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|ABORTED|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED)"
    r"|curl_code|http_response_code='(?!404|416)\d+'"
)

# After every save without OCDBT, Orbax warns that it found no OCDBT files to merge.
logging.getLogger("absl").addFilter(lambda record: "Skipping merge of OCDBT" not in str(record.msg))


class OtherHostError(OSError):
    """A save was given up because it failed on another host."""


def start_write(
    folder: Location, step: int, items: Mapping[str, Any], description: Mapping[str, Any]
) -> Callable[[], None]:
    """Starts writing `folder/step` in the background, and returns a function that waits for it.

    Each item is a nested dict of arrays. Every host must call this, and writes its own shards.
    Either call raises an `OSError` if the write fails.
    """
    options = ocp.CheckpointManagerOptions(
        # A mounted bucket can't rename a folder, so a last file marks the checkpoint as whole.
        temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath,
        step_name_format=_UnlistedSteps(),
        async_options=ocp.AsyncOptions(
            _SAVE_TIMEOUT_SECONDS, _Barrier(), create_directories_asynchronously=False
        ),
        create=False,
        save_root_metadata=False,
    )
    handlers: dict[str, Any] = {name: _tree_handler() for name in items}
    handlers["description"] = ocp.JsonCheckpointHandler()
    contents = {name: ocp.args.PyTreeSave(tree) for name, tree in items.items()}
    arguments = ocp.args.Composite(description=ocp.args.JsonSave(description), **contents)
    with _writing(folder):
        manager = _Manager(_orbax_path(folder), options=options, item_handlers=handlers)
        manager.save(step, args=arguments, force=True)
    return _writing(folder)(manager.close)


def read_item(folder: Location, like: Any = None) -> Any:
    """Reads one item of a checkpoint, such as `STEP/params`, as a tree of arrays.

    `like` is a tree of `jax.ShapeDtypeStruct`. A host reads only its own shards of an array that
    has a sharding there, straight onto its devices. Any other array is read whole, into NumPy.
    """

    def restore_args(array: jax.ShapeDtypeStruct) -> ocp.RestoreArgs:
        if array.sharding is None:
            return ocp.RestoreArgs(np.ndarray)
        return ocp.ArrayRestoreArgs(jax.Array, sharding=array.sharding, global_shape=array.shape)

    arguments = ocp.args.PyTreeRestore(like, jax.tree.map(restore_args, like))
    with contextlib.closing(_tree_handler()) as handler:
        try:
            return handler.restore(_orbax_path(folder), args=arguments)
        except Exception as error:  # Orbax reports an unreadable array as a bare Exception.
            # A resume deletes what is damaged, so a machine's failure must not pass for damage.
            failure = _machine_failure(error, folder)
            raise failure or DamageError(f"{folder.name}: {_first_line(error)}") from error


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """Returns False. Asking JAX here would upset the count that `devices.hosts` keeps."""
        return False


class _UnlistedSteps(ocp.step.NameFormat):
    """Names a step's folder by its number, and hides the earlier steps from the manager.

    `SavedRun` lists and deletes those. The manager doesn't know format 4, stops at a damaged step,
    and would list a bucket with a gRPC client that no setting can point at an emulator.
    """

    def build_name(self, step: int) -> str:
        return str(step)

    def find_all(self, base_path: Any) -> Iterator[Any]:
        return iter(())

    def find_step(self, base_path: Any, step: int) -> Any:
        raise ValueError(f"Step {step} is not listed.")


class _Barrier:
    """Makes the hosts wait for each other during one save, and ends it if any of them has failed.

    A host whose write fails skips some of Orbax's barriers, at which the others would wait until
    they time out. So the hosts meet in turn, whichever barrier each is at, and compare its name.
    """

    _turns = itertools.count()
    _has_failed = False

    def __call__(self, *, key: str, timeout_ms: int) -> None:
        client = distributed.global_state.client
        if client is None or self._has_failed:
            return
        turn = f"vit_jax/save/{next(self._turns)}"
        client.key_value_set(f"{turn}/{key}", "", allow_overwrite=True)
        client.wait_at_barrier(turn, timeout_ms)
        if len(client.key_value_dir_get(turn)) > 1:
            self._has_failed = True
            raise OtherHostError("it failed on another host")


async def _ending_all_reads(reading: Awaitable[Any]) -> Any:
    """Awaits the reading of many arrays. If one fails, the others end before its error is raised.

    Orbax would close its event loop under them, and Python would then print a long traceback for
    each, at some later moment.
    """
    callers = asyncio.all_tasks()
    try:
        return await reading
    except Exception:
        while reads := asyncio.all_tasks() - callers:
            await asyncio.gather(*reads, return_exceptions=True)
        raise


class _HostArrays(ocp.type_handlers.NumpyHandler):
    async def deserialize(self, *arguments: Any, **options: Any) -> Any:
        return await _ending_all_reads(super().deserialize(*arguments, **options))


class _PortableArrays(ocp.type_handlers.ArrayHandler):
    async def deserialize(self, *arguments: Any, **options: Any) -> Any:
        return await _ending_all_reads(super().deserialize(*arguments, **options))

    def typestr(self) -> str:
        """Labels sharded arrays as NumPy's, so that plain Orbax opens them on any machine."""
        return "np.ndarray"


def _tree_handler() -> ocp.PyTreeCheckpointHandler:
    handlers = ocp.type_handlers
    # Nothing changes the arrays while they are written. Orbax 0.11 copies them all the same.
    can_skip_copy = "deepcopy_host_arrays" in inspect.signature(handlers.NumpyHandler).parameters
    no_copy: dict[str, Any] = {"deepcopy_host_arrays": False} if can_skip_copy else {}
    on_devices = _PortableArrays(
        use_replica_parallel=True,  # Hosts that hold the same large shard each write a part of it.
        min_slice_bytes_for_replica_parallel=2**20,
        enable_write_sharding_file=False,
    )
    registry = handlers.create_type_handler_registry(
        (jax.Array, on_devices),
        (np.ndarray, _HostArrays(**no_copy)),
        (np.number, handlers.ScalarHandler()),
    )
    # Each array gets a folder whose files are written once. Orbax's default, OCDBT, rewrites one
    # manifest many times, and a bucket takes only one write a second to each name.
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_compression=False, type_handler_registry=registry
    )


def _orbax_path(folder: Location) -> epath.Path:
    """Returns the path to give Orbax. It reaches a bucket through that, and through TensorStore."""
    if not is_bucket(folder):
        path = epath.Path(folder)  # epath takes the local folder /gs/a for the bucket gs://a.
        return path if str(path) == str(folder) else epath.Path(f"/..{folder}")
    os.environ.setdefault("TENSORSTORE_GCS_BACKEND", "gcs")  # Or Orbax asks Google which to use.
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):  # TensorStore has names of its own.
        address = emulator if "://" in emulator else f"http://{emulator}"
        os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", address)
        os.environ.setdefault("GOOGLE_AUTH_TOKEN_FOR_TESTING", "anonymous")
    return epath.Path(folder)


@contextlib.contextmanager
def _writing(folder: Location) -> Iterator[None]:
    """Turns the errors of Orbax's layers, which share no base class, into `OSError`."""
    try:
        yield
    except Exception as error:
        # The barrier raises on every host. On the one that failed, the real error came before.
        cause = error.__context__ if isinstance(error, OtherHostError) else error
        if cause is None:
            raise
        raise _machine_failure(cause, folder) or OSError(_first_line(cause)) from error


def _machine_failure(error: BaseException, folder: Location) -> OSError | None:
    """Returns the failure of a disk, a network or memory that is behind an error, if any."""
    found = re.search(r"os_error_code='(\d+)'", str(error))  # TensorStore's, in a long message.
    code = int(found[1]) if found else getattr(error, "errno", None)
    if isinstance(error, MemoryError):
        code = errno.ENOMEM
    if code == errno.ENOENT or isinstance(error, FileNotFoundError):
        return None
    if code:
        return OSError(code, os.strerror(code), str(folder))
    if isinstance(error, OSError):
        return OSError(_first_line(error))
    if _MACHINE_FAILURE.search(str(error)):
        return OSError(f"The request for {folder} failed ({_first_line(error)}).")
    earlier = error.__cause__ or error.__context__
    return _machine_failure(earlier, folder) if earlier else None


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:160]
