"""The reader seam: a file or a folder, as each reader of weights is shown it."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import safetensors.numpy

from vit_jax.checkpoints import pth
from vit_jax.checkpoints.strict import Arrays
from vit_jax.checkpoints.weights import Weights
from vit_jax.errors import DamagedFileError, UserError, abridged
from vit_jax.files import read_json

_TORCH_SUFFIXES = (".pth", ".pt", ".bin")


class Opened:
    """Each part is read when it is first asked for, and only once."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_file = path, not path.is_dir()
        self._folder = path.parent if self.is_file else path

    @property
    def arrays(self) -> Arrays:
        """A state dict, out of any wrapper that training left around it."""
        return self._contents[0]

    @property
    def meta(self) -> Mapping[str, Any]:
        """What mmcv saves beside the arrays."""
        return self._contents[1]

    @functools.cached_property
    def config(self) -> Mapping[str, Any] | None:
        """The config.json in the folder, or beside the file."""
        return self.json("config.json")

    def json(self, name: str) -> Mapping[str, Any] | None:
        """The object in a file there, if there is that file."""
        return read_json(self._folder / name) if (self._folder / name).exists() else None

    @functools.cached_property
    def _contents(self) -> tuple[Arrays, Mapping[str, Any]]:
        if self.is_file:
            return _read(self.path)
        folder = self.path
        files = sorted(folder.glob("model*.safetensors")) or sorted(
            folder.glob("pytorch_model*.bin")
        )
        if not files or not (folder / "config.json").exists():
            raise UserError(_not_weights(folder))
        shards = [file for file in files if "-of-" in file.name]
        whole = [file for file in files if file.stem in ("model", "pytorch_model")]
        return {key: x for file in whole or shards for key, x in _read(file)[0].items()}, {}


@runtime_checkable
class Reader(Protocol):
    """One format: a module, or any object, with these two functions."""

    def knows(self, opened: Opened) -> bool:
        """Whether it is in this format."""

    def read(self, opened: Opened, overrides: Mapping[str, Any]) -> Weights:
        """`overrides` are fields of the module, which a file may be unable to state."""


def _read(path: Path) -> tuple[Arrays, Mapping[str, Any]]:
    if path.suffix.lower() in _TORCH_SUFFIXES:
        return pth.read_checkpoint(path)
    if path.suffix.lower() != ".safetensors":
        raise UserError("weights are a .npz, .pth or .safetensors file, or a folder.")
    try:
        return safetensors.numpy.load_file(path), {}
    except safetensors.SafetensorError as error:
        raise DamagedFileError(path, error) from error


def _not_weights(folder: Path) -> str:
    if runs := sorted(x for up in ("", "*/") for x in folder.glob(f"{up}seed*/checkpoints")):
        names = abridged([str(path.parent) for path in runs], 3)
        return f"it holds a sweep; name one of its final runs: {names}."
    return (
        "a folder must be a workdir with a checkpoint, or hold config.json and "
        "model.safetensors or pytorch_model.bin."
    )
