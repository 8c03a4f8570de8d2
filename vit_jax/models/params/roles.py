"""Gives each parameter a role, so that optimizers need not know parameters' names."""

import math
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import jax

from vit_jax.models.backbone import Size, backbone_of, is_dense
from vit_jax.models.head import head_layers, is_within
from vit_jax.models.params.depths import layers_below_head
from vit_jax.models.params.tree import STATISTICS, Shape

_BACKBONE = "backbone/"
_KINDS = {"kernel": "kernel", "pos_embedding": "positions"}


class Role(NamedTuple):
    """What an optimizer needs to know about one parameter.

    Attributes:
      part: a classifier has a `head` and, below it, a `body`. A dense model has a `backbone`, and
        all the rest is its `head`. `statistics` are stored but not learned.
      kind: `kernel`, which is flax's name for a layer's matrix; `positions`; or `other`.
      depth: the number of layers between it and the head, or None if the model does not say.
      is_hidden_matrix: whether it is a kernel outside the classifier's head.
      splits_heads: whether it is a query, key or value kernel, whose last two axes are outputs.
    """

    part: Literal["head", "body", "backbone", "statistics"]
    kind: str
    depth: int | None
    is_hidden_matrix: bool = False
    splits_heads: bool = False

    def inputs(self, shape: Shape) -> int:
        """Returns the number of inputs of a kernel of this shape: its rows as a matrix."""
        return shape[0] if self.splits_heads and len(shape) == 3 else math.prod(shape[:-1])


Roles = Callable[[Collection[str]], dict[str, Role]]  # `roles_of`, for one module.


def map_roles(function: Callable[[Role, Any], Any], roles: Roles, tree: Any) -> Any:
    """Maps `function(role, array)` over a tree of parameters, or of their updates."""
    leaves, structure = jax.tree.flatten_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}
    found = roles(named)
    return jax.tree.unflatten(structure, [function(found[name], x) for name, x in named.items()])


def roles_of(
    names: Collection[str], module: Any = None, size: Size | None = None
) -> dict[str, Role]:
    """Returns the role of each `/`-joined name. With no module, a built-in model is assumed."""
    dense = any(x.startswith(_BACKBONE) for x in names) if module is None else is_dense(module)
    head = ("head",) if module is None else head_layers(module, size)
    prefix = _BACKBONE if dense else ""
    inner = [
        name.removeprefix(prefix)
        for name in names
        if name.startswith(prefix) and not is_within(name, (STATISTICS,))
    ]
    find_depths: Any = getattr(backbone_of(module), "layer_depths", lambda _: {})
    depths = layers_below_head(inner) if module is None else find_depths(inner)

    def role(name: str) -> Role:
        if is_within(name, (STATISTICS,)):
            return Role("statistics", "other", 0)
        *layers, leaf = name.split("/")
        kind, in_head = _KINDS.get(leaf, "other"), is_within(name, head)
        is_hidden_matrix = kind == "kernel" and not in_head
        splits_heads = layers[-1:] in (["query"], ["key"], ["value"])
        if in_head or not name.startswith(prefix):
            return Role("head", kind, 0, is_hidden_matrix, splits_heads)
        depth = depths.get(name.removeprefix(prefix))
        return Role("backbone" if dense else "body", kind, depth, is_hidden_matrix, splits_heads)

    return {name: role(name) for name in names}
