"""What each parameter is to an optimizer, so that no optimizer needs to know its name."""

import math
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import jax

from vit_jax.models.backbone import Size, body_of, is_dense
from vit_jax.models.head import head_layers, is_within
from vit_jax.models.params.depths import layers_below_head
from vit_jax.models.params.tree import STATISTICS, Shape

_BACKBONE = "backbone/"
_KINDS = {"kernel": "kernel", "pos_embedding": "positions"}


class Role(NamedTuple):
    """One parameter's.

    Attributes:
      part: a dense model has a `backbone`, and the rest of it is its `head`. What a classifier has
        below its head is its `body`.
      kind: a `kernel`, by flax's name for a layer's matrix; a table of `positions`; or `other`.
      depth: the layers between it and the head, or None if the model does not say.
      is_hidden_matrix: a kernel, but not the classifier's.
      splits_heads: its last two axes are outputs.
    """

    part: Literal["head", "body", "backbone", "statistics"]
    kind: str
    depth: int | None
    is_hidden_matrix: bool = False
    splits_heads: bool = False

    def inputs(self, shape: Shape) -> int:
        """The rows of a kernel, as a matrix."""
        return shape[0] if self.splits_heads and len(shape) == 3 else math.prod(shape[:-1])


Roles = Callable[[Collection[str]], dict[str, Role]]  # `roles_of`, for one module.


def map_roles(function: Callable[[Role, Any], Any], roles: Roles, tree: Any) -> Any:
    """`jax.tree.map` over parameters or their changes, with each one's role."""
    leaves, structure = jax.tree.flatten_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}
    found = roles(named)
    return jax.tree.unflatten(structure, [function(found[name], x) for name, x in named.items()])


def roles_of(
    names: Collection[str], module: Any = None, size: Size | None = None
) -> dict[str, Role]:
    """For some `/`-joined names. With no module, they are taken to be one of this package's."""
    dense = any(x.startswith(_BACKBONE) for x in names) if module is None else is_dense(module)
    head = ("head",) if module is None else head_layers(module, size)
    prefix = _BACKBONE if dense else ""
    learned = [x for x in names if not is_within(x, (STATISTICS,))]
    inner = [x.removeprefix(prefix) for x in learned if x.startswith(prefix)]
    find_depths: Any = getattr(body_of(module), "layer_depths", lambda _: {})
    depths = layers_below_head(inner) if module is None else find_depths(inner)

    def role(name: str) -> Role:
        *layers, leaf = name.split("/")
        kind, in_head = _KINDS.get(leaf, "other"), is_within(name, head)
        matrix = kind == "kernel" and not in_head, layers[-1:] in (["query"], ["key"], ["value"])
        if not name.startswith(prefix) or in_head:
            return Role("head", kind, 0, *matrix)
        depth = depths.get(name.removeprefix(prefix))
        return Role("backbone" if dense else "body", kind, depth, *matrix)

    return dict.fromkeys(names, Role("statistics", "other", 0)) | {x: role(x) for x in learned}
