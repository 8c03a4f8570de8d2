"""Writes a folder that `timm.create_model("local-dir:FOLDER", pretrained=True)` loads."""

from pathlib import Path
from typing import Any

import safetensors.numpy

from vit_jax import models
from vit_jax.export import fidelity, timm_vit
from vit_jax.export.timm_vit import cannot_hold
from vit_jax.io.files import write_json
from vit_jax.weights import adapt, seen_files
from vit_jax.weights.formats import tnt
from vit_jax.weights.formats.timm import timm_folder as layout
from vit_jax.weights.formats.timm import vit_arrays
from vit_jax.weights.formats.timm.vit_arguments import ratio
from vit_jax.weights.formats.torch_layout import Names, state_dict
from vit_jax.weights.weights import Weights

FILES = ("config.json", "model.safetensors")


def write(weights: Weights, path: Path) -> list[str]:
    """Writes the folder, and returns warnings, which are also config.json's `description`."""
    fidelity.require_builtin_model(weights, "timm")
    if getattr(weights.module, "image_size", None) not in (None, weights.preprocessing.size):
        weights = adapt.with_image_size(weights, weights.preprocessing.size)  # timm has one size.
    stored, warnings = fidelity.with_position_table(timm_vit.fold_projection(weights))
    name, args, names = _architecture(stored.module)
    arrays, pp = state_dict(stored.params, names), weights.preprocessing
    head = names.get("head", "head")
    if is_vit := isinstance(stored.module, models.VisionTransformer):
        arrays = vit_arrays.fuse_arrays(arrays, stored.module)
    if is_tnt := isinstance(stored.module, models.TransformerInTransformer):
        arrays = tnt.state_dict(stored.params, stored.module)
    if len(pp.mean) != 3:
        args["in_chans"] = len(pp.mean)
    pretrained = {
        "input_size": [len(pp.mean), *pp.size],
        "fixed_input_size": is_vit or is_tnt,
        "interpolation": pp.filter,
        "crop_pct": pp.crop_fraction,
        "crop_mode": "squash" if pp.squash else "center",
        "mean": pp.mean,
        "std": pp.std,
        "num_classes": stored.module.num_classes,
        "first_conv": names.get("words/conv") or vit_arrays.first_convolution(names),
        "classifier": [head, "head_dist"] if "dist_token" in arrays else head,
    }
    config: dict[str, Any] = {
        "architecture": name,
        "num_classes": stored.module.num_classes,
        "model_args": args,
        "pretrained_cfg": pretrained,
        "vit_jax": {"problem": weights.problem, **pp.pixel_options._asdict()},  # timm ignores it.
        **({"label_names": weights.labels} if weights.labels else {}),
    }
    in_timm = (tnt if is_tnt else layout).read_timm(arrays, config, {})
    fidelity.require_close_numerics(weights, in_timm.module, "timm", "--format=onnx")
    fidelity.require_pillow_filter(weights, "timm")
    warnings += fidelity.usage_warnings(weights)
    pretrained["description"] = " ".join(["Exported by vit_jax.", *warnings])

    path.mkdir(exist_ok=True)
    write_json(path / FILES[0], config)
    metadata = seen_files.safetensors_metadata(weights.seen)
    (path / FILES[1]).write_bytes(safetensors.numpy.save(arrays, metadata))
    return warnings


def _architecture(module: models.Classifier) -> tuple[str, dict[str, Any], Names]:
    """Returns timm's name for the architecture, its `model_args`, and its names for the layers."""
    if isinstance(module, models.VisionTransformer):
        name, args = timm_vit.choose_architecture(module)
        return name, args, layout.architecture_of({"architecture": name, "model_args": args})[1]
    if isinstance(module, models.ResNet):
        name = _closest_variant(module, "resne", ("bottleneck", "groups", "width", "inner_width"))
        return name, {"layers": module.depths}, layout.RESNET_NAMES
    if isinstance(module, models.TransformerInTransformer):
        return *tnt.timm_architecture(module), tnt.NAMES
    if isinstance(module, models.TokensToTokenViT):
        raise cannot_hold("T2T-ViT")
    if isinstance(module, models.MlpMixer):
        raise cannot_hold("MLP-Mixer")
    if module.version == 1:
        raise cannot_hold("PVT v1")
    args = {theirs: getattr(module, ours) for theirs, ours in layout.PVT_ARGS.items()}
    pairs = zip(module.widths, module.mlp_ratios, strict=True)
    args["mlp_ratios"] = [ratio(round(width * times), width) for width, times in pairs]
    return _closest_variant(module, "pvt_v2", ()), args, layout.PVT_NAMES


def _closest_variant(module: models.Classifier, prefix: str, required: tuple[str, ...]) -> str:
    """Returns the variant in timm that shares most fields, including all the `required` ones."""
    fields = models.fields_of(module)
    shared = {
        name: {field for field, value in fields.items() if getattr(variant, field) == value}
        for name, variant in models.VARIANTS.items()
        if name in layout.PYRAMIDS and name.startswith(prefix)
    }
    if not (usable := [name for name in shared if shared[name] >= set(required)]):
        raise cannot_hold("a ResNet of these widths")
    return max(usable, key=lambda name: len(shared[name]))
