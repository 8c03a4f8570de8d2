"""Which parameters each `method` trains."""

from vit_jax.models import lora
from vit_jax.models.params import Params, flatten, nest
from vit_jax.models.roles import Roles

# Running statistics follow the layers that adapters change.
_PARTS = {"lora": ("head", "statistics"), "linear": ("head",)}


def divided(method: str, params: Params, roles: Roles) -> tuple[Params, Params]:
    """The frozen parameters, and the trained ones."""
    if method == "full":
        return {}, params
    frozen = flatten(params)
    names = [
        x for x, role in roles(frozen).items() if role.part in _PARTS[method] or lora.is_trained(x)
    ]
    trained = {name: frozen.pop(name) for name in names}
    return nest(frozen), nest(trained)
