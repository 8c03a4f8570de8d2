"""LoRA adapters that peft saved. They are merged into their base's arrays before any reader."""

import functools
import logging
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.errors import UserError, abridged
from vit_jax.weights.formats.transformers import array_names
from vit_jax.weights.model_files import file_names, has_standard_model
from vit_jax.weights.reader import Opened, read_arrays
from vit_jax.weights.strict import Arrays

_LOG = logging.getLogger(__name__)

CONFIG = "adapter_config.json"

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_HONOURED = {
    *("peft_type", "base_model_name_or_path", "revision", "lora_alpha", "alpha_pattern"),
    *("use_rslora", "use_dora", "lora_bias", "init_lora_weights"),
}
# Keys that the arrays reveal, that serve only training, or that need another key to be set.
_HARMLESS = {
    *("r", "rank_pattern", "target_modules", "exclude_modules", "modules_to_save", "bias"),
    *("layers_to_transform", "layers_pattern", "lora_dropout", "inference_mode", "task_type"),
    *("auto_mapping", "peft_version", "megatron_core", "qalora_group_size", "eva_config"),
    *("fan_in_fan_out", "runtime_config"),  # peft turns the first off for a linear layer.
}
_NAMES = ("id2label", "label_names", "labels")
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.*)\.lora_(A|B|magnitude_vector)(?:\.default)?(?:\.(weight|bias))?")


def files(names: Collection[str]) -> list[str]:
    """Among a folder's files, one copy of an adapter's arrays."""
    return [name for name in _FILES if name in names][:1]


def is_adapter(opened: Opened) -> bool:
    """Whether it is a folder with one, or the adapter's own file."""
    if not (opened.folder / CONFIG).exists():
        return False
    if opened.is_file and opened.path.name not in _FILES:
        _LOG.warning("The adapter beside %s is left out; name the folder for it.", opened.path.name)
        return False
    return True


def require_supported(config: Mapping[str, Any]) -> None:
    """Refuses whatever would make peft's outputs differ from those of the merged weights."""
    if config.get("peft_type") != "LORA":
        raise UserError(f"its adapter is {config.get('peft_type')}, and only LORA is supported.")
    unknown = {x: y for x, y in config.items() if y and x not in _HONOURED | _HARMLESS}
    if config.get("init_lora_weights", True) not in _KEEP_THE_BASE:
        unknown["init_lora_weights"] = config["init_lora_weights"]
    if unknown:
        raise UserError(
            f"its {CONFIG} asks for {unknown}, which is not supported; save the model that peft's "
            "merge_and_unload() returns, and load that."
        )


def base_of(adapter: Opened) -> str:
    """The source of the model beside the adapter or, with none there, of the one that it names."""
    folder, config = adapter.folder, adapter.json(CONFIG) or {}
    require_supported(config)
    if has_standard_model(file_names(folder)):
        return str(folder)
    if name := str(config.get("base_model_name_or_path") or ""):
        for root in (folder.absolute().parent, folder, Path()):
            if (root / name / "config.json").exists():
                return str(root / name)
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            return f"hf://{name}@{config.get('revision') or ''}".removesuffix("@")
    raise UserError(
        f"its adapter's base, {name or 'which has no name'}, was not found; set "
        f"base_model_name_or_path in {CONFIG}, or put the base's files beside it."
    )


class Adapted(Opened):
    """A base with an adapter merged in. A config beside the adapter replaces the base's."""

    def __init__(self, adapter: Opened, base: Path) -> None:
        super().__init__(base, adapter.part, adapter.preprocessing)
        self._adapter = adapter
        if (base / CONFIG).exists() and not base.samefile(adapter.folder):
            raise UserError(f"its base, {base}, has an adapter too; merge that one first.")

    def json(self, name: str) -> Mapping[str, Any] | None:
        """The adapter's file, or else the base's."""
        is_processor = name.endswith("processor_config.json")
        has_own = is_processor and any(self._adapter.folder.glob("p*rocessor_config.json"))
        if (own := self._adapter.json(name)) is not None or has_own:
            return own
        found = super().json(name)
        return self._for_new_head(found) if found and name == "config.json" else found

    @functools.cached_property
    def arrays(self) -> Arrays:
        """The base's, after the adapter's changes."""
        family = (self.config or {}).get("model_type", "")
        _LOG.info("Merged the LoRA adapter into its base, %s.", self.path)
        return _merged(super().arrays, self._changes, self._adapter.json(CONFIG) or {}, family)

    @functools.cached_property
    def _changes(self) -> Arrays:
        folder = self._adapter.folder
        if not (found := files(file_names(folder))):
            raise UserError(f"it has {CONFIG}, and no {_FILES[0]}.")
        return {
            re.sub(r"^(base_model\.model\.)|\.base_layer|\.modules_to_save(\.default)?", "", x): y
            for x, y in read_arrays(folder / found[0]).items()
            if ".original_module." not in x
        }

    def _for_new_head(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """The base's class names and problem can't be those of a head of another size."""
        heads = ("classifier.weight", "head.weight", "fc.weight")
        head = next((self._changes[name] for name in heads if name in self._changes), None)
        names = next((config[key] for key in _NAMES if config.get(key)), None)
        if head is None or not names:
            return config
        if len(head) == len(names):
            _LOG.info("The adapter has its own head, which is taken to have the base's classes.")
            return config
        _LOG.info("The adapter does not name its %d classes, so they go by number.", len(head))
        stale = (*_NAMES, "problem_type")
        return {key: value for key, value in config.items() if key not in stale}


def _merged(base: Arrays, adapter: Arrays, config: Mapping[str, Any], family: str) -> Arrays:
    """W + sBA. DoRA then gives each output's row the length that it learned."""
    steps, lengths, whole = {}, {}, {}
    for name, array in adapter.items():
        layer, kind, leaf = found.groups() if (found := _FACTOR.fullmatch(name)) else (name, "", "")
        if not kind:
            whole[name] = array
        elif kind == "magnitude_vector":
            lengths[f"{layer}.weight"] = array.reshape(-1)
        elif kind == "B":
            steps[f"{layer}.{leaf}"] = _step(adapter, name, layer, config)
        elif name.replace(".lora_A", ".lora_B") not in adapter:
            raise UserError(f"its adapter has {name}, and no lora_B for it.")

    arrays, whole, steps, lengths = (
        array_names.canonical(x, family) for x in (base, whole, steps, lengths)
    )
    arrays |= whole
    if wrong := [x for x, step in steps.items() if x not in arrays or arrays[x].size != step.size]:
        raise UserError(f"its adapter does not fit its base, at {abridged(wrong, 3)}.")
    if lengths.keys() != {x for x in steps if config.get("use_dora") and x.endswith("weight")}:
        raise UserError("its adapter's magnitude vectors disagree with its use_dora.")
    for name, step in steps.items():
        rows = arrays[name].astype(np.float32).reshape(step.shape) + step
        if name in lengths:
            rows *= (lengths[name].astype(np.float32) / np.linalg.norm(rows, axis=1))[:, None]
        arrays[name] = rows.reshape(arrays[name].shape)
    return arrays


def _step(adapter: Arrays, name: str, layer: str, config: Mapping[str, Any]) -> np.ndarray:
    """What a layer's `lora_B` array adds to its weight, with a row for each output, or its bias."""
    up = adapter[name].astype(np.float32)
    down = adapter.get(re.sub(r"lora_B(.*)\.\w+$", r"lora_A\1.weight", name))
    if down is None or (up.ndim > 1 and up[0].size != len(down)):
        raise UserError(f"its adapter has {name}, and no lora_A that fits it.")
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
    rank = len(down)
    scale = next(matching, config.get("lora_alpha", 8))
    scale /= math.sqrt(rank) if config.get("use_rslora") else rank
    if up.ndim == 1:
        return scale * up
    return scale * up.reshape(-1, rank) @ down.astype(np.float32).reshape(rank, -1)
