"""Google's `.npz` layout, which upstream, timm and most ports of ViT read."""

import dataclasses
import json
import zipfile
from pathlib import Path

import numpy as np

from vit_jax import models
from vit_jax.config.preprocessing import GOOGLE_VIT
from vit_jax.errors import UserError
from vit_jax.export import fidelity
from vit_jax.weights import seen_files
from vit_jax.weights.description import describe
from vit_jax.weights.formats.npz import COMMENT_PREFIX, published_name
from vit_jax.weights.weights import Weights, flatten

_LONGEST_COMMENT = 2**16 - 1
# The fields that the layout holds at any value, or that are checked. Others need their defaults.
_FREE = {
    *("patch_size", "hidden_size", "num_layers", "mlp_dim", "num_heads", "num_classes"),
    *("representation_size", "resnet_layers", "resnet_width_factor", "resnet_numerics"),
    *("image_size", "in_channels", "position_resize", "norm_eps", "head_bias_init"),
    *("dropout_rate", "attention_dropout_rate", "drop_path_rate", "patch_drop_rate"),
    *("precision", "remat", "scan_layers", "merge_blocks"),
}
_CHOICES = {
    "classifier": ("token", "gap", "unpooled", "token_unpooled"),
    "position_embedding": ("learned", "sincos2d", "none"),
    "gelu": ("tanh", "exact"),
}


def write(weights: Weights, path: Path) -> list[str]:
    """The zip comment holds what the layout can't, so this project reads it back unchanged."""
    fidelity.require_stock(weights, "npz")
    module = weights.module
    if not isinstance(module, models.VisionTransformer) or module.stem_widths:
        raise UserError(
            "Google's npz layout holds ViT and its ResNet hybrids, and not PVT, ResNet or a "
            "convolutional stem; use the onnx format, or timm for PVTv2 and ResNet."
        )
    if others := _beyond_the_layout(module):
        raise UserError(
            f"Google's npz layout can't hold a ViT with {', '.join(others)}; use timm or onnx."
        )
    stored, differences = fidelity.with_stored_table(weights)
    reader, remedy = "A loader other than vit_jax", "--format=timm or --format=onnx"
    fidelity.require_close_numerics(weights, models.VARIANTS["ViT-B_16"], reader, remedy)
    differences += _unusual_input(weights) + fidelity.left_to_the_reader(weights)

    description = describe(weights)
    if len(_comment(description)) > _LONGEST_COMMENT:
        raise UserError(
            "The class names take more than the 64 KB that an npz file has for them. Use "
            "--format=timm or --format=onnx, which keep them."
        )
    arrays = {published_name(name): np.asarray(x) for name, x in flatten(stored.params).items()}
    with path.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **arrays)
    with zipfile.ZipFile(path, "a") as archive:
        if weights.seen:
            seen_files.add_to_npz(archive, weights.seen)
        archive.comment = _comment(description)
    return differences


def _beyond_the_layout(module: models.VisionTransformer) -> list[str]:
    held: dict[str, tuple] = {x.name: (x.default,) for x in dataclasses.fields(module)} | _CHOICES
    held["class_token"] = (None, module.classifier.startswith("token"))
    fields = models.fields_of(module).items()
    return [f"{name}={x}" for name, x in fields if name not in _FREE and x not in held[name]]


def _comment(description: dict) -> bytes:
    return COMMENT_PREFIX + json.dumps(description).encode()


def _unusual_input(weights: Weights) -> list[str]:
    """Other loaders assume Google's square images and pixels in [-1, 1]."""
    pp, differences = weights.preprocessing, []
    if {*pp.mean, *pp.std} != {*GOOGLE_VIT.mean, *GOOGLE_VIT.std}:
        differences.append(
            f"Tell other loaders that pixels have the mean {pp.mean} and the deviation {pp.std}; "
            "they assume 0.5 for both."
        )
    if pp.size[0] != pp.size[1]:
        differences.append(
            f"Give other loaders the size {pp.size[0]}x{pp.size[1]}; they resize a position table "
            "as if it were square."
        )
    return differences
