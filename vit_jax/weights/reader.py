"""The `Reader` protocol, which each format of weights implements, and the source that it reads."""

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
from vit_jax.weights.weights import Weights

Arrays = Mapping[str, np.ndarray]  # A file's arrays, under the file's own names.
Config = Mapping[str, Any]  # A parsed config, such as a config.json.
Fields = Mapping[str, Any]  # Values for the fields of a linen module.


class OpenedSource:
    """A local file or folder of weights. Its contents are read when first needed, and only once.

    Attributes:
      path: the file or folder. A source on the hub or at an address has been downloaded.
      is_file: whether `path` is a file.
      folder: `path` itself, or the folder that it is in.
      part: the model to take from a checkpoint that has several, as in `checkpoint.pth#student`.
      preprocessing: what the user gave to `load`, if any. It will replace the reader's.
    """

    def __init__(
        self, path: Path, part: str | None = None, preprocessing: Preprocessing | None = None
    ) -> None:
        self.path, self.is_file = path, not path.is_dir()
        self.part, self.preprocessing = part, preprocessing
        self.folder = path.parent if self.is_file else path

    @property
    def arrays(self) -> Arrays:
        """The model's state dict in a torch or safetensors file, without prefixes like `module.`.

        Raises `UserError` for any other kind of file, so check `path` first.
        """
        return self._contents[0]

    @property
    def notes(self) -> Mapping[str, Any]:
        """The `arch`, `args`, `meta` and class names that a torch run saved beside the arrays."""
        return self._contents[1]

    @property
    def meta(self) -> Mapping[str, Any]:
        """The `meta` dictionary of an OpenMMLab checkpoint. It is empty for other files."""
        return self.notes["meta"] if isinstance(self.notes.get("meta"), dict) else {}

    @functools.cached_property
    def config(self) -> Config | None:
        """The contents of config.json in `folder`, or None if there is no such file."""
        return self.json("config.json")

    def json(self, name: str) -> Config | None:
        """Returns the contents of a JSON file in `folder`, or None if there is no such file."""
        return read_json(self.folder / name) if (self.folder / name).exists() else None

    @functools.cached_property
    def _contents(self) -> tuple[Arrays, Mapping[str, Any]]:
        file = self.path if self.is_file else _main_file(self.path)
        if file.name.lower().endswith(model_files.TORCH_SUFFIXES):
            return pth.read_with_notes(file, self.part)
        is_index = file.name.endswith(model_files.INDEX_SUFFIX)
        arrays = _read_shards(file) if is_index else read_arrays(file)
        return unwrap(arrays, np.ndarray, self.part), {}


@runtime_checkable
class Reader(Protocol):
    """A format of weights: any object, or Python module, that has `knows` and `read`.

    Once it is registered, `load`, `--model` and `--config.pretrained` all accept the format.

    Example:
      class MsgpackReader:
          def knows(self, opened):
              return opened.path.suffix == ".msgpack"

          def read(self, opened, overrides):
              module = vit_jax.models.get_model("ViT-S_16", **{"num_classes": 10, **overrides})
              params = flax.serialization.msgpack_restore(opened.path.read_bytes())
              return Weights(module, params, Preprocessing(size=(224, 224)))

      vit_jax.register("msgpack", MsgpackReader())
      model = vit_jax.load("my_vit.msgpack")
    """

    def knows(self, opened: OpenedSource) -> bool:
        """Returns whether a source is in this format. It is asked before the built-in readers."""

    def read(self, opened: OpenedSource, overrides: Fields) -> Weights:
        """Returns the weights as they were saved, or raises `UserError` with the reason.

        Args:
          opened: a source for which `knows` returned True.
          overrides: the module's fields that the user set, as in `load(source, num_heads=6)`.
        """


def read_arrays(path: Path) -> Arrays:
    """Returns every array of a safetensors file or a flat torch state dict, under its own name."""
    if path.name.lower().endswith(model_files.TORCH_SUFFIXES):
        return pth.read_flat(path)
    if path.suffix.lower() != ".safetensors":
        suffixes = " ".join(model_files.SUFFIXES)
        # The message lists all that `load` takes. An .npz file never gets here.
        raise UserError(f"weights are a folder, or a file that ends in .npz {suffixes}.")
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


def _main_file(folder: Path) -> Path:
    """Returns the file of weights, or the index of shards, in a folder that has a config.json.

    The caller has ruled out a workdir, and puts "Can't load FOLDER:" in front of any error.
    """
    name = model_files.main_file(model_files.file_names(folder))
    if name and (folder / "config.json").exists():
        return folder / name
    if runs := sorted([*folder.glob("seed*/checkpoints"), *folder.glob("*/seed*/checkpoints")]):
        names = abridged([str(path.parent) for path in runs], 3)
        raise UserError(f"it holds a sweep or an ablation; name one of its final runs: {names}.")
    hint = f" With no config, name the file itself, {name}." if name else ""
    raise UserError(
        "a folder must be a workdir with a checkpoint, or hold config.json and "
        f"model.safetensors or pytorch_model.bin.{hint}"
    )
