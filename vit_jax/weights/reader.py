"""The reader seam: a file or a folder, as each reader of weights is shown it."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import safetensors.numpy

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import DamagedFileError, UserError, abridged
from vit_jax.io.files import read_json
from vit_jax.weights import model_files
from vit_jax.weights.formats import pth
from vit_jax.weights.formats.unwrap import unwrap
from vit_jax.weights.model_files import SUFFIXES, TORCH_SUFFIXES
from vit_jax.weights.strict import Arrays
from vit_jax.weights.weights import Weights


class Opened:
    """Each part is read when it is first asked for, and only once.

    Attributes:
      part: which of a checkpoint's models is wanted, as `unwrap` takes it.
      preprocessing: the caller's own. With one, a reader need not understand the file's.
    """

    def __init__(
        self, path: Path, part: str | None = None, preprocessing: Preprocessing | None = None
    ) -> None:
        self.path, self.is_file = path, not path.is_dir()
        self.part, self.preprocessing = part, preprocessing
        self.folder = path.parent if self.is_file else path

    @property
    def arrays(self) -> Arrays:
        """A state dict, out of any wrapper that training left around it."""
        return self._contents[0]

    @property
    def notes(self) -> Mapping[str, Any]:
        """What a run saved of itself beside the arrays: `arch`, `args`, `meta` or class names."""
        return self._contents[1]

    @property
    def meta(self) -> Mapping[str, Any]:
        """What mmcv saves beside the arrays."""
        return self.notes["meta"] if isinstance(self.notes.get("meta"), dict) else {}

    @functools.cached_property
    def config(self) -> Mapping[str, Any] | None:
        """The config.json in the folder, or beside the file."""
        return self.json("config.json")

    def json(self, name: str) -> Mapping[str, Any] | None:
        """The object in a file there, if there is that file."""
        return read_json(self.folder / name) if (self.folder / name).exists() else None

    @functools.cached_property
    def _contents(self) -> tuple[Arrays, Mapping[str, Any]]:
        file = self.path if self.is_file else self._main_file()
        if file.name.lower().endswith(TORCH_SUFFIXES):
            return pth.read_with_notes(file, self.part)
        is_index = file.name.endswith(model_files.INDEX_SUFFIX)
        arrays = _read_shards(file) if is_index else read_arrays(file)
        return unwrap(arrays, np.ndarray, self.part), {}

    def _main_file(self) -> Path:
        name = model_files.main_file(model_files.file_names(self.path))
        if not name or not (self.path / "config.json").exists():
            raise UserError(_not_weights(self.path, name))
        return self.path / name


@runtime_checkable
class Reader(Protocol):
    """One format: a module, or any object, with these two functions."""

    def knows(self, opened: Opened) -> bool:
        """Whether it is in this format."""

    def read(self, opened: Opened, overrides: Mapping[str, Any]) -> Weights:
        """`overrides` are fields of the module, which a file may be unable to state."""


def read_arrays(path: Path) -> Arrays:
    """Returns every array of a safetensors file or a flat torch state dict, under its own name."""
    if path.name.lower().endswith(TORCH_SUFFIXES):
        return pth.read_flat(path)
    if path.suffix.lower() != ".safetensors":
        raise UserError(f"weights are a folder, or a file that ends in .npz {' '.join(SUFFIXES)}.")
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise DamagedFileError(path, error) from error
    except (TypeError, AttributeError) as error:
        raise UserError(f"{path.name} has arrays of an unsupported type ({error}).") from error


def _read_shards(index: Path) -> Arrays:
    """Takes each array from the shard that the index names for it."""
    arrays: dict[str, np.ndarray] = {}
    for shard, keys in model_files.read_index(index, model_files.file_names(index.parent)).items():
        stored = read_arrays(index.parent / shard)
        if missing := [key for key in keys if key not in stored]:
            raise UserError(
                f"{shard} lacks {abridged(missing, 3)}, which {index.name} places there, so the "
                "two come from different saves; save or download the model again."
            )
        arrays |= {key: stored[key] for key in keys}
    return arrays


def _not_weights(folder: Path, file: str | None) -> str:
    if runs := sorted(x for up in ("", "*/") for x in folder.glob(f"{up}seed*/checkpoints")):
        names = abridged([str(path.parent) for path in runs], 3)
        return f"it holds a sweep; name one of its final runs: {names}."
    return (
        "a folder must be a workdir with a checkpoint, or hold config.json and "
        "model.safetensors or pytorch_model.bin."
    ) + (f" With no config, name the file itself, {file}." if file else "")
