"""Folders that timm wrote: plain ViT and DeiT, PVTv2, ResNet and ResNeXt."""

import re
from collections.abc import Mapping
from typing import Any

from vit_jax import models
from vit_jax.checkpoints import pvt_authors, strict, torch_layout
from vit_jax.checkpoints.labels import names_in_order
from vit_jax.checkpoints.opened import Opened
from vit_jax.checkpoints.strict import Arrays
from vit_jax.checkpoints.weights import Weights
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError

_VIT = r"(?:vit|deit)_(tiny|small|base|large|huge)_patch(\d+)_(\d+)"
VIT_SIZES = {
    "tiny": "ViT-Ti_16",
    "small": "ViT-S_16",
    "base": "ViT-B_16",
    "large": "ViT-L_16",
    "huge": "ViT-H_14",
}
# The variants that have the same name in timm.
PYRAMIDS = (
    *(f"pvt_v2_{size}" for size in ("b0", "b1", "b2", "b2_li", "b3", "b4", "b5")),
    *("resnet18", "resnet50", "resnet101", "resnext101_32x4d", "resnext101_64x4d"),
)
VIT_NAMES = {
    "embedding": "patch_embed.proj",
    "cls": "cls_token",
    "Transformer/posembed_input/pos_embedding": "pos_embed",
    "Transformer/encoder_norm": "norm",
    **torch_layout.block_names(
        "Transformer/encoderblock_{block}",
        "blocks.{block}",
        norms=("norm1", "norm2"),
        attention={
            "query": "attn.qkv[0/3]",
            "key": "attn.qkv[1/3]",
            "value": "attn.qkv[2/3]",
            "out": "attn.proj",
        },
        mlp={"Dense_0": "mlp.fc1", "Dense_1": "mlp.fc2"},
    ),
}
PVT_NAMES = {
    "stage1_embedding": "patch_embed.proj",
    "stage1_embedding_norm": "patch_embed.norm",
    "stage{stage}_embedding": "stages.{level}.downsample.proj",
    "stage{stage}_embedding_norm": "stages.{level}.downsample.norm",
    "stage{stage}_norm": "stages.{level}.norm",
    **torch_layout.block_names(
        "stage{stage}_block{block}",
        "stages.{level}.blocks.{block}",
        norms=("norm1", "norm2"),
        attention=pvt_authors.ATTENTION_NAMES,
        mlp={"Dense_0": "mlp.fc1", "depthwise": "mlp.dwconv", "Dense_1": "mlp.fc2"},
    ),
}
RESNET_NAMES = {
    "stem_conv": "conv1",
    "stem_norm": "bn1",
    "head": "fc",
    **{
        f"stage{{stage}}_block{{block}}/{ours}": f"layer{{stage}}.{{block}}.{theirs}"
        for ours, theirs in (
            *((f"conv{n}", f"conv{n}") for n in (1, 2, 3)),
            *((f"norm{n}", f"bn{n}") for n in (1, 2, 3)),
            ("shortcut_conv", "downsample.0"),
            ("shortcut_norm", "downsample.1"),
        )
    },
}

# From timm's `model_args` to our fields.
VIT_ARGS = {
    "img_size": "image_size",
    "patch_size": "patch_size",
    "embed_dim": "hidden_size",
    "depth": "num_layers",
    "num_heads": "num_heads",
}
PVT_ARGS = {
    "depths": "depths",
    "embed_dims": "widths",
    "num_heads": "num_heads",
    "mlp_ratios": "mlp_ratios",
    "sr_ratios": "sr_ratios",
    "linear": "linear_attention",
}
# Arguments that leave a trained model's output alone, or that the arrays' shapes reveal.
_HARMLESS_ARGS = r"num_classes|in_chans|qkv_bias|weight_init|dynamic_img_size|.*drop.*rate"


def knows(opened: Opened) -> bool:
    """By its config."""
    return "architecture" in (opened.config or {})


def read(opened: Opened, overrides: Mapping[str, Any]) -> Weights:
    """See `read_timm`."""
    return read_timm(opened.arrays, opened.config or {}, overrides)


def read_timm(arrays: Arrays, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Weights:
    """Builds the architecture that config.json names, and loads the arrays strictly."""
    architecture, pretrained = config["architecture"], config.get("pretrained_cfg", config)
    args = {
        name: value
        for name, value in config.get("model_args", {}).items()
        if not re.fullmatch(_HARMLESS_ARGS, name)
    }
    if "global_pool" in config:
        args["global_pool"] = config["global_pool"]

    size = pretrained.get("input_size", [])[1:]
    if vit := re.fullmatch(_VIT, architecture):
        module, names = _vit(VIT_SIZES[vit[1]], int(vit[2]), int(vit[3]), args), VIT_NAMES
    elif architecture in PYRAMIDS and architecture.startswith("pvt_v2"):
        module, names = _pyramid(architecture, size, args, PVT_ARGS), PVT_NAMES
    elif architecture in PYRAMIDS:
        module, names = _pyramid(architecture, size, args, {"layers": "depths"}), RESNET_NAMES
    else:
        raise UserError(
            f"timm's {architecture} is not supported; its plain ViT, DeiT, PVTv2 and the ResNets "
            "of docs/weights.md are, and hybrids load from Google's .npz files."
        )
    if args:
        raise UserError(f"its config.json asks for {args}, which these models can't reproduce.")

    head = names.get("head", "head")
    fields = {rate: 0.0 for rate in ("dropout_rate", "drop_path_rate") if hasattr(module, rate)}
    fields["num_classes"] = strict.outputs_of(arrays, f"{head}.bias", f"{head}.weight", 0)
    first = names.get("stem_conv", "patch_embed.proj")
    fields["in_channels"] = strict.inputs_of(arrays, f"{first}.weight", 1)
    module = models.with_fields(module, **(fields | dict(overrides)))
    assert module.image_size is not None
    if (crop_mode := pretrained.get("crop_mode", "center")) not in ("center", "squash"):
        raise UserError(f"its crop_mode, {crop_mode!r}, is not supported.")
    if not isinstance(ours := config.get("vit_jax", {}), dict):  # What an export adds.
        raise UserError("in its config.json, vit_jax is not an object.")
    preprocessing = Preprocessing(
        size=module.image_size,
        squash=crop_mode == "squash",
        crop_fraction=pretrained.get("crop_pct", 0.875),
        filter=pretrained["interpolation"],
        mean=pretrained["mean"],
        std=pretrained["std"],
        background=ours.get("background"),
        levels=ours.get("levels"),
    )
    params = torch_layout.take_params(arrays, module, names)
    labels = names_in_order(config.get("label_names")) if module.num_classes else None
    return Weights(module, params, preprocessing, labels, ours.get("problem", "single_label"))


def _vit(variant: str, patch: int, size: int, args: dict[str, Any]) -> models.Classifier:
    """Removes from `args` those that it honours."""
    fields = {"patch_size": patch, "image_size": size} | _pop_fields(args, VIT_ARGS)
    fields["gelu"] = "tanh" if _pop_matching(args, {"act_layer": "gelu_tanh"}) else "exact"
    module: Any = models.get_model(variant, position_resize="bicubic", **fields)
    pooling = {"global_pool": "token", "class_token": True}
    classifier = "token"
    if args.get("class_token") is False and args.get("fc_norm") is False:
        # Otherwise timm takes the mean before the closing norm, or leaves a class token out of it.
        pooling, classifier = {"global_pool": "avg", "class_token": False, "fc_norm": False}, "gap"
    _pop_matching(args, pooling)
    mlp_dim = int(module.hidden_size * args.pop("mlp_ratio", 4))
    return models.with_fields(module, mlp_dim=mlp_dim, classifier=classifier)


def _pyramid(
    variant: str, size: list[int], args: dict[str, Any], fields: Mapping[str, str]
) -> models.Classifier:
    """Removes from `args` those that it honours."""
    _pop_matching(args, {"global_pool": "avg"})
    return models.get_model(variant, image_size=size, **_pop_fields(args, fields))


def _pop_fields(args: dict[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
    return {field: args.pop(name) for name, field in fields.items() if name in args}


def _pop_matching(args: dict[str, Any], supported: Mapping[str, Any]) -> list[Any]:
    return [args.pop(name) for name, value in supported.items() if args.get(name) == value]
