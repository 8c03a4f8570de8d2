"""Reads the folders that timm writes: its ViTs and their hybrids, PVTv2, ResNet and ResNeXt."""

import re
from collections.abc import Mapping
from typing import Any

from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models.params.tree import Params
from vit_jax.weights import strict
from vit_jax.weights.formats import pvt_authors, torch_layout
from vit_jax.weights.formats.timm import vit_arguments, vit_arrays
from vit_jax.weights.formats.timm.architectures import Arguments, arguments_of, is_vit
from vit_jax.weights.formats.torch_layout import Names
from vit_jax.weights.formats.transformers.config_json import read_problem
from vit_jax.weights.labels import names_in_order
from vit_jax.weights.reader import Arrays, Config, Fields, OpenedSource
from vit_jax.weights.weights import Weights

# The models other than ViTs that we read. Each has the same name here as in timm.
PYRAMIDS = (
    *(f"pvt_v2_{size}" for size in ("b0", "b1", "b2", "b2_li", "b3", "b4", "b5")),
    *("resnet18", "resnet50", "resnet101", "resnext101_32x4d", "resnext101_64x4d"),
)
# timm's ResNets that differ from one another only in their arrays' shapes.
PLAIN_RESNET = r"((wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d)(\.\w+)?"
PVT_NAMES = {
    "stage1_embedding": "patch_embed.proj",
    "stage1_embedding_norm": "patch_embed.norm",
    "stage{stage}_embedding": "stages.{level}.downsample.proj",
    "stage{stage}_embedding_norm": "stages.{level}.downsample.norm",
    "stage{stage}_norm": "stages.{level}.norm",
    **torch_layout.block_names(
        "stage{stage}_block{block}",
        "stages.{level}.blocks.{block}",
        attention=pvt_authors.ATTENTION_NAMES,
        mlp=torch_layout.MLP | {"depthwise": "mlp.dwconv"},
    ),
}
_RESNET_BLOCK = {
    **{f"conv{n}": f"conv{n}" for n in (1, 2, 3)},
    **{f"norm{n}": f"bn{n}" for n in (1, 2, 3)},
    "shortcut_conv": "downsample.0",
    "shortcut_norm": "downsample.1",
}
RESNET_NAMES = {"stem_conv": "conv1", "stem_norm": "bn1", "head": "fc"} | {
    "stage{stage}_block{block}/" + ours: "layer{stage}.{block}." + theirs
    for ours, theirs in _RESNET_BLOCK.items()
}

# From timm's `model_args` to our fields.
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


def knows(opened: OpenedSource) -> bool:
    """Returns whether the source has timm's config.json."""
    return "architecture" in (opened.config or {})


def read(opened: OpenedSource, overrides: Fields) -> Weights:
    """Loads the architecture that config.json names."""
    return read_timm(opened.arrays, opened.config or {}, overrides)


def require_supported(config: Config) -> None:
    """Refuses, from config.json alone, a model that `read` would refuse with any arrays."""
    module, _ = architecture_of(config)
    _preprocessing(config, module.image_size)


def read_timm(arrays: Arrays, config: Config, overrides: Fields) -> Weights:
    """Returns the weights that timm's arrays and config.json describe."""
    module, params = read_model(arrays, config, overrides)
    pretrained, size = _pretrained_cfg(config), module.image_size
    # A ViT that takes any size may be meant for another than its position table's.
    if not pretrained.get("fixed_input_size", True) and "image_size" not in overrides:
        size = (pretrained.get("input_size") or ())[1:] or size
    return to_weights(config, module, params, size)


def read_model(arrays: Arrays, config: Config, overrides: Fields) -> tuple[Any, Params]:
    """Returns the module and its parameters. The arrays tell its classes and input channels."""
    module, names = architecture_of(config)
    head, first = names.get("head", "head"), vit_arrays.first_convolution(names)
    fields = {rate: 0.0 for rate in ("dropout_rate", "drop_path_rate") if hasattr(module, rate)}
    fields["num_classes"] = strict.output_width(arrays, f"{head}.bias", f"{head}.weight", 0)
    fields["in_channels"] = strict.input_channels(arrays, f"{first}.weight", 1)
    module = models.with_fields(module, **{**fields, **overrides})
    if isinstance(module, models.VisionTransformer):
        arrays = vit_arrays.unfuse_arrays(arrays, module)
    return module, torch_layout.take_params(arrays, module, names)


def to_weights(config: Config, module: Any, params: Params, size: tuple[int, int]) -> Weights:
    """Returns a model's weights with the config's preprocessing, class names and problem."""
    keys = ("label_names", "labels", "id2label")  # timm's, its older one, and transformers'.
    stated = (place.get(key) for key in keys for place in (config, _pretrained_cfg(config)))
    labels = names_in_order(next(filter(None, stated), None)) if module.num_classes else None
    # transformers' wrapper of timm's models writes this config, with its own key for the problem.
    problem = _section(config, "vit_jax").get("problem", read_problem(config))
    return Weights(module, params, _preprocessing(config, size), labels, problem)


def architecture_of(config: Config) -> tuple[Any, Names]:
    """Returns a config's module, but for its classes and channels, and timm's layer names."""
    name = str(config["architecture"])
    if not (is_vit(name) or name in PYRAMIDS):
        raise UserError(f"timm's {name} is not supported; docs/timm.md lists those that are.")
    given = model_arguments(config)
    try:
        if not is_vit(name):
            return _build_pyramid(name, given, _pretrained_cfg(config))
        side = re.search(r"_(\d{3})(_miil)?$", name)
        base: Arguments = {"img_size": int(side[1])} if side else {}
        base |= pretrained_arguments(config) | arguments_of(name)
        args = vit_arguments.with_arguments(base, given)
        module = vit_arguments.module_of(args)
    except UserError:
        raise
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"its config's arguments, {given}, make no model ({error}).") from error
    return module, vit_arrays.layer_names(module, args)


def model_arguments(config: Config) -> Arguments:
    """Returns the arguments that a config sets for its model, without the harmless ones."""
    if offset := _pretrained_cfg(config).get("label_offset"):
        raise vit_arguments.unsupported({"label_offset": offset})
    given = {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    given |= _section(config, "model_args")
    return {name: x for name, x in given.items() if not re.fullmatch(_HARMLESS_ARGS, name)}


def pretrained_arguments(config: Config) -> Arguments:
    """Returns the pooling and image size in `pretrained_cfg`, which other arguments override."""
    pretrained = _pretrained_cfg(config)
    args = {"global_pool": pretrained["global_pool"]} if pretrained.get("global_pool") else {}
    if pretrained.get("fixed_input_size", True) and pretrained.get("input_size"):
        args["img_size"] = pretrained["input_size"][1:]
    return args


def infer_resnet_fields(arrays: Arrays) -> dict[str, Any]:
    """Returns the fields of a ResNet's backbone that its arrays' shapes tell."""
    inner_width, group_width, *_ = strict.shape_of(arrays, "layer1.0.conv2.weight", 4)
    return {
        "depths": [strict.highest_index(arrays, rf"layer{n}\.(\d+)") + 1 for n in (1, 2, 3, 4)],
        "bottleneck": "layer1.0.conv3.weight" in arrays,
        "groups": max(inner_width // group_width, 1),
        "width": strict.shape_of(arrays, "conv1.weight", 4)[0],
        "inner_width": inner_width,
        "in_channels": strict.input_channels(arrays, "conv1.weight", 1),
    }


def _preprocessing(config: Config, size: tuple[int, int]) -> Preprocessing:
    """Returns timm's evaluation transform, with what our export adds to it."""
    pretrained, ours = _pretrained_cfg(config), _section(config, "vit_jax")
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


def _pretrained_cfg(config: Config) -> Config:
    """Returns the section `pretrained_cfg`. An older config has those keys at its top level."""
    return _section(config, "pretrained_cfg") if "pretrained_cfg" in config else config


def _section(config: Config, key: str) -> Config:
    section = {} if config.get(key) is None else config[key]
    if not isinstance(section, Mapping):
        raise UserError(f"in its config.json, {key} is not an object.")
    return section


def _build_pyramid(name: str, given: Arguments, pretrained: Config) -> tuple[Any, Names]:
    """Returns a PVTv2 or a ResNet, and timm's names for its layers."""
    is_pvt = name.startswith("pvt")
    args = {"global_pool": pretrained.get("global_pool") or "avg"} | given
    honoured = PVT_ARGS if is_pvt else {"layers": "depths"}
    fixed = {"global_pool": "avg", "qkv_bias": True} if is_pvt else {"global_pool": "avg"}
    vit_arguments.refuse_others(args, honoured, fixed)
    fields = {ours: args[theirs] for theirs, ours in honoured.items() if theirs in args}
    module = models.get_model(name, image_size=(pretrained.get("input_size") or [])[1:], **fields)
    return module, PVT_NAMES if is_pvt else RESNET_NAMES
