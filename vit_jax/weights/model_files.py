"""Chooses the files that hold a model among those of a folder, a bucket or a hub repository."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from vit_jax.errors import UserError, abridged
from vit_jax.io.files import read_json
from vit_jax.io.storage import Location

TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".pth.tar", ".pt.tar")
SUFFIXES = (*TORCH_SUFFIXES, ".safetensors")
INDEX_SUFFIX = ".index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# The names that timm and transformers save under, in the order that transformers tries them.
_STANDARD = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# What transformers' Trainer and peft save beside a model.
_NOT_MODELS = (".", "adapter_model", "optimizer", "scheduler", "scaler", "rng_state", "training_")
_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")


def has_standard_model(names: Collection[str]) -> bool:
    """Returns whether the file names include a model, or a shard, under its usual name."""
    return any(name in _STANDARD or _SHARD.fullmatch(name) for name in names)


def main_file(names: Collection[str]) -> str | None:
    """Returns the name of the model's file or of its shards' index, or None if there is neither.

    A standard name is preferred. Without one, there must be only one checkpoint.
    """
    if standard := next((name for name in _STANDARD if name in names), None):
        return standard
    found = sorted(x for x in names if x.lower().endswith(SUFFIXES))
    found = [name for name in found if not name.startswith(_NOT_MODELS)]
    if shards := [name for name in found if _SHARD.fullmatch(name)]:
        raise UserError(
            f"it holds shards, such as {shards[0]}, and no index that says which belong together; "
            f"put the {_STANDARD[1]} or {_STANDARD[3]} that was saved with them beside them."
        )
    if len(found) > 1:
        raise UserError(f"it holds several checkpoints; name one of {abridged(found)}.")
    return found[0] if found else None


def weight_files(names: Collection[str], locate: Callable[[str], Location]) -> list[str]:
    """Returns the `names` of the files to download: one copy of the model and of any adapter.

    `locate` gives a file's path from its name. It is called only for an index of shards.
    """
    adapter = [name for name in ADAPTER_FILES if name in names][:1]
    name = main_file(names)
    if name and name.endswith(INDEX_SUFFIX):
        return [*adapter, *read_index(locate(name), names)]
    return [*adapter, name] if name else adapter


def read_index(index: Location, names: Collection[str]) -> dict[str, list[str]]:
    """Returns the names of the arrays in each shard. Every shard must be among the file `names`."""
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise UserError(f"its {index.name} has no weight_map; save or download the model again.")
    shards: dict[str, list[str]] = {}
    for array, shard in weight_map.items():
        shards.setdefault(str(shard), []).append(array)
    if missing := [shard for shard in shards if shard not in names]:
        raise UserError(
            f"its {index.name} lists {abridged(missing, 3)}, which the folder lacks; "
            "copy or download the whole model."
        )
    return shards


def file_names(folder: Path) -> list[str]:
    """Returns the names of the files directly inside a local folder."""
    return [path.name for path in folder.iterdir() if path.is_file()]
