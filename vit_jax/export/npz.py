"""Google's `.npz` layout, which upstream, timm and most ports of ViT read."""

import json
import zipfile
from pathlib import Path

import numpy as np

from vit_jax import models
from vit_jax.checkpoints.description import describe
from vit_jax.checkpoints.npz import COMMENT_PREFIX, published_name
from vit_jax.checkpoints.weights import Weights, flatten
from vit_jax.config.preprocessing import GOOGLE_VIT
from vit_jax.errors import UserError
from vit_jax.export import fidelity

_LONGEST_COMMENT = 2**16 - 1


def write(weights: Weights, path: Path) -> list[str]:
    """The zip comment holds what the layout can't, so this project reads it back unchanged."""
    fidelity.require_stock(weights, "npz")
    module = weights.module
    if not isinstance(module, models.VisionTransformer) or module.stem_widths:
        raise UserError(
            "Google's npz layout holds ViT and its ResNet hybrids, and not PVT, ResNet or a "
            "convolutional stem; use the onnx format, or timm for PVTv2 and ResNet."
        )
    stored, differences = fidelity.with_stored_table(weights)
    reader = "A loader other than vit_jax"
    differences += fidelity.changed_numerics(weights, models.VARIANTS["ViT-B_16"], reader)
    differences += _unusual_input(weights) + fidelity.left_to_the_reader(weights)

    description = describe(weights)
    if len(_comment(description)) > _LONGEST_COMMENT:
        description["labels"] = None
        differences.append(
            "The class names take more than the 64 KB that an npz file has for them, so they are "
            "left out; the timm and onnx formats keep them."
        )
    arrays = {published_name(name): np.asarray(x) for name, x in flatten(stored.params).items()}
    with path.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **arrays)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = _comment(description)
    return differences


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
