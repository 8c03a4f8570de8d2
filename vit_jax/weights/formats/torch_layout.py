"""Converts between a linen module's parameters and a PyTorch state dict's names and shapes."""

import collections
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from vit_jax import models
from vit_jax.models.params.tree import STATISTICS, Params, Shape, flatten, param_shapes
from vit_jax.weights import strict
from vit_jax.weights.reader import Arrays
from vit_jax.weights.strict import StoredArray

# Maps our name for a layer, or for a single parameter, to a file's. `{block}` counts from 0,
# `{stage}` from 1, and `{level}` is the stage counted from 0. A file's name that ends in `[i/n]`
# means part i of n fused layers.
Names = Mapping[str, str]

# The names inside a block that timm uses, as do most authors' repositories.
ATTENTION = {
    "query": "attn.qkv[0/3]",
    "key": "attn.qkv[1/3]",
    "value": "attn.qkv[2/3]",
    "out": "attn.proj",
}
MLP = {"Dense_0": "mlp.fc1", "Dense_1": "mlp.fc2"}

_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
_LEAVES |= {"mean": "running_mean", "var": "running_var"}


def block_names(
    ours: str,
    theirs: str,
    *,
    norms: tuple[str, str] = ("norm1", "norm2"),
    attention: Names = ATTENTION,
    mlp: Names = MLP,
    scales: tuple[str, ...] = (),
) -> dict[str, str]:
    """Returns the names in an encoder block that is called `ours` here and `theirs` in the file.

    `scales` are the file's names for the two arrays of LayerScale.
    """
    inner = {"LayerNorm_0": norms[0], "LayerNorm_1": norms[1]}
    inner |= {f"LayerScale_{index}/gamma": stored for index, stored in enumerate(scales)}
    for name, stored in attention.items():
        scope = "" if name.startswith("reduction") else "MultiHeadDotProductAttention_0/"
        inner[scope + name] = stored
    inner |= {f"MlpBlock_0/{name}": stored for name, stored in mlp.items()}
    return {f"{ours}/{name}": f"{theirs}.{stored}" for name, stored in inner.items()}


def take_params(arrays: Arrays, module: models.Classifier, names: Names) -> Params:
    """Returns a module's parameters from a state dict, which must have exactly those."""
    return strict.take_params(arrays, param_shapes(module), functools.partial(locate, names=names))


def state_dict(params: Params, names: Names) -> dict[str, np.ndarray]:
    """Returns the state dict that `take_params` would read these parameters from."""
    parts: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for name, array in flatten(params).items():
        place = _place(name, array.shape, lambda layer: _rename(layer, names))
        ours = np.reshape(array, [place.shape[axis] for axis in place.axes])
        parts[place.key][place.part] = ours.transpose(np.argsort(place.axes))
    return {
        key: np.ascontiguousarray(np.concatenate([fused[n] for n in sorted(fused)]))
        for key, fused in parts.items()
    }


def locate(name: str, shape: Shape, names: Names) -> StoredArray:
    """Returns where a state dict with these `names` keeps one of a classifier's parameters."""
    return _stored(_place(name, shape, lambda layer: _rename(layer, names)))


def locate_dense(name: str, shape: Shape, backbone: Names, head: Mapping[str, Any]) -> StoredArray:
    """Returns where a state dict keeps one of a dense model's parameters.

    `head` maps patterns of our names to replacements, as for `re.sub`. The first match counts.
    """

    def rename(layer: str) -> str:
        if layer.startswith("backbone/"):
            return "backbone." + _rename(layer.removeprefix("backbone/"), backbone)
        pattern = next((pattern for pattern in head if re.fullmatch(pattern, layer)), None)
        return re.sub(pattern, head[pattern], layer) if pattern else layer

    stored = _stored(_place(name, shape, rename))
    if name == "projection/kernel":  # DETR's input projection is a 1x1 convolution in torch.
        return StoredArray(stored.key, (*stored.shape, 1, 1), lambda kernel: kernel[..., 0, 0].T)
    return stored


class _Place(NamedTuple):
    """A parameter is `part` of the `parts` in torch's array `key`. `axes` put it in our order."""

    key: str
    shape: Shape
    axes: Shape
    part: int = 0
    parts: int = 1


def _stored(place: _Place) -> StoredArray:
    key, (outputs, *inputs), axes, part, parts = place
    return StoredArray(
        key, (parts * outputs, *inputs), lambda array: np.split(array, parts)[part].transpose(axes)
    )


def _place(name: str, shape: Shape, rename: Callable[[str], str]) -> _Place:
    """Works out torch's name and shape for a parameter.

    `rename` gives torch's name for one of ours. A name that it doesn't know keeps its slashes.
    """
    layer, _, leaf = name.removeprefix(f"{STATISTICS}/").rpartition("/")
    if leaf not in _LEAVES:  # A class token or a position table.
        return _Place(rename(name), shape, tuple(range(len(shape))))
    if leaf == "bias" and "/" not in rename(name):  # It has a name of its own, such as `q_bias`.
        return _Place(rename(name), (math.prod(shape),), (0,))
    stored, part, parts = rename(layer), 0, 1
    if fused := re.fullmatch(r"(.*)\[(\d)/(\d)]", stored):
        stored, part, parts = fused[1], int(fused[2]), int(fused[3])

    key = f"{stored}.{_LEAVES[leaf]}"
    if leaf != "kernel":
        return _Place(key, (math.prod(shape),), (0,), part, parts)
    if len(shape) == 4:
        return _Place(key, (shape[3], shape[2], *shape[:2]), (2, 3, 1, 0), part, parts)
    split = 2 if layer.endswith("/out") else 1  # Attention's last kernel is (heads, size, width).
    return _Place(key, (math.prod(shape[split:]), math.prod(shape[:split])), (1, 0), part, parts)


def _rename(name: str, names: Names) -> str:
    """Returns a file's name for a layer. One that `names` lacks keeps ours."""
    numbers: dict[str, int] = {}
    if stage := re.match(r"stage(\d)", name):
        numbers |= {"stage": int(stage[1]), "level": int(stage[1]) - 1}
    if block := re.search(r"block_?(\d+)", name):
        numbers["block"] = int(block[1])
    template = re.sub(r"(block_?)\d+", r"\1{block}", re.sub(r"^stage\d", "stage{stage}", name))
    return names.get(name, names.get(template, name)).format(**numbers)
