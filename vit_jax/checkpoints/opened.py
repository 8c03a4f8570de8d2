"""The reader seam: a file or a folder, as each reader of weights is shown it."""

import fnmatch
import functools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import safetensors.numpy

from vit_jax.checkpoints import pth
from vit_jax.checkpoints.strict import Arrays
from vit_jax.checkpoints.unwrap import unwrap
from vit_jax.checkpoints.weights import Weights
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import DamagedFileError, UserError, abridged
from vit_jax.files import read_json

_TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".pth.tar", ".pt.tar")
SUFFIXES = (*_TORCH_SUFFIXES, ".safetensors")
# What transformers' Trainer and peft save beside a model.
_NOT_MODELS = (".", "adapter_model", "optimizer", "scheduler", "scaler", "rng_state", "training_")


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
        """What a run saved of itself beside the arrays: `arch`, `args` or `meta`."""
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
        files = [self.path] if self.is_file else self._files()
        if len(files) == 1 and files[0].name.lower().endswith(_TORCH_SUFFIXES):
            return pth.read_with_notes(files[0], self.part)
        arrays = {key: x for file in files for key, x in read_arrays(file).items()}
        return unwrap(arrays, np.ndarray, self.part), {}

    def _files(self) -> list[Path]:
        names = model_files([path.name for path in self.path.iterdir() if path.is_file()])
        if not names or not (self.path / "config.json").exists():
            raise UserError(_not_weights(self.path, names))
        return [self.path / name for name in names]


@runtime_checkable
class Reader(Protocol):
    """One format: a module, or any object, with these two functions."""

    def knows(self, opened: Opened) -> bool:
        """Whether it is in this format."""

    def read(self, opened: Opened, overrides: Mapping[str, Any]) -> Weights:
        """`overrides` are fields of the module, which a file may be unable to state."""


def published_files(names: Collection[str]) -> list[str]:
    """Among a folder's files, one copy of a model as timm or transformers names it."""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        for pattern in (f"{stem}.{suffix}", f"{stem}-*-of-*.{suffix}"):
            if found := sorted(x for x in names if fnmatch.fnmatchcase(x, pattern)):
                return found
    return []


def model_files(names: Collection[str]) -> list[str]:
    """The published files or, failing those, the only checkpoint."""
    if found := published_files(names):
        return found
    found = sorted(x for x in names if x.lower().endswith(SUFFIXES))
    found = [name for name in found if not name.startswith(_NOT_MODELS)]
    if len(found) > 1:
        raise UserError(f"it holds several checkpoints; name one of {abridged(found)}.")
    return found


def read_arrays(path: Path) -> Arrays:
    """All of a safetensors file, or the model in one of torch's."""
    if path.name.lower().endswith(_TORCH_SUFFIXES):
        return pth.read_state_dict(path)
    if path.suffix.lower() != ".safetensors":
        raise UserError(f"weights are a folder, or a file that ends in .npz {' '.join(SUFFIXES)}.")
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise DamagedFileError(path, error) from error
    except (TypeError, AttributeError) as error:
        raise UserError(f"{path.name} has arrays of an unsupported type ({error}).") from error


def _not_weights(folder: Path, files: list[str]) -> str:
    if runs := sorted(x for up in ("", "*/") for x in folder.glob(f"{up}seed*/checkpoints")):
        names = abridged([str(path.parent) for path in runs], 3)
        return f"it holds a sweep; name one of its final runs: {names}."
    return (
        "a folder must be a workdir with a checkpoint, or hold config.json and "
        "model.safetensors or pytorch_model.bin."
    ) + (f" With no config, name the file itself, {files[0]}." if files else "")
