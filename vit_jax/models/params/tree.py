"""Holds all of a module's variables as `Params`: one nested dict of float32 arrays.

The learned parameters are at the top level. Everything else is under `batch_stats`: that collection
itself and, as `@NAME`, any other collection. Flat names are joined by `/`, so a `/` within a
layer's own name is written `%2F`.
"""

import collections
import functools
import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from vit_jax.errors import UserError
from vit_jax.models.backbone import Size, channels_of, size_of
from vit_jax.models.fields import is_built_in, with_fields

Params = dict[str, Any]
Shape = tuple[int, ...]

STATISTICS = "batch_stats"
LOSSES = "losses"  # The collection that training adds to the loss.
_VALUES_IN_A_LOT = 100_000_000


def as_variables(params: Params) -> dict[str, Any]:
    """Converts `Params` to the collections that linen's `apply` takes."""
    params = _replace_in_names(params, "%2F", "/")
    state = params.get(STATISTICS, {})
    variables = {name[1:]: x for name, x in state.items() if name.startswith("@")}
    if statistics := {name: x for name, x in state.items() if not name.startswith("@")}:
        variables[STATISTICS] = statistics
    return {"params": {name: x for name, x in params.items() if name != STATISTICS}} | variables


def from_variables(variables: Mapping[str, Any]) -> Params:
    """Converts linen's collections to `Params`, leaving out any sown losses."""
    variables = _replace_in_names(variables, "/", "%2F")
    params, statistics = variables.pop("params", {}), variables.pop(STATISTICS, {})
    state = {f"@{name}": tree for name, tree in variables.items() if name != LOSSES} | statistics
    return params | {STATISTICS: state} if state else params


def init_params(module: nn.Module, seed: int, size: Size | None = None) -> Params:
    """Initialises a module's parameters for images of `size`, and returns them on the host.

    They are computed a lot at a time, since one device may not hold them all.
    """
    init = jax.jit(functools.partial(_init, module, size_of(module, size)))
    key, lots, values = jax.random.key(seed), collections.defaultdict(list), 0
    for name, array in flatten(init.eval_shape(key)).items():
        lots[values // _VALUES_IN_A_LOT].append(name)
        values += array.size

    def init_some(names: list[str], key: jax.Array) -> Params:
        every = flatten(init(key))  # The compiler drops those that are not returned.
        return {name: every[name] for name in names}

    flat: Params = {}
    for names in lots.values():
        flat |= jax.device_get(jax.jit(functools.partial(init_some, names))(key))
    return nest(flat)


def param_shapes(module: nn.Module, size: Size | None = None) -> Mapping[str, Shape]:
    """Returns the shape of each of a module's parameters, under its `/`-joined name."""
    return _shapes(module, size_of(module, size))


def abstract_params(module: nn.Module, size: Size | None = None) -> Params:
    """Returns a module's parameters as `ShapeDtypeStruct`s, to trace with."""
    shapes = param_shapes(module, size).items()
    return nest({name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes})


def input_kernels(module: nn.Module, size: Size | None = None) -> list[str]:
    """Returns the names of the parameters whose shapes depend on the field `in_channels`."""
    wider = with_fields(module, in_channels=channels_of(module) + 1)
    before, after = param_shapes(module, size), param_shapes(wider, size)
    return [name for name in before if before[name] != after.get(name)]


def parameter_count(shapes: Mapping[str, Shape]) -> int:
    """Returns the number of learned values, which leaves out the running statistics."""
    return sum(math.prod(x) for name, x in shapes.items() if not name.startswith(STATISTICS))


def shapes_of(params: Params) -> dict[str, Shape]:
    """Returns the shape of each array in `params`, under its `/`-joined name."""
    return {name: np.shape(leaf) for name, leaf in flatten(params).items()}


def flatten(params: Params) -> dict[str, Any]:
    """Flattens nested parameters into one dict with `/`-joined names."""
    return traverse_util.flatten_dict(params, sep="/")


def nest(flat: Mapping[str, Any]) -> Params:
    """Turns a dict with `/`-joined names back into nested parameters."""
    return traverse_util.unflatten_dict(dict(flat), sep="/")


def merge_params(params: Params, others: Params) -> Params:
    """Returns the parameters of both trees. Where they share a name, `others` wins."""
    return nest(flatten(params) | flatten(others)) if params else others


def _replace_in_names(tree: Any, old: str, new: str) -> Any:
    if not isinstance(tree, Mapping):
        return tree
    return {name.replace(old, new): _replace_in_names(x, old, new) for name, x in tree.items()}


@functools.lru_cache(maxsize=32)
def _shapes(module: nn.Module, size: Size) -> Mapping[str, Shape]:
    return shapes_of(jax.eval_shape(functools.partial(_init, module, size), jax.random.key(0)))


def _init(module: nn.Module, size: Size, key: jax.Array) -> Params:
    """Initialises a module, and refuses variables that training would ignore or can't hold."""
    name, images = type(module).__name__, jnp.zeros((1, *size, channels_of(module)))
    # A user's module may have layers that only training runs, such as an auxiliary head.
    variables = dict(nn.meta.unbox(module.init(key, images, train=not is_built_in(module))))
    for collection in sorted(variables.keys() - {"params", LOSSES}):
        if "loss" in collection.lower():
            raise UserError(f"{name} sows into {collection!r}, and training reads only {LOSSES!r}.")
        entries = flatten(variables[collection])
        if any(type(entry) is tuple for entry in entries.values()):  # `sow` makes tuples.
            del variables[collection]
            if losses := [path for path in entries if "loss" in path.lower()]:
                raise UserError(
                    f"{name} sows {collection}/{losses[0]}, which would not be added to the loss. "
                    f"Sow it into {LOSSES!r} to train on it, or give it a name without the word "
                    "loss."
                )
    flat = flatten(from_variables(variables))
    for path, x in flat.items():
        if not (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)):
            raise UserError(f"{name}'s variable {path} must be an array of floats, to be trained.")
    return nest({path: jnp.asarray(x, jnp.float32) for path, x in flat.items()})
