"""A module's variables as one tree of float32 arrays.

All that is not learned lies in the branch `batch_stats`: that collection itself and, under `@NAME`,
any other that the module keeps. Names are joined by `/`, so one within a name is spelled `%2F`.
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
from vit_jax.models.fields import is_stock, with_fields

Params = dict[str, Any]
Shape = tuple[int, ...]

STATISTICS = "batch_stats"
LOSSES = "losses"  # The collection that training adds to the loss.
_VALUES_IN_A_LOT = 100_000_000


def as_variables(params: Params) -> dict[str, Any]:
    """What linen takes."""
    params = _respelled(params, "%2F", "/")
    state = params.get(STATISTICS, {})
    variables = {name[1:]: x for name, x in state.items() if name.startswith("@")}
    if statistics := {name: x for name, x in state.items() if not name.startswith("@")}:
        variables[STATISTICS] = statistics
    return {"params": {name: x for name, x in params.items() if name != STATISTICS}} | variables


def from_variables(variables: Mapping[str, Any]) -> Params:
    """The inverse of `as_variables`."""
    variables = _respelled(variables, "/", "%2F")
    state = {f"@{x}": variables[x] for x in variables if x not in ("params", STATISTICS, LOSSES)}
    state |= variables.get(STATISTICS, {})
    return {**variables.get("params", {}), **({STATISTICS: state} if state else {})}


def fresh_params(module: nn.Module, seed: int, size: Size | None = None) -> Params:
    """A module's parameters, as its authors initialise them, for images of some size."""
    params: Params = jax.device_put(drawn_params(module, seed, size))
    return params


def drawn_params(module: nn.Module, seed: int, size: Size | None = None) -> Params:
    """`fresh_params`, on the host. They are drawn in lots, since a device may not hold all."""
    init = jax.jit(functools.partial(_init, module, size_of(module, size)))
    key, lots, values = jax.random.key(seed), collections.defaultdict(list), 0
    for name, x in flatten(init.eval_shape(key)).items():
        lots[values // _VALUES_IN_A_LOT].append(name)
        values += x.size

    def draw(names: list[str], key: jax.Array) -> Params:
        every = flatten(init(key))
        return {name: every[name] for name in names}

    drawn = (jax.device_get(jax.jit(functools.partial(draw, x))(key)) for x in lots.values())
    return nest({name: x for lot in drawn for name, x in lot.items()})


def param_shapes(module: nn.Module, size: Size | None = None) -> Mapping[str, Shape]:
    """The shape of each of a module's parameters, under its `/`-joined name."""
    return _shapes(module, size_of(module, size))


def abstract_params(module: nn.Module, size: Size | None = None) -> Params:
    """Its parameters' shapes and types, to trace with."""
    shapes = param_shapes(module, size).items()
    return nest({name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes})


def input_kernels(module: nn.Module, size: Size | None = None) -> list[str]:
    """The parameters whose shapes follow the field `in_channels`."""
    wider = with_fields(module, in_channels=channels_of(module) + 1)
    ours, theirs = param_shapes(module, size), param_shapes(wider, size)
    return [name for name in ours if ours[name] != theirs.get(name)]


def parameter_count(shapes: Mapping[str, Shape]) -> int:
    """The number of learned values, which leaves out the running statistics."""
    return sum(math.prod(x) for name, x in shapes.items() if not name.startswith(STATISTICS))


def shapes_of(params: Params) -> dict[str, Shape]:
    """The shape of each parameter, under its `/`-joined name."""
    return {name: np.shape(leaf) for name, leaf in flatten(params).items()}


def flatten(params: Params) -> dict[str, Any]:
    """Nested parameters under `/`-joined names."""
    return traverse_util.flatten_dict(params, sep="/")


def nest(flat: Mapping[str, Any]) -> Params:
    """The inverse of `flatten`."""
    return traverse_util.unflatten_dict(dict(flat), sep="/")


def overlaid(params: Params, others: Params) -> Params:
    """The parameters of both, with those of `others` where they share a name."""
    return nest(flatten(params) | flatten(others)) if params else others


def _respelled(tree: Any, old: str, new: str) -> Any:
    if not isinstance(tree, Mapping):
        return tree
    return {name.replace(old, new): _respelled(x, old, new) for name, x in tree.items()}


@functools.lru_cache(maxsize=32)
def _shapes(module: nn.Module, size: Size) -> Mapping[str, Shape]:
    return shapes_of(jax.eval_shape(functools.partial(_init, module, size), jax.random.key(0)))


def _init(module: nn.Module, size: Size, key: jax.Array) -> Params:
    """Another's module may have layers that only training runs, such as an auxiliary head."""
    name, images = type(module).__name__, jnp.zeros((1, *size, channels_of(module)))
    variables = nn.meta.unbox(module.init(key, images, train=not is_stock(module)))
    if misplaced := [x for x in variables if "loss" in x.lower() and x != LOSSES]:
        raise UserError(f"{name} sows into {misplaced[0]!r}, and training reads only {LOSSES!r}.")
    others = {x: flatten(variables[x]) for x in variables if x not in ("params", LOSSES)}
    sown = [x for x in others if any(type(y) is tuple for y in others[x].values())]
    for path in (f"{x}/{y}" for x in sown for y in others[x] if "loss" in y.lower()):
        raise UserError(
            f"{name} sows {path}, which would not be added to the loss. Sow it into {LOSSES!r} to "
            "train on it, or give it a name without the word loss."
        )
    flat = flatten(from_variables({x: variables[x] for x in variables if x not in sown}))
    for path, x in flat.items():
        if not (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)):
            raise UserError(f"{name}'s variable {path} must be an array of floats, to be trained.")
    return nest({path: jnp.asarray(x, jnp.float32) for path, x in flat.items()})
