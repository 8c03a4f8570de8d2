"""Turns a ViT, DINOv2, PVT, PVTv2 or SegFormer into transformers' config and state dict."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.export import fidelity
from vit_jax.export.epsilons import with_one_epsilon
from vit_jax.models import advice
from vit_jax.models.dense import SegFormer
from vit_jax.models.params.tree import Params, as_variables, flatten, from_variables, nest
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.transformers import pvt, segformer, vit
from vit_jax.weights.weights import Weights

Arrays = dict[str, np.ndarray]

_GELUS = {"exact": "gelu", "tanh": "gelu_pytorch_tanh", "quick": "quick_gelu"}
_TABLE = "Transformer/posembed_input/pos_embedding"
# The fields that may have any value. The others must have their defaults.
_FREE = fidelity.ALWAYS_EXPORTABLE | {"image_size", "gelu", "norm_eps"}
_FREE_IN_VIT = _FREE | {
    *("patch_size", "hidden_size", "num_layers", "mlp_dim", "num_heads", "qkv_bias"),
    *("class_token", "prefix_positions"),
}
_FREE_IN_DINOV2 = _FREE_IN_VIT | {"layer_scale", "swiglu", "classifier", "registers"}
_FREE_IN_PVT = _FREE | {
    *("version", "depths", "widths", "num_heads", "mlp_ratios", "sr_ratios"),
    *("patch_norm_eps", "reduction_norm_eps"),
}


class Converted(NamedTuple):
    """A model's own keys of config.json, and its arrays without the prefix of its `model_type`."""

    config: dict[str, Any]
    arrays: Arrays
    class_prefix: str  # The start of the names of transformers' classes for it, such as "ViT".


def convert(weights: Weights) -> Converted:
    """Returns what transformers needs for the same outputs, or refuses the model."""
    module = weights.module
    if isinstance(module, models.VisionTransformer):
        is_plain = module.layer_scale is None
        return _vit(module, weights.params) if is_plain else _dinov2(module, weights.params)
    if isinstance(module, models.PyramidVisionTransformer):
        return _pvt(module, weights.params)
    if type(module) is SegFormer:
        return _segformer(module, weights.params)
    raise cannot_hold(f"a {type(module).__name__}, but only ViT, DINOv2, PVT, PVTv2 and SegFormer")


def cannot_hold(what: str) -> UserError:
    """Returns the error for a model that transformers can't build."""
    return UserError(f"The transformers format can't hold {what}; use onnx, or see docs/export.md.")


def _require_only(module: Any, free: set[str], kind: str) -> None:
    unused = advice.unused_fields(module)
    others = [
        f"{x.name}={getattr(module, x.name)}"
        for x in dataclasses.fields(module)
        if x.name not in {*free, *unused, "parent", "name"} and getattr(module, x.name) != x.default
    ]
    if others:
        raise cannot_hold(f"a {kind} with {', '.join(others)}")


def _vit_config(module: models.VisionTransformer) -> dict[str, Any]:
    sizes: dict[str, Any] = {"image_size": module.image_size, "patch_size": module.patch_size}
    return {name: size[0] if len({*size}) == 1 else size for name, size in sizes.items()} | {
        "hidden_size": module.hidden_size,
        "num_hidden_layers": module.num_layers,
        "num_attention_heads": module.num_heads,
        "num_channels": module.in_channels,
        "hidden_act": _GELUS[module.gelu],
        "layer_norm_eps": module.norm_eps,
        "qkv_bias": module.qkv_bias,
    }


def _with_one_prefix_row(module: models.VisionTransformer, params: Params) -> Arrays:
    """Returns flat parameters whose position table has a row for the class token, and no more."""
    flat = {name: np.asarray(x) for name, x in flatten(params).items()}
    table, rows = flat[_TABLE], sum(module.prefix_tokens.values()) * module.prefix_positions
    if rows > 1:
        flat["registers"] = flat["registers"] + table[:, 1:rows]
    first = table[:, :1] if rows else np.zeros_like(table[:, :1])
    return flat | {_TABLE: np.concatenate([first, table[:, rows:]], axis=1)}


def _vit(module: models.VisionTransformer, params: Params) -> Converted:
    config = _vit_config(module) | {"model_type": "vit", "intermediate_size": module.mlp_dim}
    if module.classifier == "gap" and not module.prefix_tokens:
        # transformers' ViT always has a class token. Its I-JEPA is the same model without one.
        _require_only(module, _FREE_IN_VIT | {"classifier"}, "ViT")
        arrays = torch_layout.state_dict(params, vit.VIT_NAMES)
        return Converted(config | {"model_type": "ijepa"}, arrays, "IJepa")
    _require_only(module, _FREE_IN_VIT, "ViT")
    flat = _with_one_prefix_row(module, params)
    return Converted(config, torch_layout.state_dict(nest(flat), vit.VIT_NAMES), "ViT")


def _dinov2(module: models.VisionTransformer, params: Params) -> Converted:
    _require_only(module, _FREE_IN_DINOV2, "DINOv2")
    config, readout = _vit_config(module), module.classifier
    readouts = ("token", "gap", "token_gap") if module.num_classes else ("token",)
    if "cls" not in module.prefix_tokens or readout not in readouts:
        raise cannot_hold(f"a DINOv2 with classifier={readout}, or with no class token")
    if not all(isinstance(config[name], int) for name in ("image_size", "patch_size")):
        raise cannot_hold("a DINOv2 for images or patches that are not square")
    ratios = (
        x
        for x in range(1, 65)
        if vit.dinov2_mlp_dim(module.hidden_size, x, module.swiglu) == module.mlp_dim
    )
    if not (ratio := next(ratios, None)):
        raise cannot_hold(f"a DINOv2 with mlp_dim={module.mlp_dim}, which no whole ratio gives")

    flat = _with_one_prefix_row(module, params)
    if module.num_classes and readout != "token_gap":  # Its head reads the token and the mean.
        halves = [flat["head/kernel"], np.zeros_like(flat["head/kernel"])]
        flat["head/kernel"] = np.concatenate(halves if readout == "token" else halves[::-1])
    arrays = torch_layout.state_dict(nest(flat), vit.dinov2_names(module.swiglu))
    arrays["embeddings.mask_token"] = np.zeros((1, module.hidden_size), np.float32)
    config |= {"model_type": "dinov2", "mlp_ratio": ratio, "use_swiglu_ffn": module.swiglu}
    if not module.registers:
        return Converted(config, arrays, "Dinov2")
    config |= {"model_type": "dinov2_with_registers", "num_register_tokens": module.registers}
    return Converted(config, arrays, "Dinov2WithRegisters")


def _pyramid_config(module: models.PyramidVisionTransformer) -> dict[str, Any]:
    if any(ratio % 1 for ratio in module.mlp_ratios):
        raise cannot_hold(f"mlp_ratios={module.mlp_ratios}, which are not whole numbers")
    return {
        "depths": module.depths,
        "hidden_sizes": module.widths,
        "num_attention_heads": module.num_heads,
        "mlp_ratios": [*map(int, module.mlp_ratios)],
        "sequence_reduction_ratios" if module.version == 1 else "sr_ratios": module.sr_ratios,
        "num_channels": module.in_channels,
        "hidden_act": _GELUS[module.gelu],
    }


def _pvt(module: models.PyramidVisionTransformer, params: Params) -> Converted:
    _require_only(module, _FREE_IN_PVT | {"linear_attention"}, "PVT")
    if module.image_size[0] != module.image_size[1] and module.version == 1:
        raise cannot_hold("a PVT for images that are not square")
    if module.linear_attention and module.gelu != "exact":
        raise cannot_hold(f"linear attention with gelu={module.gelu}")
    config = _pyramid_config(module)
    config |= {"image_size": module.image_size[0], "layer_norm_eps": module.norm_eps}
    params = with_one_epsilon(module, params, module.norm_eps)
    if module.version == 1:
        arrays = torch_layout.state_dict(params, pvt.V1_NAMES)
        return Converted(config | {"model_type": "pvt"}, arrays, "Pvt")
    config |= {"model_type": "pvt_v2", "linear_attention": module.linear_attention}
    return Converted(config, torch_layout.state_dict(params, pvt.V2_NAMES), "PvtV2")


def _segformer(module: SegFormer, params: Params) -> Converted:
    encoder = module.backbone
    if not isinstance(encoder, models.PyramidVisionTransformer) or encoder.version != 2:
        raise cannot_hold("SegFormer's head on another backbone than PVTv2")
    _require_only(encoder, _FREE_IN_PVT, "SegFormer")
    variables = as_variables(params)
    own = dict(variables["params"])
    backbone = with_one_epsilon(encoder, own.pop("backbone"), segformer.NORM_EPS)
    arrays = torch_layout.state_dict(backbone, segformer.ENCODER_NAMES)

    names = {f"project{n}": f"decode_head.linear_c.{n}.proj" for n in range(4)}
    names |= {"fuse_norm": "decode_head.batch_norm", "classes": "decode_head.classifier"}
    head = torch_layout.state_dict(from_variables({**variables, "params": own}), names)
    # Two of its dense layers are 1x1 convolutions there, and the coarsest map comes first.
    fuse = np.concatenate([head.pop(f"fuse{n}.weight") for n in reversed(range(4))], axis=1)
    head["decode_head.linear_fuse.weight"] = fuse[..., None, None]
    head["decode_head.classifier.weight"] = head["decode_head.classifier.weight"][..., None, None]
    head["decode_head.batch_norm.num_batches_tracked"] = np.zeros((), np.int64)
    config = _pyramid_config(encoder) | {
        "model_type": "segformer",
        "decoder_hidden_size": module.width,
        "semantic_loss_ignore_index": module.ignore_label or 255,
    }
    return Converted(config, arrays | head, "Segformer")
