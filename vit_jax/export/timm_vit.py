"""Choosing the architecture of timm's, and the arguments, that give a ViT.

A config can't name a class or set an epsilon, so those have to come with the architecture.
"""

import dataclasses
import re
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.export.fidelity import NUMERICS
from vit_jax.models import advice
from vit_jax.weights.formats.timm import architectures, vit_arguments
from vit_jax.weights.formats.timm.architectures import Arguments
from vit_jax.weights.weights import Weights

# What these change is a first value, a training run or another image size.
_FREE: tuple[str, ...] = (
    "num_classes",
    "in_channels",
    "position_resize",
    "head_bias_init",
    "class_token",
)
_FREE += ("dropout_rate", "attention_dropout_rate", "drop_path_rate", "patch_drop_rate")
_FREE += ("precision", "remat", "scan_layers")
_SIZES = (*vit_arguments.SIZES, "mlp_ratio", "dynamic_img_size")


def architecture(module: models.VisionTransformer) -> tuple[str, Arguments]:
    """Of those that reproduce it, the one with the nearest numerics and the fewest changes."""
    if module.stem_widths and not module.stem_strides:
        raise lacks("this convolutional stem", "onnx")
    if module.representation_size:
        raise lacks("a pre_logits layer", "npz or onnx")
    wanted, found = _meaning(module), []
    for name in filter(architectures.is_vit, architectures.default_tags()):
        base = architectures.arguments_of(name)
        args = _changes(module, base)
        try:
            reached = _meaning(vit_arguments.module_of(vit_arguments.with_arguments(base, args)))
        except UserError:
            continue
        wrong = [x for x in wanted if wanted[x] != reached.get(x, wanted[x])]
        faults, sizes = [x for x in wrong if x not in NUMERICS], args.keys() & _SIZES
        is_plain = bool(re.fullmatch(r"vit_[a-z]+_patch\d+_224", name))
        rank = len(faults), len(wrong), len(args) - len(sizes), not is_plain, len(sizes)
        found.append((rank, name, args, faults))
    if not found:
        raise lacks("a ViT with these fields together", "onnx")
    _, name, args, faults = min(found, key=lambda x: x[0])
    if faults and module.resnet_layers is not None and any("resnet" in x for x in faults):
        raise lacks("hybrids with another ResNet than the published ones", "npz or onnx")
    if faults:
        raise lacks(f"this ViT's {', '.join(f'{x}={getattr(module, x)}' for x in faults)}", "onnx")
    return name, args


def with_one_head(weights: Weights) -> Weights:
    """timm has no layer between a ViT and its head, so a projection becomes a part of that."""
    old, params = weights.module, dict(weights.params)
    if not getattr(old, "projection_size", None) or old.representation_size:
        return weights
    kernel = np.asarray(params.pop("projection")["kernel"])
    if old.num_classes:
        params["head"] = {**params["head"], "kernel": kernel @ np.asarray(params["head"]["kernel"])}
    else:
        params["head"] = {"kernel": kernel, "bias": np.zeros(old.projection_size, np.float32)}
    module = models.with_fields(old, projection_size=None, num_classes=len(params["head"]["bias"]))
    return dataclasses.replace(weights, module=module, params=params)


def lacks(what: str, others: str) -> UserError:
    """Names the formats that hold it."""
    return UserError(f"The timm format can't hold {what}; use {others}.")


def _changes(module: models.VisionTransformer, base: Arguments) -> Arguments:
    args, have = vit_arguments.arguments_for(module, base), vit_arguments.defaults_of(base)
    # Under another rule than timm's, other sizes had better be refused than give other logits.
    sides = zip(args["img_size"], module.patch_size, strict=True)
    resizes = module.position_resize == "bicubic" or module.position_embedding == "rotary"
    args["dynamic_img_size"] = resizes and not any(side % patch for side, patch in sides)
    have["patch_size"] = 1 if base.get("stem") == "mci" else (have["patch_size"],) * 2
    if have.get("fc_norm", False) is None:
        have["fc_norm"] = args["global_pool"] == "avg"
    return {name: x for name, x in args.items() if name == "img_size" or x != have[name]}


def _meaning(module: models.VisionTransformer) -> dict[str, Any]:
    """The fields that decide its outputs."""
    fields = models.fields_of(module) | {
        "prefix_tokens": module.prefix_tokens,
        "classifier": module.classifier.replace("token_unpooled", "unpooled"),
        "layer_scale": module.layer_scale is not None,
    }
    idle = advice.unused_fields(module)
    return {name: x for name, x in fields.items() if name not in _FREE and name not in idle}
