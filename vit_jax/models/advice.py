"""What a run or an export needs to know about a module's fields, and the module does not."""

from collections.abc import Sequence
from typing import Any

from vit_jax.models.backbone import body_of


def unused_fields(module: Any) -> dict[str, str]:
    """Returns the backbone's fields that have no effect, each with the reason."""
    return dict(getattr(body_of(module), "idle_fields", {}))


def max_fine_tuning_lr(module: Any) -> float | None:
    """Returns the highest learning rate that `finetune` may give the backbone, if there is one."""
    return getattr(body_of(module), "fine_tuning_lr", None)


def merging_fields(
    module: Any, share: float, size: tuple[int, int], depths: Sequence[float]
) -> dict[str, Any]:
    """Returns the fields that merge away a share of the tokens, or none if the module can't."""
    return module.merging_fields(share, size, depths) if hasattr(module, "merging_fields") else {}
