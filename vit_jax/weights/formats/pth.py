"""Reads `torch.save` files without torch, and without running any code that they name."""

import collections
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from vit_jax.errors import DamagedFileError, UserError
from vit_jax.weights.formats.unwrap import unwrap

_DTYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
# The keys under which training scripts describe their run.
_NOTES = ("meta", "arch", "args", "class_to_idx", "classes", "class_names")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PARSE_ERRORS = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    AttributeError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
)


class _Tensor(NamedTuple):
    """A tensor whose bytes have not been read: a strided view of one of the file's storages."""

    storage: str
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, data: bytes) -> np.ndarray:
        """Returns the array, given its storage's bytes. NumPy checks that it stays within them."""
        if not isinstance(self.dtype, np.dtype):
            raise pickle.UnpicklingError("a tensor has an unsupported type")
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, self.offset * size, strides)


class _Inert(dict[Any, Any]):
    """Stands in for every other class or function, and for whatever calling one would give."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _discard(self, value: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_Inert":
        return _Inert()

    __setstate__ = append = extend = add = _discard


class _Namespace(_Inert):
    """A run's `argparse.Namespace`, as a dictionary."""

    def __setstate__(self, state: Any) -> None:
        self.update(state)


class _Unpickler(pickle.Unpickler):
    """Builds only tensors and plain containers. It imports nothing."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin1")
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return np.dtype(_DTYPES[name])
        known: dict[str, Any] = {
            "argparse.Namespace": _Namespace,
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda storage, *view: _Tensor(*storage, *view[:3]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
        }
        return known.get(f"{module}.{name}", _Inert)

    def persistent_load(self, pid: Any) -> tuple[str, np.dtype]:
        _, dtype, key, *_ = pid
        if isinstance(dtype, np.dtype):  # Another type is a fault only in the model's own arrays.
            self.dtypes[key] = dtype
        return key, dtype


def read_checkpoint(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the model's arrays, and the `meta` that mmcv saves beside them."""
    arrays, notes = read_with_notes(path)
    return arrays, notes["meta"] if isinstance(notes.get("meta"), dict) else {}


def read_with_notes(
    path: Path, part: str | None = None
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the arrays that `unwrap` finds, and what the run recorded of itself beside them."""
    arrays, saved = _read(path, lambda saved: unwrap(saved, _Tensor, part))
    return arrays, {key: saved[key] for key in _NOTES if key in saved}


def read_flat(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays at the top of a file, such as a shard, with their names unchanged."""
    return _read(path, lambda saved: {x: y for x, y in saved.items() if isinstance(y, _Tensor)})[0]


def _read(
    path: Path, select: Callable[[dict[Any, Any]], dict[str, _Tensor]]
) -> tuple[dict[str, np.ndarray], dict[Any, Any]]:
    """Returns the arrays that `select` picks from the saved dictionary, and that dictionary."""
    try:
        with path.open("rb") as stream:
            zipped = stream.read(2) == b"PK"
            stream.seek(0)
            saved, storage = _open_zip(stream) if zipped else _open_legacy(stream)
            tensors = select(saved) if isinstance(saved, dict) else {}
            arrays = {key: tensor.view(storage(tensor.storage)) for key, tensor in tensors.items()}
    except UserError:
        raise
    except _PARSE_ERRORS as error:
        raise DamagedFileError(path, error) from error
    if not arrays:
        raise UserError(f"{path.name} holds no state dict; save `model.state_dict()` instead.")
    return arrays, saved


def _open_zip(stream: IO[bytes]) -> tuple[Any, Callable[[str], bytes]]:
    """Returns the saved object, and a function that gives a storage's bytes from its key."""
    archive = zipfile.ZipFile(stream)
    root = archive.namelist()[0].partition("/")[0]
    saved = _Unpickler(archive.open(f"{root}/data.pkl")).load()
    return saved, lambda key: archive.read(f"{root}/data/{key}")


def _open_legacy(stream: IO[bytes]) -> tuple[Any, Callable[[str], bytes]]:
    """Reads the format before torch 1.6: five pickles, then each storage's length and bytes."""
    if _Unpickler(stream).load() != _LEGACY_MAGIC:
        raise pickle.UnpicklingError("torch.save did not write it")
    for _ in ("protocol version", "system information"):
        _Unpickler(stream).load()
    unpickler = _Unpickler(stream)
    saved = unpickler.load()
    storages = {}
    for key in _Unpickler(stream).load():
        (length,) = struct.unpack("<q", stream.read(8))
        storages[key] = stream.read(length * unpickler.dtypes[key].itemsize)
    return saved, storages.__getitem__
