"""Reads transformers' ViT, DeiT, MAE, I-JEPA and DINOv2, and CLIP's and SigLIP's vision towers.

The model's output is that of the class which saved it: `logits`, or else the pooled token.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.errors import abridged
from vit_jax.models.params.tree import Params
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.transformers.config_json import read_gelu, require_values
from vit_jax.weights.reader import Arrays, Config, Fields

_LOG = logging.getLogger(__name__)

State = dict[str, np.ndarray]
# The fields that are particular to one `model_type`, and its names for our layers.
Variant = tuple[dict[str, Any], torch_layout.Names]

_DEFAULTS = {
    **{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12},
    **{"intermediate_size": 3072, "hidden_act": "gelu", "layer_norm_eps": 1e-12},
    **{"image_size": 224, "patch_size": 16, "num_channels": 3, "qkv_bias": True},
}
_UNUSED = (
    *("embeddings.mask_token", "decoder."),  # For pretraining.
    *("text_model.", "text_projection.", "logit_", "embeddings.position_ids"),
)

_BLOCK, _TABLE = "Transformer/encoderblock_{block}", "embeddings.position_embeddings"
_ATTENTION = {x: f"attention.attention.{x}" for x in ("query", "key", "value")}
_ATTENTION["out"] = "attention.output.dense"
_SHARED = {
    "embedding": "embeddings.patch_embeddings.projection",
    "cls": "embeddings.cls_token",
    "dist": "embeddings.distillation_token",
    "Transformer/posembed_input/pos_embedding": _TABLE,
    "Transformer/encoder_norm": "layernorm",
    "pre_logits": "pooler.dense",
    "head": "classifier",
}
VIT_BLOCK: dict[str, Any] = {
    "norms": ("layernorm_before", "layernorm_after"),
    "attention": _ATTENTION,
    "mlp": {"Dense_0": "intermediate.dense", "Dense_1": "output.dense"},
}
VIT_NAMES = _SHARED | torch_layout.block_names(_BLOCK, "encoder.layer.{block}", **VIT_BLOCK)
_GATED = {"Dense_gate": "mlp.gate_proj", "Dense_0": "mlp.up_proj", "Dense_1": "mlp.down_proj"}
# The names in the vision towers of CLIP and SigLIP.
_TOWER = _SHARED | {
    "embedding": "embeddings.patch_embedding",
    "cls": "embeddings.class_embedding",
    "Transformer/posembed_input/pos_embedding": "embeddings.position_embedding.weight",
    "Transformer/pre_norm": "pre_layrnorm",
    **dict.fromkeys(("Transformer/encoder_norm", "pooled_norm"), "post_layernorm"),
    "projection": "visual_projection",
    "pooling/probe": "head.probe",
    **{
        f"pooling/attention/{name}": f"head.attention.in_proj[{index}/3]"
        for index, name in enumerate(("query", "key", "value"))
    },
    "pooling/attention/out": "head.attention.out_proj",
    "pooling/norm": "head.layernorm",
    **{f"pooling/mlp/{ours}": f"head.{theirs}" for ours, theirs in torch_layout.MLP.items()},
    **torch_layout.block_names(
        _BLOCK,
        "encoder.layers.{block}",
        norms=("layer_norm1", "layer_norm2"),
        attention={x: f"self_attn.{x[0]}_proj" for x in ("query", "key", "value")}
        | {"out": "self_attn.out_proj"},
    ),
}


def _vit(arrays: State, config: Config) -> Variant:
    if "classifier.weight" in arrays:  # An adapter may add one to a base that has a pooler.
        _drop(arrays, "pooler.")
    pooler = strict.output_width(arrays, "pooler.dense.bias", "pooler.dense.weight", 0)
    if pooler:
        require_values(config, {"pooler_act": "tanh"})
    return {"representation_size": pooler or None}, VIT_NAMES


def _ijepa(arrays: State, config: Config) -> Variant:
    """I-JEPA has no class token, so its output is the mean of the patches."""
    _drop(arrays, "pooler.")
    return {"classifier": "gap"}, VIT_NAMES


def _deit(arrays: State, config: Config) -> Variant:
    """Joins DeiT's two heads into one. Without them, the distillation token is a register."""
    heads = [f"{x}_classifier.{y}" for y in ("weight", "bias") for x in ("cls", "distillation")]
    if not arrays.keys() >= {*heads}:
        fields, names = _vit(arrays, config)
        return fields | {"registers": 1}, {**names, "registers": _SHARED["dist"]}
    halves = [arrays.pop(name).astype(np.float32) / 2 for name in heads]
    arrays["classifier.weight"] = np.concatenate(halves[:2], axis=1)
    arrays["classifier.bias"] = halves[2] + halves[3]
    return {"distillation_token": True}, VIT_NAMES


def _dinov2(arrays: State, config: Config) -> Variant:
    gated = config["use_swiglu_ffn"]
    fields = {
        "mlp_dim": dinov2_mlp_dim(config["hidden_size"], config["mlp_ratio"], gated),
        "swiglu": gated,
        "classifier": "token_gap" if "classifier.weight" in arrays else "token",
        "layer_scale": float(config.get("layerscale_value", 1.0)),
    }
    if config["model_type"] == "dinov2_with_registers":
        fields["position_resize"] = "bicubic"
        if count := config.get("num_register_tokens", 4):
            # The class token has a position and the registers have none, so it takes its own in.
            fields |= {"registers": count, "prefix_positions": False}
            for name in (_TABLE, _SHARED["cls"]):
                strict.shape_of(arrays, name, 3)
            arrays[_SHARED["cls"]] = arrays[_SHARED["cls"]] + arrays[_TABLE][:, :1].astype("f4")
            arrays[_TABLE] = arrays[_TABLE][:, 1:]
        else:
            _drop(arrays, "embeddings.register_tokens")
    return fields, dinov2_names(gated)


def dinov2_mlp_dim(width: int, mlp_ratio: float, gated: bool) -> int:
    """Returns the hidden width of DINOv2's MLP. A gated one has two thirds, rounded up to 8."""
    hidden = int(width * mlp_ratio)
    return (int(hidden * 2 / 3) + 7) // 8 * 8 if gated else hidden


def dinov2_names(gated: bool) -> torch_layout.Names:
    """Returns DINOv2's names for our layers."""
    block = torch_layout.block_names(
        _BLOCK,
        "encoder.layer.{block}",
        attention=_ATTENTION,
        mlp=_GATED if gated else torch_layout.MLP,
        scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    )
    return _SHARED | block | {"registers": "embeddings.register_tokens"}


def _clip(arrays: State, config: Config) -> Variant:
    _add_batch_axes(arrays)
    fields = {"pre_norm": True, "patch_bias": False}
    if "classifier.weight" in arrays:
        _drop(arrays, "post_layernorm.", "visual_projection.")
        return fields | {"classifier": "gap", "class_token": True, "final_norm": "none"}, _TOWER
    projection = strict.output_width(arrays, "", "visual_projection.weight", 0)
    return fields | {"final_norm": "pooled", "projection_size": projection or None}, _TOWER


def _siglip(arrays: State, config: Config) -> Variant:
    _add_batch_axes(arrays)
    if "classifier.weight" in arrays or not config.get("vision_use_head", True):
        _drop(arrays, "head.")
        return {"classifier": "gap"}, _TOWER
    for name in [name for name in arrays if ".in_proj_" in name]:
        arrays[name.replace(".in_proj_", ".in_proj.")] = arrays.pop(name)
    return {"classifier": "map"}, _TOWER


# For each `model_type`: where its config's defaults differ from ViT's, and the function that gives
# its `Variant`. That function also rewrites, in place, the arrays that we keep in another form.
_DINOV2 = {"layer_norm_eps": 1e-6, "mlp_ratio": 4, "use_swiglu_ffn": False}
_CLIP = ({"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}, _clip)
_SIGLIP = ({"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}, _siglip)
TYPES: dict[str, tuple[dict[str, Any], Callable[[State, Config], Variant]]] = {
    "vit": ({}, _vit),
    "deit": ({}, _deit),
    "vit_mae": ({}, _vit),
    "ijepa": ({}, _ijepa),
    "dinov2": (_DINOV2 | {"patch_size": 14}, _dinov2),
    "dinov2_with_registers": (_DINOV2, _dinov2),
    **{"clip": _CLIP, "clip_vision_model": _CLIP},
    **{"siglip": _SIGLIP, "siglip_vision_model": _SIGLIP},
}


def require_supported(config: Config) -> None:
    """Refuses the options that our ViT lacks."""
    config = _settings(config)
    read_gelu(config["hidden_act"])
    if config.get("head_dim"):
        require_values(config, {"head_dim": config["hidden_size"] // config["num_attention_heads"]})


def read_model(arrays: Arrays, config: Config, overrides: Fields) -> tuple[Any, Params]:
    """Returns the module and its parameters, from arrays with canonical names."""
    config, state = _settings(config), dict(arrays)
    _drop(state, *_UNUSED)
    _, read_variant = TYPES[config["model_type"]]
    own, names = read_variant(state, config)
    fields = {
        "patch_size": config["patch_size"],
        "hidden_size": config["hidden_size"],
        "num_layers": config["num_hidden_layers"],
        "mlp_dim": config["intermediate_size"],
        "num_heads": config["num_attention_heads"],
        "num_classes": strict.output_width(state, "classifier.bias", "classifier.weight", 0),
        "image_size": config["image_size"],
        "in_channels": config["num_channels"],
        "gelu": read_gelu(config["hidden_act"]),
        "norm_eps": config["layer_norm_eps"],
        "qkv_bias": config["qkv_bias"],
        "position_resize": "bicubic_aliased",
    }
    module = models.get_model("ViT-B_16", **fields | own | dict(overrides))
    return module, torch_layout.take_params(state, module, names)


def _settings(config: Config) -> Config:
    """Returns the image model's settings, with the defaults that a config.json leaves out."""
    name = config["model_type"]
    if name in ("clip", "siglip"):
        config = config.get("vision_config_dict") or config.get("vision_config") or {}
    return _DEFAULTS | TYPES[name][0] | dict(config) | {"model_type": name}


def _add_batch_axes(arrays: State) -> None:
    for name in (_TOWER["cls"], _TOWER["Transformer/posembed_input/pos_embedding"]):
        if name in arrays:
            arrays[name] = np.array(arrays[name], ndmin=3)


def _drop(arrays: State, *starts: str) -> None:
    if unused := [name for name in arrays if name.startswith(starts)]:
        _LOG.info("Left out %s, which the output does not need.", abridged(unused, 2))
    for name in unused:
        del arrays[name]
