"""Reads a ViT, a PVTv2 or a ResNet from a timm or torchvision state dict that has no config."""

import dataclasses
import logging
import re
from typing import Any

from vit_jax import models
from vit_jax.config.preprocessing import GOOGLE_VIT, PVT_AUTHORS
from vit_jax.models.params.tree import Params
from vit_jax.weights import strict
from vit_jax.weights.formats import pvt_authors, torch_layout, training_args, vit_shapes
from vit_jax.weights.formats.timm import timm_folder
from vit_jax.weights.reader import Arrays, Config, Fields, OpenedSource
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_TORCHVISION = dataclasses.replace(PVT_AUTHORS, filter="bilinear")
# timm's preprocessing for a ViT that has no published weights.
_TIMM_VIT = dataclasses.replace(GOOGLE_VIT, squash=False, crop_fraction=0.9, filter="bicubic")
_PVT_KEY = "stages.0.blocks.0.attn.kv.weight"
_RESNET_KEY = "layer1.0.conv1.weight"


def knows(opened: OpenedSource) -> bool:
    """Returns whether the file has one of those models' array names, or is from timm's train.py."""
    if not opened.is_file:
        return False
    is_pyramid = _PVT_KEY in opened.arrays or _RESNET_KEY in opened.arrays
    return is_pyramid or vit_shapes.is_vit(opened.arrays) or bool(_timm_flags(opened))


def read(opened: OpenedSource, overrides: Fields) -> Weights:
    """Loads the architecture that the run recorded, or else the one that the shapes tell."""
    arrays, flags, preprocessing, size = opened.arrays, _timm_flags(opened), PVT_AUTHORS, None
    if flags:
        name, arguments = str(flags["model"]).lower().rpartition("/")[2], _timm_arguments(flags)
        size = arguments.pop("img_size", None)
        size = (size, size) if isinstance(size, int) else size
        module, params = _read_timm_run(arrays, name, arguments, size, overrides)
        untrained = _TIMM_VIT if name.startswith("vit_") else PVT_AUTHORS
        preprocessing = training_args.timm_defaults(name) or untrained
    elif _PVT_KEY in arrays:
        renamed = {_to_pvt_authors(key): array for key, array in arrays.items()}
        module, params = pvt_authors.read_model(renamed, overrides)
    elif _RESNET_KEY in arrays:
        module, params = _read_resnet(arrays, overrides)
        preprocessing = _TORCHVISION
    else:
        module, params = _read_vit(arrays, overrides)
        preprocessing = _TORCHVISION if vit_shapes.is_torchvision(arrays) else PVT_AUTHORS

    preprocessing = dataclasses.replace(preprocessing, size=size or module.image_size)
    weights = training_args.to_weights(opened, module, params, preprocessing)
    if opened.preprocessing is None:
        pp = weights.preprocessing
        _LOG.warning(
            "The file has no config, so this preprocessing is assumed: the centre %g%% at %dx%d, "
            "%s, with mean %s and std %s. To change it, add a config.json or give preprocessing=.",
            *(100 * pp.crop_fraction, *pp.size, pp.filter, pp.mean, pp.std),
        )
    return weights


def _timm_flags(opened: OpenedSource) -> Config:
    """Returns the flags of timm's train.py, or nothing if another script wrote the file."""
    args, arch = opened.notes.get("args"), opened.notes.get("arch")
    return args if isinstance(args, dict) and isinstance(arch, str) and "model" in args else {}


def _timm_arguments(flags: Config) -> dict[str, Any]:
    """Returns the arguments that timm's train.py gave to `create_model`."""
    arguments = {"global_pool": flags.get("gp"), "bn_eps": flags.get("bn_eps")}
    arguments["img_size"] = training_args.image_size(flags)
    return {name: x for name, x in arguments.items() if x} | dict(flags.get("model_kwargs") or {})


def _read_timm_run(
    arrays: Arrays, name: str, arguments: dict[str, Any], size: Any, overrides: Fields
) -> tuple[Any, Params]:
    _LOG.info("The checkpoint records that it is timm's %s.", name)
    published = training_args.timm_defaults(name) or PVT_AUTHORS
    size = size or vit_shapes.image_size(arrays) or published.size
    if "pos_embed" in arrays:
        arguments = arguments | {"img_size": size}
    if re.fullmatch(timm_folder.PLAIN_RESNET, name) and not arguments:
        return _read_resnet(arrays, {"image_size": size, **overrides})
    architecture = name.partition(".")[0]
    config = {"architecture": architecture, "model_args": arguments, "input_size": [3, *size]}
    return timm_folder.read_model(arrays, config, overrides)


def _read_vit(arrays: Arrays, overrides: Fields) -> tuple[Any, Params]:
    arrays = vit_shapes.to_timm_names(arrays)
    arguments = vit_shapes.infer_arguments(arrays, overrides)
    config = {"architecture": "vit_base_patch16_224", "model_args": arguments}
    module, params = timm_folder.read_model(arrays, config, overrides)
    strict.refuse_lost_last_block(module, "num_layers", overrides, "blocks.{block}")
    _LOG.info(
        "Shapes can't tell these, so they are assumed: classifier=%s, gelu=%s, norm_eps=%g.",
        *(module.classifier, module.gelu, module.norm_eps),
    )
    return module, params


def _read_resnet(arrays: Arrays, overrides: Fields) -> tuple[Any, Params]:
    fields = timm_folder.infer_resnet_fields(arrays)
    fields["num_classes"] = strict.output_width(arrays, "fc.bias", "fc.weight", 0)
    module = models.get_model("resnet50", **{**fields, **overrides})
    params = torch_layout.take_params(arrays, module, timm_folder.RESNET_NAMES)
    strict.refuse_lost_last_block(module, "depths", overrides, "layer{stage}.{block}")
    _LOG.info("Its strides and activations are assumed to be those of torchvision's ResNet.")
    return module, params


def _to_pvt_authors(key: str) -> str:
    """Returns the PVT authors' name for an array of timm's PVTv2."""
    key = re.sub(r"^patch_embed\.", "stages.0.downsample.", key).replace("dwconv", "dwconv.dwconv")
    parts = {"downsample": "patch_embed", "blocks": "block"}
    return re.sub(r"stages\.(\d)\.(\w+)", lambda m: f"{parts.get(m[2], m[2])}{int(m[1]) + 1}", key)
