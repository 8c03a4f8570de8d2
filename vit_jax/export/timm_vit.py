"""Chooses the timm architecture, and the `model_args`, that reproduce a ViT.

timm's config can't name a layer's class or set an epsilon, so those come with the architecture.
"""

import dataclasses
import re
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.export.fidelity import ALWAYS_EXPORTABLE, NUMERICS
from vit_jax.models import advice
from vit_jax.weights.formats.timm import architectures, vit_arguments
from vit_jax.weights.formats.timm.architectures import Arguments
from vit_jax.weights.weights import Weights

_SIZES = (*vit_arguments.SIZES, "mlp_ratio", "dynamic_img_size")


def choose_architecture(module: models.VisionTransformer) -> tuple[str, Arguments]:
    """Returns the name and the `model_args` of the timm architecture that is nearest to a ViT."""
    if module.stem_widths and not module.stem_strides:
        raise cannot_hold("this convolutional stem")
    if module.representation_size:
        raise cannot_hold("a pre_logits layer", "npz or onnx")
    wanted, found = _output_fields(module), []
    for name in filter(architectures.is_vit, architectures.default_tags()):
        base = architectures.arguments_of(name)
        args = _model_args(module, base)
        try:
            built = vit_arguments.module_of(vit_arguments.with_arguments(base, args))
            reached = _output_fields(built)
        except UserError:
            continue
        wrong = [x for x in wanted if wanted[x] != reached.get(x, wanted[x])]
        faults, sizes = [x for x in wrong if x not in NUMERICS], args.keys() & _SIZES
        is_plain = bool(re.fullmatch(r"vit_[a-z]+_patch\d+_224", name))
        # Prefer the right structure, then the right numerics, then the fewest arguments.
        rank = len(faults), len(wrong), len(args) - len(sizes), not is_plain, len(sizes)
        found.append((rank, name, args, faults))
    if not found:
        raise cannot_hold("a ViT with these fields together")
    _, name, args, faults = min(found, key=lambda x: x[0])
    if faults and module.resnet_layers is not None and any("resnet" in x for x in faults):
        raise cannot_hold("hybrids with another ResNet than the published ones", "npz or onnx")
    if faults:
        fields = ", ".join(f"{name}={getattr(module, name)}" for name in faults)
        raise cannot_hold(f"this ViT's {fields}")
    return name, args


def fold_projection(weights: Weights) -> Weights:
    """Multiplies any projection into the head, because timm's ViT has no layer between them."""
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


def cannot_hold(what: str, others: str = "onnx") -> UserError:
    """Returns the error for a model that timm can't build. `others` are formats that hold it."""
    return UserError(f"The timm format can't hold {what}; use {others}.")


def _model_args(module: models.VisionTransformer, base: Arguments) -> Arguments:
    """Returns the arguments that differ from those of the architecture `base`."""
    args, defaults = vit_arguments.arguments_for(module, base), vit_arguments.defaults_of(base)
    # timm may take other image sizes only if it would resize the position table as we do.
    sides = zip(args["img_size"], module.patch_size, strict=True)
    resizes = module.position_resize == "bicubic" or module.position_embedding == "rotary"
    args["dynamic_img_size"] = resizes and not any(side % patch for side, patch in sides)
    defaults["patch_size"] = 1 if base.get("stem") == "mci" else (defaults["patch_size"],) * 2
    if defaults.get("fc_norm", False) is None:
        defaults["fc_norm"] = args["global_pool"] == "avg"
    return {name: x for name, x in args.items() if name == "img_size" or x != defaults[name]}


def _output_fields(module: models.VisionTransformer) -> dict[str, Any]:
    """Returns the fields that decide a ViT's outputs."""
    fields = models.fields_of(module) | {
        "prefix_tokens": module.prefix_tokens,
        "classifier": module.classifier.replace("token_unpooled", "unpooled"),
        "layer_scale": module.layer_scale is not None,
        "rotary": module.rotary_positions,
        "pooling_sizes": module.pooling_sizes or (module.num_heads, module.mlp_dim),
    }
    ignored = {*ALWAYS_EXPORTABLE, "class_token", *advice.unused_fields(module)}
    return {name: x for name, x in fields.items() if name not in ignored}
