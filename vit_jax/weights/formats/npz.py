"""Reads the `.npz` files of Google's vision_transformer and big_vision repositories, and ours."""

import dataclasses
import logging
import math
import re
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from vit_jax import models
from vit_jax.config.preprocessing import BIG_VISION, GOOGLE_VIT
from vit_jax.errors import DamagedFileError, UserError
from vit_jax.io.files import json_object
from vit_jax.models.params.tree import Params, Shape, nest, param_shapes
from vit_jax.weights import strict
from vit_jax.weights.description import problem_of, require_known_format, weights_from_json
from vit_jax.weights.reader import Arrays, Config, Fields, OpenedSource
from vit_jax.weights.strict import StoredArray
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

# An export describes its model after this, in the zip comment, where other loaders never look.
COMMENT_PREFIX = b"vit_jax "

_WRAPPERS = ("params/", "opt/target/")
_TABLE = "Transformer/posembed_input/pos_embedding"
_TABLE_KEYS = (_TABLE, "pos_embedding", "Transformer/pos_embedding")
_SCANNED = "Transformer/encoderblock/"  # big_vision may stack all the blocks' arrays under this.
_BLOCK_NAME = "Transformer/encoderblock_{block}"
_BLOCK = r"Transformer/encoderblock(_\d+)?/"
# Most of Google's files are older than linen, and number a block's layers differently.
_PRE_LINEN = {
    "/MultiHeadDotProductAttention_0/": "/MultiHeadDotProductAttention_1/",
    "/LayerNorm_1/": "/LayerNorm_2/",
    "/MlpBlock_0/": "/MlpBlock_3/",
}


def knows(opened: OpenedSource) -> bool:
    """Returns whether the source is an `.npz` file."""
    return opened.is_file and opened.path.suffix.lower() == ".npz"


def read(opened: OpenedSource, overrides: Fields) -> Weights:
    """Works out the architecture from the arrays' names and shapes, and loads them strictly."""
    arrays, is_wrapped = read_arrays(opened.path)
    if description := _read_description(opened.path):
        return _read_exported(arrays, description, overrides)
    layout = _Layout(arrays)
    module = models.with_fields(_infer_module(arrays, layout, overrides), **overrides)
    params = strict.take_params(arrays, param_shapes(module), partial(layout.locate, module))
    strict.refuse_lost_last_block(module, "num_layers", overrides, _BLOCK_NAME)
    strict.refuse_lost_last_block(module, "resnet_layers", overrides, "block{stage}/unit{unit}")
    big_vision = not layout.pre_linen and (is_wrapped or layout.scanned or layout.table != _TABLE)
    authors = BIG_VISION if big_vision else GOOGLE_VIT
    return Weights(module, params, dataclasses.replace(authors, size=module.image_size))


def read_tree(path: Path) -> Params:
    """Returns the file's arrays as they are, nested under linen's names."""
    arrays, _ = read_arrays(path)
    if _Layout(arrays).pre_linen:
        for linen, old in _PRE_LINEN.items():
            arrays = {key.replace(old, linen): array for key, array in arrays.items()}
    return nest(arrays)


def published_name(name: str) -> str:
    """Returns a parameter's name in Google's files from before linen."""
    for linen, old in _PRE_LINEN.items():
        name = name.replace(linen, old)
    return name


def _read_description(path: Path) -> dict[str, Any] | None:
    """Returns what our export recorded of its model, or None for any other file."""
    with zipfile.ZipFile(path) as archive:
        comment = archive.comment
    if not comment.startswith(COMMENT_PREFIX):
        return None
    try:
        description = json_object(comment.removeprefix(COMMENT_PREFIX))
    except ValueError as error:
        raise DamagedFileError(path, error) from error
    require_known_format(description, path)
    return description


def _read_exported(arrays: Arrays, description: Config, overrides: Fields) -> Weights:
    stored, preprocessing, labels = weights_from_json(description)
    module = models.with_fields(stored, **overrides)
    if module.position_embedding != "learned":  # The table is there for other loaders.
        arrays = {key: array for key, array in arrays.items() if key != _TABLE}
    params = strict.take_params(
        arrays, param_shapes(module), lambda name, shape: StoredArray(published_name(name), shape)
    )
    return Weights(module, params, preprocessing, labels, problem_of(description))


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], bool]:
    """Returns the parameters, and whether they were wrapped in a training state."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            names = archive.files
            wrapper = next((w for w in _WRAPPERS if any(n.startswith(w) for n in names)), "")
            arrays = {n.removeprefix(wrapper): archive[n] for n in names if n.startswith(wrapper)}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise DamagedFileError(path, error) from error
    for key, array in arrays.items():
        if array.dtype == np.dtype("V2"):  # How NumPy saves bfloat16.
            arrays[key] = array.view(ml_dtypes.bfloat16)
        if re.search(r"(^|/)gn(_root|_proj|\d)/", key):  # Old files keep axes of length one.
            arrays[key] = arrays[key].squeeze()
    return arrays, bool(wrapper)


class _Layout:
    """Which of the published conventions a file follows."""

    def __init__(self, arrays: Arrays) -> None:
        old_names = sum(name in key for key in arrays for name in _PRE_LINEN.values())
        self.pre_linen = old_names > sum(name in key for key in arrays for name in _PRE_LINEN)
        self.scanned = any(key.startswith(_SCANNED) for key in arrays)
        self.table = next((key for key in _TABLE_KEYS if key in arrays), None)
        self.slots = strict.shape_of(arrays, self.table, 3)[1] if self.table else 0
        # Google's position tables have a slot for the class token, and big_vision's don't.
        self.class_slot = self.slots > 1 and math.isqrt(self.slots - 1) ** 2 == self.slots - 1

    def locate(self, module: Any, name: str, shape: Shape) -> StoredArray:
        """Returns where the file keeps one of the module's parameters."""
        if name == _TABLE and self.table not in (None, _TABLE) and not self.class_slot:
            # big_vision adds no position to the class token, which is a slot of zeros here.
            added = int(module.classifier.startswith("token"))
            return StoredArray(
                self.table or name,
                (1, shape[1] - added, shape[2]),
                lambda table: np.pad(table, ((0, 0), (added, 0), (0, 0))),
            )
        if name == _TABLE:
            return StoredArray(self.table or name, shape)
        if self.pre_linen:
            name = published_name(name)
        if self.scanned and (block := re.match(r"Transformer/encoderblock_(\d+)/(.*)", name)):
            index = int(block[1])
            return StoredArray(_SCANNED + block[2], (module.num_layers, *shape), lambda x: x[index])
        return StoredArray(name, shape)


def _infer_module(arrays: Arrays, layout: _Layout, overrides: Fields) -> Any:
    if not any(key.startswith("Transformer/") for key in arrays):
        raise UserError("it does not hold a ViT, for no array's name starts with Transformer/.")
    rows, columns, _, _ = strict.shape_of(arrays, "embedding/kernel", 4)
    has_token = "cls" in arrays or layout.class_slot
    if layout.scanned:
        num_layers = strict.common_size(arrays, _SCANNED + ".*", 0)
    else:
        num_layers = strict.highest_index(arrays, r"Transformer/encoderblock_(\d+)/") + 1

    if not has_token and "classifier" not in overrides:
        _LOG.info("The file has no class token, so mean pooling is assumed.")
    # Only big_vision's mean-pooled models are published with no table, so others have lost it.
    sincos = not (layout.table or has_token or layout.pre_linen)
    if sincos and "position_embedding" not in overrides:
        _LOG.info("The file has no position table, so big_vision's sincos2d is assumed.")

    resnet = _resnet_fields(arrays)
    first_kernel = "conv_root/kernel" if resnet else "embedding/kernel"
    pre_logits = strict.output_width(arrays, "pre_logits/bias", "pre_logits/kernel", 1)
    module = models.VisionTransformer(
        patch_size=(rows, columns),
        hidden_size=strict.common_size(arrays, r"Transformer/.*[nN]orm.*", -1),
        num_layers=num_layers,
        mlp_dim=strict.common_size(arrays, _BLOCK + r"MlpBlock_\d/Dense_0/.*", -1),
        num_heads=strict.common_size(arrays, _BLOCK + r".*/(query|key|value)/.*", -2),
        num_classes=strict.output_width(arrays, "head/bias", "head/kernel", 1),
        classifier="token" if has_token else "gap",
        position_embedding="sincos2d" if sincos else "learned",
        representation_size=pre_logits or None,
        in_channels=strict.input_channels(arrays, first_kernel, 2),
        **resnet,
    )
    if not layout.table:
        return models.with_fields(module, image_size=224)
    side = strict.square_side(layout.table, layout.slots - layout.class_slot)
    height = side * module.strides[0]
    return models.with_fields(module, image_size=(height, height // rows * columns))


def _resnet_fields(arrays: Arrays) -> dict[str, Any]:
    if not any(key.startswith(("conv_root/", "gn_root/")) for key in arrays):
        return {}
    stages = range(1, strict.highest_index(arrays, r"block(\d+)/") + 1)
    units = [strict.highest_index(arrays, rf"block{n}/unit(\d+)/", default=1) for n in stages]
    width = strict.common_size(arrays, r"(conv|gn)_root/.*", -1)
    return {"resnet_layers": tuple(units), "resnet_width_factor": width / 64}
