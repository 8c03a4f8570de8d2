"""Decides which parameters a run trains, and which it freezes."""

from collections.abc import Mapping

from vit_jax.errors import UserError, abridged
from vit_jax.models.methods import lora
from vit_jax.models.params.roles import Role, Roles
from vit_jax.models.params.tree import Params, flatten, nest


def split_frozen(
    method: str, params: Params, roles: Roles, frozen_share: float = 0.0
) -> tuple[Params, Params]:
    """Splits the parameters into the frozen and the trained, for `method` and `frozen_share`."""
    if method == "full" and not frozen_share:
        return {}, params
    frozen = flatten(params)
    found = roles(frozen)
    # Running statistics follow the layers that adapters change, and a dense head has its own.
    is_dense = any(role.part == "backbone" for role in found.values())
    parts = ("head", "statistics") if method == "lora" or is_dense else ("head",)
    names = [
        name
        for name in (_above(frozen_share, found) if frozen_share else found)
        if method == "full" or found[name].part in parts or lora.is_trained(name)
    ]
    trained = {name: frozen.pop(name) for name in names}
    return nest(frozen), nest(trained)


def _above(share: float, roles: Mapping[str, Role]) -> list[str]:
    """Returns the names of the parameters above the lowest `share` of the blocks."""
    depths = {name: role.depth for name, role in roles.items() if role.depth is not None}
    if lost := [name for name in roles if name not in depths]:
        raise UserError(
            f"frozen_share needs each parameter's depth, and the model gives none for "
            f"{abridged(lost, 3)}; give it a method layer_depths(names), or set frozen_share=0."
        )
    blocks = max(max(depths.values()) - 1, 0)
    return [name for name in depths if depths[name] <= blocks - int(share * blocks + 0.5)]
