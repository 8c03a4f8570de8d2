"""Reads transformers' `DetrForObjectDetection`, on timm's ResNet or on the library's own."""

import functools
import re
from typing import Any

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.models.params.tree import Params, param_shapes
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.timm.timm_folder import PLAIN_RESNET, RESNET_NAMES, infer_resnet_fields
from vit_jax.weights.formats.transformers.config_json import require_values
from vit_jax.weights.reader import Arrays, Config, Fields

_DEFAULTS: dict[str, Any] = {
    **{"d_model": 256, "num_queries": 100, "encoder_layers": 6, "decoder_layers": 6},
    **{"encoder_ffn_dim": 2048, "encoder_attention_heads": 8},
    **{"decoder_ffn_dim": 2048, "decoder_attention_heads": 8},
}
# The only values that give this DETR, which are also the defaults.
_FIXED = {"activation_function": "relu", "position_embedding_type": "sine", "dilation": False}
_FIXED_IN_BACKBONE = {
    **{"hidden_act": "relu", "output_stride": 32},
    **{"downsample_in_first_stage": False, "downsample_in_bottleneck": False},
}

_LAYER = r"\1.layers.\2"
_ATTENTION = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
# From a pattern of our name for a layer to the file's. The first that matches counts.
_NAMES = {
    "projection": "input_projection",
    "queries": "query_position_embeddings.weight",
    **{
        rf"(encoder|decoder)(\d+)/attention{index}/{ours}": rf"{_LAYER}.{layer}.{theirs}"
        for index, layer in enumerate(("self_attn", "encoder_attn"))
        for ours, theirs in _ATTENTION.items()
    },
    r"(encoder|decoder)(\d+)/norm0": rf"{_LAYER}.self_attn_layer_norm",
    r"(decoder)(\d+)/norm1": rf"{_LAYER}.encoder_attn_layer_norm",
    r"(encoder|decoder)(\d+)/norm\d": rf"{_LAYER}.final_layer_norm",
    r"(encoder|decoder)(\d+)/dense0": rf"{_LAYER}.fc1",
    r"(encoder|decoder)(\d+)/dense1": rf"{_LAYER}.fc2",
    "decoder_norm": "decoder.layernorm",
    "classes": "class_labels_classifier",
    r"box_dense(\d)": r"bbox_predictor.layers.\1",
    "boxes": "bbox_predictor.layers.2",
}


def require_supported(config: Config) -> None:
    """Refuses the options that this DETR lacks."""
    config = _DEFAULTS | dict(config)
    backbone = (config.get("backbone_kwargs") or {}) | (config.get("backbone_config") or {})
    require_values(config, _FIXED)
    require_values(backbone, _FIXED_IN_BACKBONE)
    for size in ("ffn_dim", "attention_heads"):
        if config[f"encoder_{size}"] != config[f"decoder_{size}"]:
            raise UserError(f"its encoder_{size} and decoder_{size} differ, and must be equal.")
    kind = backbone.get("model_type", "timm_backbone")
    if kind == "timm_backbone":
        kind = backbone.get("backbone") or config.get("backbone") or "resnet50"
    if kind != "resnet" and not re.fullmatch(PLAIN_RESNET, kind):
        raise UserError(f"its backbone, {kind}, is not a plain ResNet or ResNeXt.")
    classes = config.get("architectures") or []
    if classes and classes[0] in ("DetrModel", "DetrForSegmentation"):
        raise UserError(f"it holds a {classes[0]}, and only DetrForObjectDetection is supported.")


def read_model(arrays: Arrays, config: Config, overrides: Fields) -> tuple[Any, Params]:
    """Returns the module and its parameters, from arrays with canonical names."""
    config = _DEFAULTS | dict(config)
    backbone = {key.removeprefix("backbone."): array for key, array in arrays.items()}
    fields = {
        "num_classes": strict.shape_of(arrays, "class_labels_classifier.weight", 2)[0] - 1,
        "width": config["d_model"],
        "ffn_width": config["encoder_ffn_dim"],
        "attention_heads": config["encoder_attention_heads"],
        "max_detections": config["num_queries"],
        **{name: config[name] for name in ("encoder_layers", "decoder_layers", "num_queries")},
    }
    resnet = models.get_model("resnet50", **infer_resnet_fields(backbone))
    module = models.with_fields(models.with_head(resnet, "detr"), **{**fields, **overrides})
    locate = functools.partial(torch_layout.locate_dense, backbone=RESNET_NAMES, head=_NAMES)
    return module, strict.take_params(arrays, param_shapes(module), locate)
