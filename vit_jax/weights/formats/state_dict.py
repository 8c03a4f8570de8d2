"""State dicts of timm and torchvision that come with no config: ViT, PVTv2 and ResNet."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

from vit_jax import models
from vit_jax.config.preprocessing import GOOGLE_VIT, PVT_AUTHORS, Preprocessing
from vit_jax.weights import strict
from vit_jax.weights.formats import (
    pvt_authors,
    resnet_shapes,
    torch_layout,
    training_args,
    vit_shapes,
)
from vit_jax.weights.formats.timm import timm_folder
from vit_jax.weights.reader import Opened
from vit_jax.weights.strict import Arrays
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_TORCHVISION = dataclasses.replace(PVT_AUTHORS, filter="bilinear")
# What timm gives a ViT for which it has no weights.
_TIMM_VIT = dataclasses.replace(GOOGLE_VIT, squash=False, crop_fraction=0.9, filter="bicubic")
_PVT = "stages.0.blocks.0.attn.kv.weight"
_RESNET = "layer1.0.conv1.weight"


def knows(opened: Opened) -> bool:
    """By its arrays' names, or by the architecture that timm's train.py recorded."""
    if not opened.is_file:
        return False
    arrays = opened.arrays
    return vit_shapes.is_vit(arrays) or _PVT in arrays or _RESNET in arrays or bool(_run(opened))


def read(opened: Opened, overrides: Mapping[str, Any]) -> Weights:
    """The architecture is the recorded one, or what the shapes tell. Assumptions are logged."""
    arrays, run = opened.arrays, _run(opened)
    name = str(run.get("model", "")).lower().rpartition("/")[2]
    if run:
        weights = _recorded(arrays, name, _arguments(run), overrides)
    elif _PVT in arrays:
        weights = pvt_authors.read_pvt({_authors_name(x): y for x, y in arrays.items()}, overrides)
    elif _RESNET in arrays:
        weights = _resnet(arrays, overrides)
    else:
        weights = _vit(arrays, overrides)

    if run:
        usual = training_args.timm_defaults(name)
        usual = usual or (_TIMM_VIT if name.startswith("vit_") else PVT_AUTHORS)
    else:
        is_torchvision = _RESNET in arrays or vit_shapes.is_torchvision(arrays)
        usual = _TORCHVISION if is_torchvision else PVT_AUTHORS
    usual = dataclasses.replace(usual, size=_size(_arguments(run)) or weights.preprocessing.size)
    weights = training_args.with_recorded(dataclasses.replace(weights, preprocessing=usual), opened)
    if opened.preprocessing is None:
        _log_assumed(weights.preprocessing)
    return weights


def _run(opened: Opened) -> Mapping[str, Any]:
    """The flags of timm's train.py, if that wrote the file."""
    args, arch = opened.notes.get("args"), opened.notes.get("arch")
    return args if isinstance(args, dict) and isinstance(arch, str) and "model" in args else {}


def _arguments(run: Mapping[str, Any]) -> dict[str, Any]:
    """What the run changed in its architecture."""
    flags = {"global_pool": run.get("gp"), "bn_eps": run.get("bn_eps")}
    flags["img_size"] = training_args.image_size(run)
    return {x: y for x, y in flags.items() if y} | dict(run.get("model_kwargs") or {})


def _size(arguments: Mapping[str, Any]) -> Any:
    size = arguments.get("img_size")
    return (size, size) if isinstance(size, int) else size


def _recorded(
    arrays: Arrays, name: str, arguments: dict[str, Any], overrides: Mapping[str, Any]
) -> Weights:
    _LOG.info("The checkpoint records that it is timm's %s.", name)
    usual = training_args.timm_defaults(name) or PVT_AUTHORS
    size = _size(arguments) or vit_shapes.side_of(arrays) or usual.size
    if "pos_embed" in arrays:
        arguments = arguments | {"img_size": size}
    else:
        arguments = {x: y for x, y in arguments.items() if x != "img_size"}
    if re.fullmatch(resnet_shapes.PLAIN, name) and not arguments:
        return _resnet(arrays, {"image_size": size, **overrides})
    return _as_timm(arrays, name.partition(".")[0], arguments, size, overrides)


def _vit(arrays: Arrays, overrides: Mapping[str, Any]) -> Weights:
    arrays = vit_shapes.in_timms_names(arrays)
    arguments = vit_shapes.arguments(arrays, overrides)
    weights = _as_timm(arrays, "vit_base_patch16_224", arguments, arguments["img_size"], overrides)
    module = weights.module
    strict.refuse_lost_last_block(module, "num_layers", overrides, lambda _, n: f"blocks.{n}")
    _LOG.info(
        "Shapes can't tell these, so they are assumed: classifier=%s, gelu=%s, norm_eps=%g.",
        *(module.classifier, module.gelu, module.norm_eps),
    )
    return weights


def _as_timm(
    arrays: Arrays, name: str, arguments: dict[str, Any], size: Any, overrides: Mapping[str, Any]
) -> Weights:
    unused = {"input_size": [3, *size], "interpolation": "bicubic", "mean": [0.5], "std": [0.5]}
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": unused}
    return timm_folder.read_timm(arrays, config, overrides)


def _resnet(arrays: Arrays, overrides: Mapping[str, Any]) -> Weights:
    fields = resnet_shapes.architecture(arrays)
    fields["num_classes"] = strict.outputs_of(arrays, "fc.bias", "fc.weight", 0)
    module: Any = models.get_model("resnet50", **fields | dict(overrides))
    params = torch_layout.take_params(arrays, module, timm_folder.RESNET_NAMES)
    strict.refuse_lost_last_block(
        module, "depths", overrides, lambda stage, index: f"layer{stage + 1}.{index}"
    )
    _LOG.info("Its strides and activations are assumed to be those of torchvision's ResNet.")
    return Weights(module, params, dataclasses.replace(_TORCHVISION, size=module.image_size))


def _authors_name(key: str) -> str:
    """Of an array of timm's PVTv2."""
    key = re.sub(r"^patch_embed\.", "stages.0.downsample.", key).replace("dwconv", "dwconv.dwconv")
    parts = {"downsample": "patch_embed", "blocks": "block"}
    return re.sub(r"stages\.(\d)\.(\w+)", lambda m: f"{parts.get(m[2], m[2])}{int(m[1]) + 1}", key)


def _log_assumed(pp: Preprocessing) -> None:
    _LOG.warning(
        "The file has no config, so this preprocessing is assumed: the centre %g%% at %dx%d, %s, "
        "with mean %s and std %s. A config.json beside it, or preprocessing=, says otherwise.",
        *(100 * pp.crop_fraction, *pp.size, pp.filter, pp.mean, pp.std),
    )
