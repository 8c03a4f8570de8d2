"""Matches a file's arrays to a module's parameters exactly, and reads sizes from their shapes."""

import collections
import dataclasses
import logging
import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError, abridged
from vit_jax.models.params.tree import Params, Shape, nest
from vit_jax.models.variants import BUILT_IN
from vit_jax.weights.reader import Arrays, Fields

_LOG = logging.getLogger(__name__)

_UNUSED = ".num_batches_tracked"  # torch counts BatchNorm's updates.


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """Where a file keeps one parameter: the array's name and shape, and how to convert it."""

    key: str
    shape: Shape
    convert: Callable[[np.ndarray], np.ndarray] = lambda array: array


def take_params(
    arrays: Arrays, shapes: Mapping[str, Shape], locate: Callable[[str, Shape], StoredArray]
) -> Params:
    """Returns the parameters that have these `shapes`, nested and in float32.

    `locate` says where the file keeps each one. Any missing, extra, misshapen or non-finite array
    is an error, which names the array as the file does.
    """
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
    """Returns the shape of an array, which must be present and have `ndim` axes."""
    if key not in arrays:
        _refuse({"missing": [key]})
    if arrays[key].ndim != ndim:
        _refuse({"misshapen": [f"{key} (is {arrays[key].shape}, should have {ndim} axes)"]})
    return arrays[key].shape


def require_shape(arrays: Arrays, key: str, shape: Shape) -> None:
    """Checks the shape of an array that a reader converts before `take_params` sees it."""
    if shape_of(arrays, key, len(shape)) != shape:
        _refuse({"misshapen": [f"{key} (is {arrays[key].shape}, should be {shape})"]})


def common_size(arrays: Arrays, pattern: str, axis: int) -> int:
    """Returns the commonest length of an axis among the arrays whose names match `pattern`.

    One misshapen array is thus reported as such, and doesn't make all the others look wrong.
    """
    matching = (array for key, array in arrays.items() if re.fullmatch(pattern, key))
    sizes = collections.Counter(x.shape[axis] for x in matching if -x.ndim <= axis < x.ndim)
    if not sizes:
        raise UserError(f"it has no array with a name like {pattern}.")
    return int(sizes.most_common(1)[0][0])


def highest_index(arrays: Arrays, pattern: str, default: int = 0) -> int:
    """Returns the largest number that `pattern` captures at the start of an array's name."""
    return max((int(m[1]) for key in arrays if (m := re.match(pattern, key))), default=default)


def output_width(arrays: Arrays, bias: str, kernel: str, axis: int) -> int:
    """Returns the width of an optional dense layer, or 0 if the file has neither of its arrays."""
    if bias in arrays:
        return shape_of(arrays, bias, 1)[0]
    return shape_of(arrays, kernel, 2)[axis] if kernel in arrays else 0


def input_channels(arrays: Arrays, kernel: str, axis: int) -> int:
    """Returns the first kernel's input channels, or 3 if `take_params` will refuse it."""
    return arrays[kernel].shape[axis] if kernel in arrays and arrays[kernel].ndim == 4 else 3


def square_side(key: str, patches: int) -> int:
    """Returns the side of the square grid that the position table `key` covers."""
    if patches < 1 or math.isqrt(patches) ** 2 != patches:
        raise UserError(f"{key} has {patches} patch positions, which is not a square grid.")
    return math.isqrt(patches)


def refuse_lost_last_block(
    module: models.Classifier, field: str, overrides: Fields, block_name: str
) -> None:
    """Refuses a published architecture that is one block short, and warns of other odd depths.

    A file with no config shows a lost block as a gap in its numbering, unless it was the last.
    `field` holds the depth of each stage. `block_name` is a template of the file's name for a
    block, in which `{block}` counts from 0, and `{stage}` and `{unit}` count from 1.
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
            lost = block_name.format(stage=stage + 1, block=depth, unit=depth + 1)
            raise UserError(
                f"{lost} is missing, and the published models of this width have it; if that is "
                f"meant, load it with {setting}."
            )
    _LOG.warning("No published model of this width has %s; has the file lost blocks?", setting)


def _widths(module: models.Classifier) -> Shape:
    if isinstance(module, models.VisionTransformer | models.MlpMixer):
        return module.hidden_size, module.mlp_dim
    return module.widths
