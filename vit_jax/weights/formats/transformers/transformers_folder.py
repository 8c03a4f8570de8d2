"""Folders that Hugging Face transformers wrote. Each family of models has a file beside this."""

from collections.abc import Mapping
from typing import Any

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models.backbone import is_dense
from vit_jax.weights import adapt
from vit_jax.weights.formats.transformers import array_names, detr, pvt, vit
from vit_jax.weights.formats.transformers.config_json import problem_of, require_values
from vit_jax.weights.formats.transformers.processor import preprocessing_of, processor_of
from vit_jax.weights.labels import names_in_order
from vit_jax.weights.reader import Opened
from vit_jax.weights.strict import Arrays
from vit_jax.weights.weights import Weights

# By `model_type`. Each has `require_supported(config)` and `read(arrays, config, overrides)`.
_FAMILIES: dict[str, Any] = {
    **dict.fromkeys(vit.TYPES, vit),
    **dict.fromkeys(("pvt", "pvt_v2"), pvt),
    "detr": detr,
}


def knows(opened: Opened) -> bool:
    """By its config."""
    return "model_type" in (opened.config or {})


def read(opened: Opened, overrides: Mapping[str, Any]) -> Weights:
    """See `read_transformers`."""
    config, processor = opened.config or {}, processor_of(opened)
    _family_of(config)
    return read_transformers(opened.arrays, config, processor, overrides, opened.preprocessing)


def require_readable(opened: Opened) -> None:
    """Refuses what the configs alone show to be unsupported."""
    config, processor = opened.config or {}, processor_of(opened)
    _family_of(config)
    if processor is not None and opened.preprocessing is None and config["model_type"] == "detr":
        preprocessing_of(processor, config["model_type"], None)


def read_transformers(
    arrays: Arrays,
    config: Mapping[str, Any],
    processor: Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
    preprocessing: Preprocessing | None = None,
) -> Weights:
    """Builds the architecture in config.json, and loads the arrays strictly.

    A given `preprocessing` takes the place of the processor's.
    """
    family, name = _family_of(config), config["model_type"]
    later = {x: y for x, y in overrides.items() if x == "patch_size"}  # It resizes the kernel.
    fields = {x: y for x, y in overrides.items() if x not in later}
    module, params = family.read(array_names.canonical(arrays, name), config, fields)
    size = None if is_dense(module) else module.image_size
    weights = Weights(
        module,
        params,
        preprocessing or preprocessing_of(processor, name, size),
        names_in_order(config.get("id2label")) if module.num_classes else None,
        problem_of(config),
    )
    return adapt.with_overrides(weights, later)


def _family_of(config: Mapping[str, Any]) -> Any:
    if (name := str(config["model_type"])) not in _FAMILIES:
        raise UserError(
            f"it holds a {name!r} model, and only {', '.join(_FAMILIES)} are supported."
        )
    if config.get("quantization_config"):
        raise UserError("its config.json has a quantization_config, and only floats are supported.")
    if any(key.startswith("AutoModel") for key in config.get("auto_map") or ()):
        raise UserError(
            "its config.json has an auto_map, so the model is defined by its own code; if that "
            f"computes the same as transformers' {name}, remove auto_map from config.json."
        )
    require_values(config, {"is_causal": False, "transformers_weights": "model.safetensors"})
    _FAMILIES[name].require_supported(config)
    return _FAMILIES[name]
