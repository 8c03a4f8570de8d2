"""Writes Google's `.npz` layout, which vision_transformer, timm and most ports of ViT read."""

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
from vit_jax.weights.description import weights_to_json
from vit_jax.weights.formats.npz import COMMENT_PREFIX, published_name
from vit_jax.weights.weights import Weights, flatten

_MAX_COMMENT_BYTES = 2**16 - 1
# The fields that may have any value. Others must have their defaults, or one of `_CHOICES`.
_FREE = fidelity.ALWAYS_EXPORTABLE | {
    *("patch_size", "hidden_size", "num_layers", "mlp_dim", "num_heads", "representation_size"),
    *("resnet_layers", "resnet_width_factor", "resnet_numerics", "image_size", "norm_eps"),
    "merge_blocks",
}
_CHOICES = {
    "classifier": ("token", "gap", "unpooled", "token_unpooled"),
    "position_embedding": ("learned", "sincos2d", "none"),
    "gelu": ("tanh", "exact"),
}


def write(weights: Weights, path: Path) -> list[str]:
    """Writes the file, and returns warnings. Its zip comment lets us load the model unchanged."""
    fidelity.require_builtin_model(weights, "npz")
    module = weights.module
    if not isinstance(module, models.VisionTransformer) or module.stem_widths:
        raise UserError(
            "Google's npz layout holds ViT and its ResNet hybrids, and not PVT, ResNet, Mixer or "
            "a convolutional stem; use the onnx format, or timm for PVTv2 and ResNet."
        )
    if others := _unsupported_fields(module):
        raise UserError(
            f"Google's npz layout can't hold a ViT with {', '.join(others)}; try timm or onnx."
        )
    stored, warnings = fidelity.with_position_table(weights)
    reader, remedy = "A loader other than vit_jax", "--format=timm or --format=onnx"
    fidelity.require_close_numerics(weights, models.VARIANTS["ViT-B_16"], reader, remedy)
    warnings += _input_warnings(weights) + fidelity.usage_warnings(weights)

    comment = COMMENT_PREFIX + json.dumps(weights_to_json(weights)).encode()
    if len(comment) > _MAX_COMMENT_BYTES:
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
        archive.comment = comment
    return warnings


def _unsupported_fields(module: models.VisionTransformer) -> list[str]:
    allowed: dict[str, tuple] = {x.name: (x.default,) for x in dataclasses.fields(module)}
    allowed |= _CHOICES | {"class_token": (None, module.classifier.startswith("token"))}
    fields = models.fields_of(module).items()
    return [f"{name}={x}" for name, x in fields if name not in _FREE and x not in allowed[name]]


def _input_warnings(weights: Weights) -> list[str]:
    """Warns if the images are not squares in [-1, 1], which other loaders assume."""
    pp, warnings = weights.preprocessing, []
    if {*pp.mean, *pp.std} != {*GOOGLE_VIT.mean, *GOOGLE_VIT.std}:
        warnings.append(
            f"Tell other loaders that pixels have the mean {pp.mean} and the deviation {pp.std}; "
            "they assume 0.5 for both."
        )
    if pp.size[0] != pp.size[1]:
        warnings.append(
            f"Give other loaders the size {pp.size[0]}x{pp.size[1]}; they resize a position table "
            "as if it were square."
        )
    return warnings
