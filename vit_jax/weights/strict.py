"""Matching a file's arrays to a module's parameters, with nothing missing and nothing left over."""

import collections
import dataclasses
import logging
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError, abridged
from vit_jax.models.params.tree import Params, Shape, nest, param_shapes
from vit_jax.models.variants import BUILT_IN

_LOG = logging.getLogger(__name__)

Arrays = Mapping[str, np.ndarray]

_UNUSED = ".num_batches_tracked"  # torch counts BatchNorm's updates.


@dataclasses.dataclass(frozen=True)
class Stored:
    """Where a file keeps one parameter: the array's name and shape, and how to convert it."""

    key: str
    shape: Shape
    convert: Callable[[np.ndarray], np.ndarray] = lambda array: array


def take_params(
    arrays: Arrays, module: models.Network, locate: Callable[[str, Shape], Stored]
) -> Params:
    """Returns the module's parameters in float32. Errors use the file's own array names."""
    return take_shapes(arrays, param_shapes(module), locate)


def take_shapes(
    arrays: Arrays, shapes: Mapping[str, Shape], locate: Callable[[str, Shape], Stored]
) -> Params:
    """`take_params`, for any parameters."""
    plan = {name: locate(name, shape) for name, shape in shapes.items()}
    expected = {stored.key: stored.shape for stored in plan.values()}
    faults = {
        "missing": [key for key in expected if key not in arrays],
        "extra": [key for key in arrays if key not in expected and not key.endswith(_UNUSED)],
        "misshapen": [
            f"{key} (is {arrays[key].shape}, should be {shape})"
            for key, shape in expected.items()
            if key in arrays and arrays[key].shape != shape
        ],
    }
    _refuse(faults)
    flat = {
        name: np.ascontiguousarray(stored.convert(arrays[stored.key]), np.float32)
        for name, stored in plan.items()
    }
    _refuse({"not finite": [plan[name].key for name in flat if not np.isfinite(flat[name]).all()]})
    return nest({name: array.reshape(shapes[name]) for name, array in flat.items()})


def _refuse(faults: Mapping[str, list[str]]) -> None:
    found = [f"{fault}: {abridged(keys)}" for fault, keys in faults.items() if keys]
    if found:
        raise UserError(f"its arrays do not fit the model ({'; '.join(found)}).")


def shape_of(arrays: Arrays, key: str, ndim: int) -> Shape:
    """The shape of an array that the architecture is worked out from."""
    if key not in arrays:
        _refuse({"missing": [key]})
    if arrays[key].ndim != ndim:
        _refuse({"misshapen": [f"{key} (is {arrays[key].shape}, should have {ndim} axes)"]})
    return arrays[key].shape


def require_shape(arrays: Arrays, key: str, shape: Shape) -> None:
    """For an array that a reader converts before `take_params` sees it."""
    if shape_of(arrays, key, len(shape)) != shape:
        _refuse({"misshapen": [f"{key} (is {arrays[key].shape}, should be {shape})"]})


def usual_size(arrays: Arrays, pattern: str, axis: int) -> int:
    """The commonest length of an axis among arrays whose names match; a bad one is outvoted."""
    matching = (array for key, array in arrays.items() if re.fullmatch(pattern, key))
    sizes = collections.Counter(x.shape[axis] for x in matching if -x.ndim <= axis < x.ndim)
    if not sizes:
        raise UserError(f"it has no array with a name like {pattern}.")
    return int(sizes.most_common(1)[0][0])


def highest_index(arrays: Arrays, pattern: str, default: int = 0) -> int:
    """The largest number that `pattern`'s group captures at the start of an array's name."""
    return max((int(m[1]) for key in arrays if (m := re.match(pattern, key))), default=default)


def outputs_of(arrays: Arrays, bias: str, kernel: str, axis: int) -> int:
    """The width of an optional dense layer, or 0 if the file has neither of its arrays."""
    if bias in arrays:
        return shape_of(arrays, bias, 1)[0]
    return shape_of(arrays, kernel, 2)[axis] if kernel in arrays else 0


def inputs_of(arrays: Arrays, kernel: str, axis: int) -> int:
    """The channels that the first convolution reads. `take_params` names one that is lost."""
    return arrays[kernel].shape[axis] if kernel in arrays and arrays[kernel].ndim == 4 else 3


def square_side(key: str, patches: int) -> int:
    """The side of the grid that a position table covers."""
    if patches < 1 or math.isqrt(patches) ** 2 != patches:
        raise UserError(f"{key} has {patches} patch positions, which is not a square grid.")
    return math.isqrt(patches)


def refuse_lost_last_block(
    module: models.Classifier,
    field: str,
    overrides: Mapping[str, Any],
    block_name: Callable[[int, int], str],
) -> None:
    """Refuses a published architecture that is one block short, and warns of other odd depths.

    A file with no config shows a lost block as a gap in its numbering, unless it was the last.
    `field` holds the depth of each stage, and `block_name` gives the file's name for a block.
    """

    def depths_of(module: models.Classifier) -> Shape:
        value = getattr(module, field) or ()
        return value if isinstance(value, tuple) else (value,)

    depths = depths_of(module)
    family = (x for x in map(models.get_model, BUILT_IN) if type(x) is type(module))
    published = {depths_of(variant) for variant in family if _widths(variant) == _widths(module)}
    if field in overrides or not published or depths in published:
        return
    setting = f"{field}={getattr(module, field)}"
    for stage, depth in enumerate(depths):
        if (*depths[:stage], depth + 1, *depths[stage + 1 :]) in published:
            raise UserError(
                f"{block_name(stage, depth)} is missing, and the published models of this width "
                f"have it; if that is meant, load it with {setting}."
            )
    _LOG.warning("No published model of this width has %s; has the file lost blocks?", setting)


def _widths(module: models.Classifier) -> Shape:
    if isinstance(module, models.VisionTransformer):
        return module.hidden_size, module.mlp_dim
    return module.widths
