"""Takes the preprocessing and class names that a training script saved beside a state dict."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vit_jax import models
from vit_jax.config.preprocessing import GOOGLE_VIT, Preprocessing
from vit_jax.errors import UserError
from vit_jax.models.backbone import default_preprocessing
from vit_jax.models.fields import size_fields
from vit_jax.models.params.tree import Params
from vit_jax.weights.formats.mmlab.config_text import lookup, parse_config
from vit_jax.weights.formats.mmlab.pipeline_config import read_pipeline
from vit_jax.weights.reader import Config, OpenedSource
from vit_jax.weights.weights import Weights

# From the flags of the scripts of timm and DeiT to the fields of a `Preprocessing`.
_FLAGS = {
    **{"mean": "mean", "std": "std", "interpolation": "filter"},
    **{"crop_pct": "crop_fraction", "eval_crop_ratio": "crop_fraction"},
}
_SUPPORTED = {"crop_mode": ("center", "squash"), "input_img_mode": ("RGB", "L")}


def to_weights(
    opened: OpenedSource, module: Any, params: Params, default: Preprocessing | None = None
) -> Weights:
    """Returns the weights of a file that has no config, with whatever its run recorded.

    `default` is the preprocessing where the run recorded none. Without it, the module's is used.
    """
    default = default or dataclasses.replace(default_preprocessing(module), size=module.image_size)
    weights = Weights(module, params, default, _class_names(opened.notes, module.num_classes))
    if any(str(key).startswith("mm") for key in opened.meta):  # Such as `mmcv_version`.
        weights = _with_openmmlab_pixels(weights, parse_config(opened.meta))
    args = opened.notes.get("args")
    if opened.preprocessing is not None or not isinstance(args, Mapping):
        return weights
    try:
        preprocessing = dataclasses.replace(weights.preprocessing, **_preprocessing_fields(args))
    except (TypeError, UserError) as error:
        raise UserError(
            f"the preprocessing in its args can't be reproduced ({error}); give vit_jax.load a "
            "preprocessing=."
        ) from error
    size = image_size(args)  # Only a ResNet or a PVTv2 needs it. A position table tells its own.
    if size and (isinstance(module, models.ResNet) or getattr(module, "version", None) == 2):
        module = models.with_fields(module, **size_fields(module, size))
        preprocessing = dataclasses.replace(preprocessing, size=size)
    return dataclasses.replace(weights, module=module, preprocessing=preprocessing)


def image_size(args: Config) -> tuple[int, int] | None:
    """Returns the height and width that a run's flags give for evaluation, if they give any."""
    for flag in ("input_size", "img_size", "val_crop_size"):
        match args.get(flag):
            case int(side):
                return side, side
            case [*_, int(height), int(width)]:
                return height, width
    return None


def timm_defaults(name: str) -> Preprocessing | None:
    """Returns what timm uses for `ARCHITECTURE[.TAG]` where a run's flags don't say otherwise."""
    return _timm_table().get(name) or _timm_table().get(name.partition(".")[0])


@functools.cache
def _timm_table() -> dict[str, Preprocessing]:
    """Parses timm_preprocessing.txt, in which each paragraph has settings and then model names."""
    table: dict[str, Preprocessing] = {}
    text = Path(__file__).with_name("timm_preprocessing.txt").read_text("utf-8")
    for paragraph in text.split("\n\n")[1:]:
        side, crop, mode, resize, *rest = paragraph.split()
        mean, std = (tuple(map(float, numbers)) for numbers in (rest[:3], rest[3:6]))
        size = (int(side), int(side))
        preprocessing = Preprocessing(size, mode == "squash", float(crop), resize, mean, std)
        table |= dict.fromkeys(rest[6:], preprocessing)
    return table


def _with_openmmlab_pixels(weights: Weights, config: Config) -> Weights:
    """Gives a backbone that was taken out of an OpenMMLab model that model's normalisation."""
    pipeline = read_pipeline(config, weights.preprocessing.size)
    if pipeline.is_bgr or lookup(config, "model.backbone.style") == "caffe":
        raise UserError(
            "its config has BGR images or style='caffe', which a backbone alone can't reproduce; "
            "load the whole model, or other weights."
        )
    mean, std = pipeline.preprocessing.mean, pipeline.preprocessing.std
    preprocessing = dataclasses.replace(weights.preprocessing, mean=mean, std=std)
    return dataclasses.replace(weights, preprocessing=preprocessing)


def _preprocessing_fields(args: Config) -> dict[str, Any]:
    for flag, supported in _SUPPORTED.items():
        if args.get(flag) and args[flag] not in supported:
            raise UserError(f"{flag} is {args[flag]}")
    fields = {ours: args[flag] for flag, ours in _FLAGS.items() if args.get(flag)}
    if args.get("crop_mode"):
        fields["squash"] = args["crop_mode"] == "squash"
    if args.get("val_resize_size") and args.get("val_crop_size"):  # torchvision's script.
        fields["crop_fraction"] = args["val_crop_size"] / args["val_resize_size"]
    if args.get("imagenet_default_mean_and_std") is False:  # The scripts that follow BEiT's.
        fields |= {"mean": GOOGLE_VIT.mean, "std": GOOGLE_VIT.std}
    return fields


def _class_names(notes: Config, count: int) -> tuple[str, ...] | None:
    """Returns torchvision's `class_to_idx` or a list of names, if it has one for each output."""
    indices = notes.get("class_to_idx")
    if count and isinstance(indices, Mapping) and len(indices) == count:
        by_index = {index: str(name) for name, index in indices.items()}
        if by_index.keys() == set(range(count)):
            return tuple(by_index[index] for index in range(count))
    for key in ("classes", "class_names"):
        if isinstance(names := notes.get(key), list | tuple) and 0 < len(names) == count:
            return tuple(map(str, names)) if all(isinstance(x, str | int) for x in names) else None
    return None
