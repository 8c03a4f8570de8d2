"""Merges a LoRA adapter that peft saved into its base model's arrays, for any reader to read."""

import functools
import logging
import math
import re
from pathlib import Path

import numpy as np

from vit_jax.errors import UserError, abridged
from vit_jax.weights.formats.transformers import array_names
from vit_jax.weights.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    file_names,
    has_standard_model,
)
from vit_jax.weights.reader import Arrays, Config, OpenedSource, read_arrays

_LOG = logging.getLogger(__name__)

# The keys of adapter_config.json that the merge follows.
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
_LABEL_KEYS = ("id2label", "label_names", "labels")
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # Others change the base's weights.
_WRAPPERS = re.compile(r"^(base_model\.model\.)|\.base_layer|\.modules_to_save(\.default)?")
_FACTOR = re.compile(r"(.*)\.lora_(A|B|magnitude_vector)(?:\.default)?(?:\.(weight|bias))?")


def is_adapter(opened: OpenedSource) -> bool:
    """Returns whether the source is an adapter's folder, or its file of arrays."""
    if not (opened.folder / ADAPTER_CONFIG).exists():
        return False
    if opened.is_file and opened.path.name not in ADAPTER_FILES:
        _LOG.warning("The adapter beside %s is left out; name the folder for it.", opened.path.name)
        return False
    return True


def require_supported(config: Config) -> None:
    """Refuses whatever would make peft's outputs differ from those of the merged weights."""
    if config.get("peft_type") != "LORA":
        raise UserError(f"its adapter is {config.get('peft_type')}, and only LORA is supported.")
    unknown = {x: y for x, y in config.items() if y and x not in _HONOURED | _HARMLESS}
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        unknown["init_lora_weights"] = config["init_lora_weights"]
    if unknown:
        raise UserError(
            f"its {ADAPTER_CONFIG} asks for {unknown}, which is not supported; save the model "
            "that peft's merge_and_unload() returns, and load that."
        )


def find_base(adapter: OpenedSource) -> str:
    """Returns the source of the model beside the adapter, or else of the one its config names."""
    folder, config = adapter.folder, adapter.json(ADAPTER_CONFIG) or {}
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
        f"base_model_name_or_path in {ADAPTER_CONFIG}, or put the base's files beside it."
    )


class AdaptedBase(OpenedSource):
    """A base model with an adapter merged in. A config beside the adapter replaces the base's."""

    def __init__(self, adapter: OpenedSource, base: Path) -> None:
        super().__init__(base, adapter.part, adapter.preprocessing)
        self._adapter = adapter
        if (base / ADAPTER_CONFIG).exists() and not base.samefile(adapter.folder):
            raise UserError(f"its base, {base}, has an adapter too; merge that one first.")

    def json(self, name: str) -> Config | None:
        """Returns the contents of the adapter's JSON file of this name, or else of the base's."""
        is_processor = name.endswith("processor_config.json")
        has_own = is_processor and any(self._adapter.folder.glob("p*rocessor_config.json"))
        if (own := self._adapter.json(name)) is not None or has_own:
            return own
        found = super().json(name)
        return self._for_new_head(found) if found and name == "config.json" else found

    @functools.cached_property
    def arrays(self) -> Arrays:
        """The base model's arrays, with the adapter merged in."""
        config = self._adapter.json(ADAPTER_CONFIG) or {}
        family = (self.config or {}).get("model_type", "")
        _LOG.info("Merged the LoRA adapter into its base, %s.", self.path)
        return _merge(super().arrays, self._adapter_arrays, config, family)

    @functools.cached_property
    def _adapter_arrays(self) -> Arrays:
        """The adapter's arrays, without what peft's wrappers add to their names."""
        paths = [self._adapter.folder / name for name in ADAPTER_FILES]
        if not (path := next(filter(Path.is_file, paths), None)):
            raise UserError(f"it has {ADAPTER_CONFIG}, and no {ADAPTER_FILES[0]}.")
        arrays = read_arrays(path)
        return {_WRAPPERS.sub("", x): arrays[x] for x in arrays if ".original_module." not in x}

    def _for_new_head(self, config: Config) -> Config:
        """Drops the base's class names and problem if the adapter has a head of another size."""
        heads = map(self._adapter_arrays.get, ("classifier.weight", "head.weight", "fc.weight"))
        head = next((kernel for kernel in heads if kernel is not None), None)
        names = next((config[key] for key in _LABEL_KEYS if config.get(key)), None)
        if head is None or not names:
            return config
        if len(head) == len(names):
            _LOG.info("The adapter has its own head, which is taken to have the base's classes.")
            return config
        _LOG.info("The adapter does not name its %d classes, so they go by number.", len(head))
        stale = (*_LABEL_KEYS, "problem_type")
        return {key: value for key, value in config.items() if key not in stale}


def _merge(base: Arrays, adapter: Arrays, config: Config, family: str) -> Arrays:
    """Returns the arrays with each W replaced by W + sBA. DoRA then rescales each output's row."""
    deltas, magnitudes, replaced = {}, {}, {}
    for name, array in adapter.items():
        found = _FACTOR.fullmatch(name)
        layer, kind, leaf = found.groups() if found else (name, "", "")
        if not kind:
            replaced[name] = array
        elif kind == "magnitude_vector":
            magnitudes[f"{layer}.weight"] = array.reshape(-1)
        elif kind == "B":
            deltas[f"{layer}.{leaf}"] = _lora_delta(adapter, name, layer, config)
        elif name.replace(".lora_A", ".lora_B") not in adapter:
            raise UserError(f"its adapter has {name}, and no lora_B for it.")

    arrays, replaced, deltas, magnitudes = (
        array_names.canonical_names(x, family) for x in (base, replaced, deltas, magnitudes)
    )
    arrays |= replaced
    if wrong := [
        x for x, delta in deltas.items() if x not in arrays or arrays[x].size != delta.size
    ]:
        raise UserError(f"its adapter does not fit its base, at {abridged(wrong, 3)}.")
    if magnitudes.keys() != {x for x in deltas if config.get("use_dora") and x.endswith("weight")}:
        raise UserError("its adapter's magnitude vectors disagree with its use_dora.")
    for name, delta in deltas.items():
        rows = arrays[name].astype(np.float32).reshape(delta.shape) + delta
        if name in magnitudes:
            rows *= (magnitudes[name].astype(np.float32) / np.linalg.norm(rows, axis=1))[:, None]
        arrays[name] = rows.reshape(arrays[name].shape)
    return arrays


def _lora_delta(adapter: Arrays, name: str, layer: str, config: Config) -> np.ndarray:
    """Returns sBA for the `lora_B` array `name`, with a row for each output, or sB for a bias."""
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
