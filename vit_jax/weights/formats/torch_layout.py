"""How PyTorch names and shapes the parameters of a linen module."""

import collections
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from vit_jax import models
from vit_jax.models.params.tree import STATISTICS, Params, Shape, flatten
from vit_jax.weights import strict
from vit_jax.weights.strict import Arrays, Stored

# From our name for a layer to a file's. `{block}` counts from 0, `{stage}` from 1 and `{level}`
# is the stage counted from 0. A name that ends in `[i/n]` is part i of n fused layers.
# A single parameter may have a name of its own.
Names = Mapping[str, str]

_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
_LEAVES |= {"mean": "running_mean", "var": "running_var"}


def block_names(
    ours: str,
    theirs: str,
    *,
    norms: tuple[str, str],
    attention: Names,
    mlp: Names,
    scales: tuple[str, ...] = (),
) -> dict[str, str]:
    """The names inside an encoder block, which is called `ours` here and `theirs` in the file.

    `scales` are the whole names of LayerScale's arrays.
    """
    inner = {"LayerNorm_0": norms[0], "LayerNorm_1": norms[1]}
    inner |= {f"LayerScale_{index}/gamma": stored for index, stored in enumerate(scales)}
    for name, stored in attention.items():
        scope = "" if name.startswith("reduction") else "MultiHeadDotProductAttention_0/"
        inner[scope + name] = stored
    inner |= {f"MlpBlock_0/{name}": stored for name, stored in mlp.items()}
    return {f"{ours}/{name}": f"{theirs}.{stored}" for name, stored in inner.items()}


def take_params(arrays: Arrays, module: models.Classifier, names: Names) -> Params:
    """Loads a state dict strictly."""
    return strict.take_params(arrays, module, functools.partial(stored_as, names=names))


def stored_as(name: str, shape: Shape, names: Names) -> Stored:
    """Where a file with these names keeps a parameter."""
    return _stored(_named(name, shape, names))


def state_dict(params: Params, names: Names) -> dict[str, np.ndarray]:
    """The inverse of `take_params`."""
    parts: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for name, array in flatten(params).items():
        place = _named(name, array.shape, names)
        ours = np.reshape(array, [place.shape[axis] for axis in place.axes])
        parts[place.key][place.part] = ours.transpose(np.argsort(place.axes))
    return {
        key: np.ascontiguousarray(np.concatenate([fused[n] for n in sorted(fused)]))
        for key, fused in parts.items()
    }


def locate(name: str, shape: Shape, rename: Callable[[str], str]) -> Stored:
    """Where torch keeps a parameter. `rename` gives the file's name for one of our layers."""
    return _stored(_place(name, shape, rename))


class _Place(NamedTuple):
    """A parameter is `part` of the `parts` in torch's array `key`. `axes` put it in our order."""

    key: str
    shape: Shape
    axes: Shape
    part: int = 0
    parts: int = 1


def _stored(place: _Place) -> Stored:
    key, (outputs, *inputs), axes, part, parts = place
    return Stored(
        key, (parts * outputs, *inputs), lambda array: np.split(array, parts)[part].transpose(axes)
    )


def _named(name: str, shape: Shape, names: Names) -> _Place:
    if name.endswith("/bias") and (own := renamed(name, names)) != name:
        return _Place(own, (math.prod(shape),), (0,))
    return _place(name, shape, functools.partial(renamed, names=names))


def _place(name: str, shape: Shape, rename: Callable[[str], str]) -> _Place:
    layer, _, leaf = name.removeprefix(f"{STATISTICS}/").rpartition("/")
    if leaf not in _LEAVES:  # A class token or a position table.
        return _Place(rename(name), shape, tuple(range(len(shape))))
    stored, part, parts = rename(layer), 0, 1
    if fused := re.fullmatch(r"(.*)\[(\d)/(\d)]", stored):
        stored, part, parts = fused[1], int(fused[2]), int(fused[3])

    key = f"{stored}.{_LEAVES[leaf]}"
    if leaf != "kernel":
        return _Place(key, (math.prod(shape),), (0,), part, parts)
    if len(shape) == 4:
        return _Place(key, (shape[3], shape[2], *shape[:2]), (2, 3, 1, 0), part, parts)
    split = 2 if layer.endswith("/out") else 1
    return _Place(key, (math.prod(shape[split:]), math.prod(shape[:split])), (1, 0), part, parts)


def renamed(name: str, names: Names) -> str:
    """A file's name for one of our layers."""
    numbers: dict[str, int] = {}
    if stage := re.match(r"stage(\d)", name):
        numbers |= {"stage": int(stage[1]), "level": int(stage[1]) - 1}
    if block := re.search(r"block_?(\d+)", name):
        numbers["block"] = int(block[1])
    general = re.sub(r"(block_?)\d+", r"\1{block}", re.sub(r"^stage\d", "stage{stage}", name))
    # A layer that the format lacks keeps our name, and is then reported as missing.
    return names.get(name, names.get(general, name)).format(**numbers)
