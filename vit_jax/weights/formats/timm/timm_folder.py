"""Folders that timm wrote: its ViTs and their hybrids, PVTv2, ResNet and ResNeXt."""

import re
from collections.abc import Mapping
from typing import Any

from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.weights import adapt, strict
from vit_jax.weights.formats import pvt_authors, torch_layout
from vit_jax.weights.formats.timm import vit_arguments, vit_arrays
from vit_jax.weights.formats.timm.architectures import Arguments, arguments_of, is_vit
from vit_jax.weights.formats.transformers.config_json import problem_of
from vit_jax.weights.labels import names_in_order
from vit_jax.weights.reader import Opened
from vit_jax.weights.strict import Arrays
from vit_jax.weights.weights import Weights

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
VIT_NAMES = vit_arrays.VIT_NAMES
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
VIT_ARGS = vit_arguments.SIZES
PVT_ARGS = {
    "depths": "depths",
    "embed_dims": "widths",
    "num_heads": "num_heads",
    "mlp_ratios": "mlp_ratios",
    "sr_ratios": "sr_ratios",
    "linear": "linear_attention",
}
# Arguments that leave a trained model's output alone, or that the arrays' shapes reveal.
_HARMLESS_ARGS = (
    r"num_classes|in_chans|.*drop.*rate|weight_init|fix_init|head_init_scale|zero_init_last"
    r"|rope_(shift|jitter|rescale)_coords"
)


def knows(opened: Opened) -> bool:
    """By its config."""
    return "architecture" in (opened.config or {})


def read(opened: Opened, overrides: Mapping[str, Any]) -> Weights:
    """See `read_timm`."""
    return read_timm(opened.arrays, opened.config or {}, overrides)


def require_supported(config: Mapping[str, Any]) -> None:
    """Refuses, from config.json alone, a model that `read_timm` would refuse with any arrays."""
    module, _ = architecture_of(config)
    preprocessing_of(config, module.image_size)


def read_timm(arrays: Arrays, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Weights:
    """Builds the architecture that config.json names, and loads the arrays strictly."""
    module, names = architecture_of(config)
    head, first = names.get("head", "head"), vit_arrays.first_convolution(names)
    fields = {rate: 0.0 for rate in ("dropout_rate", "drop_path_rate") if hasattr(module, rate)}
    fields["num_classes"] = strict.outputs_of(arrays, f"{head}.bias", f"{head}.weight", 0)
    fields["in_channels"] = strict.inputs_of(arrays, f"{first}.weight", 1)
    later = {name: x for name, x in overrides.items() if name == "patch_size"}
    fields |= {name: x for name, x in overrides.items() if name not in later}
    module = models.with_fields(module, **fields)
    pretrained, size = _pretrained(config), module.image_size
    # A ViT that takes any size may be meant for another than its table's.
    if not pretrained.get("fixed_input_size", True) and "image_size" not in overrides:
        size = (pretrained.get("input_size") or ())[1:] or size
    preprocessing = preprocessing_of(config, size)
    if isinstance(module, models.VisionTransformer):
        arrays = vit_arrays.unfused(arrays, module)
    params = torch_layout.take_params(arrays, module, names)
    labels = labels_of(config) if module.num_classes else None
    # transformers' wrapper of timm's models writes this config, with its own key for the problem.
    problem = _object(config, "vit_jax").get("problem", problem_of(config))
    weights = Weights(module, params, preprocessing, labels, problem)
    return adapt.with_overrides(weights, later)


def architecture_of(config: Mapping[str, Any]) -> tuple[Any, torch_layout.Names]:
    """The module, but for its classes and channels, and timm's names for its layers."""
    name, pretrained = str(config["architecture"]), _pretrained(config)
    if not (is_vit(name) or name in PYRAMIDS):
        raise UserError(f"timm's {name} is not supported; docs/timm.md lists those that are.")
    if offset := pretrained.get("label_offset"):
        raise vit_arguments.unsupported({"label_offset": offset})
    given = {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    given |= _object(config, "model_args")
    given = {x: y for x, y in given.items() if not re.fullmatch(_HARMLESS_ARGS, x)}
    try:
        if not is_vit(name):
            return _pyramid(name, given, pretrained)
        args = vit_arguments.with_arguments(_with_pretrained(name, pretrained), given)
        module = vit_arguments.module_of(args)
    except UserError:
        raise
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"its config's arguments, {given}, make no model ({error}).") from error
    return module, vit_arrays.names_of(module, args)


def preprocessing_of(config: Mapping[str, Any], size: tuple[int, int]) -> Preprocessing:
    """timm's evaluation transform, and what an export adds to it."""
    pretrained, ours = _pretrained(config), _object(config, "vit_jax")
    if (crop_mode := pretrained.get("crop_mode") or "center") not in ("center", "squash"):
        raise UserError(f"its crop_mode, {crop_mode!r}, is not supported.")
    if lacking := [x for x in ("interpolation", "mean", "std") if not pretrained.get(x)]:
        raise UserError(f"its config lacks the key {lacking[0]!r}.")
    if odd := [x for x in ("mean", "std") if not isinstance(pretrained[x], list | tuple)]:
        raise UserError(f"in its config.json, {odd[0]} is not a list.")
    return Preprocessing(
        size=size,
        squash=crop_mode == "squash",
        crop_fraction=pretrained.get("crop_pct") or 0.875,
        filter=pretrained["interpolation"],
        mean=pretrained["mean"],
        std=pretrained["std"],
        background=ours.get("background"),
        levels=ours.get("levels"),
    )


def labels_of(config: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The class names, under timm's key, its older one or transformers'."""
    keys = ("label_names", "labels", "id2label")
    places = [(x, key) for key in keys for x in (config, _pretrained(config))]
    return names_in_order(next((x[key] for x, key in places if x.get(key)), None))


def _pretrained(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """An older config is flat."""
    return _object(config, "pretrained_cfg") if "pretrained_cfg" in config else config


def _object(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(found := {} if config.get(key) is None else config[key], Mapping):
        raise UserError(f"in its config.json, {key} is not an object.")
    return found


def _with_pretrained(name: str, pretrained: Mapping[str, Any]) -> Arguments:
    """`pretrained_cfg` gives the size and the pooling, where the architecture leaves them open."""
    args = {"global_pool": pretrained["global_pool"]} if pretrained.get("global_pool") else {}
    if side := re.search(r"_(\d{3})(_miil)?$", name):
        args["img_size"] = int(side[1])
    if pretrained.get("fixed_input_size", True) and pretrained.get("input_size"):
        args["img_size"] = pretrained["input_size"][1:]
    return args | arguments_of(name)


def _pyramid(
    name: str, given: Arguments, pretrained: Mapping[str, Any]
) -> tuple[Any, torch_layout.Names]:
    is_pvt = name.startswith("pvt")
    fields, fixed = (PVT_ARGS, [("qkv_bias", True)]) if is_pvt else ({"layers": "depths"}, [])
    given = {"global_pool": pretrained.get("global_pool") or "avg"} | given
    known = [("global_pool", "avg"), *fixed]
    if others := {x: y for x, y in given.items() if x not in fields and (x, y) not in known}:
        raise vit_arguments.unsupported(others)
    chosen = {ours: given[theirs] for theirs, ours in fields.items() if theirs in given}
    module = models.get_model(name, image_size=(pretrained.get("input_size") or [])[1:], **chosen)
    return module, PVT_NAMES if is_pvt else RESNET_NAMES
