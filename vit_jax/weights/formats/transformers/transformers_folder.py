"""Reads the folders that transformers writes. Each family of models has a file beside this one."""

from typing import Any

from vit_jax.errors import UserError
from vit_jax.models.backbone import is_dense
from vit_jax.weights.formats.transformers import detr, pvt, rf_detr, segformer, vit
from vit_jax.weights.formats.transformers.array_names import canonical_names
from vit_jax.weights.formats.transformers.config_json import read_problem, require_values
from vit_jax.weights.formats.transformers.processor import find_processor, to_preprocessing
from vit_jax.weights.formats.transformers.text import TextEncoder
from vit_jax.weights.labels import names_in_order
from vit_jax.weights.reader import Config, Fields, OpenedSource
from vit_jax.weights.weights import Text, Weights

# By `model_type`. Each has the functions `require_supported` and `read_model`. Its
# config also has the image processor's settings, under `processor`.
_FAMILIES: dict[str, Any] = {
    **dict.fromkeys(vit.TYPES, vit),
    "pvt": pvt,
    "pvt_v2": pvt,
    "detr": detr,
    "rf_detr": rf_detr,
    "segformer": segformer,
}


def knows(opened: OpenedSource) -> bool:
    """Returns whether the source has transformers' config.json."""
    return "model_type" in (opened.config or {})


def read(opened: OpenedSource, overrides: Fields) -> Weights:
    """Loads the architecture in config.json, with the preprocessing of its image processor."""
    config, processor = opened.config or {}, find_processor(opened)
    family, name = _supported_family(config), config["model_type"]
    arrays = canonical_names(opened.arrays, name)
    module, params = family.read_model(arrays, {**config, "processor": processor or {}}, overrides)
    size = None if is_dense(module) else module.image_size
    preprocessing = opened.preprocessing or to_preprocessing(processor, name, size)
    labels = names_in_order(config.get("id2label")) if module.num_classes else None
    if labels and is_dense(module) and (len(labels), module.num_classes) == (1, 2):
        labels = ("background", *labels)  # A segmenter's one sigmoid has become two classes.
    text = Text(encoder) if (encoder := TextEncoder.of(opened)) else None
    return Weights(module, params, preprocessing, labels, read_problem(config), text=text)


def require_supported(opened: OpenedSource) -> None:
    """Refuses, from the configs alone, a model that `read` would refuse with any arrays."""
    config, processor = opened.config or {}, find_processor(opened)
    is_detector = _supported_family(config) in (detr, rf_detr)
    if is_detector and processor is not None and not opened.preprocessing:
        to_preprocessing(processor, config["model_type"], None)


def _supported_family(config: Config) -> Any:
    """Returns the Python module that reads this config's model, or refuses the config."""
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
