"""Checks of fields and inputs that the models share. Each `check_` function raises `UserError`."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array

from vit_jax.errors import UserError


def check_choice(module: nn.Module, field: str, choices: Sequence[str]) -> None:
    """Checks that a field's value is one of `choices`."""
    value = getattr(module, field)
    if value not in choices:
        raise UserError(f"{field} must be one of {', '.join(choices)}, not {value!r}.")


def check_size(module: nn.Module, field: str) -> None:
    """Checks that a field is None, or a height and a width."""
    size = getattr(module, field)
    pair = isinstance(size, tuple) and len(size) == 2
    if size is not None and not (pair and all(isinstance(n, int) and n > 0 for n in size)):
        raise UserError(f"{field} must be two positive integers, such as (16, 16), not {size}.")


def check_counts(module: nn.Module, *fields: str, least: int = 1) -> None:
    """Checks that each field is at least `least`, or is a tuple of such numbers."""
    for field in fields:
        value = getattr(module, field)
        if any(n < least for n in (value if isinstance(value, tuple) else [value])):
            raise UserError(f"{field} must be at least {least}, and is {value}.")


def reasons_for_unused(**fields: tuple[bool, str]) -> dict[str, str]:
    """Takes `field=(is_unused, reason)` pairs, and returns the reason for each unused field."""
    return {name: reason for name, (is_unused, reason) in fields.items() if is_unused}


def check_rates(module: nn.Module, *fields: str) -> None:
    """Checks that each field is a probability below 1."""
    for field in fields:
        if not 0 <= (rate := getattr(module, field)) < 1:
            raise UserError(f"{field} must be at least 0 and less than 1, not {rate}.")


def check_blocks(module: nn.Module, widths: Sequence[int], heads: Sequence[int]) -> None:
    """Checks the fields that encoder blocks read, and that the heads divide each width."""
    check_choice(module, "gelu", ("tanh", "exact", "quick"))
    check_choice(module, "precision", ("float32", "bfloat16"))
    check_rates(module, "dropout_rate", "attention_dropout_rate", "drop_path_rate")
    for width, num_heads in zip(widths, heads, strict=True):
        if num_heads < 1 or width % num_heads:
            raise UserError(f"A width of {width} can't be split among {num_heads} heads.")


def check_images(images: Array, channels: int | None = None) -> None:
    """Checks for a batch of float images with `channels` last. None allows 1 or 3 channels."""
    if images.ndim != 4 or images.shape[-1] not in ([channels] if channels else [1, 3]):
        is_torchs = images.ndim == 4 and images.shape[1] in ([channels] if channels else [1, 3])
        hint = " Their channels seem to come first, as in torch; move them with "
        raise UserError(
            f"Expected images of shape (batch, height, width, {channels or 3}), got {images.shape}."
            + (f"{hint}np.moveaxis(images, 1, -1)." if is_torchs else "")
        )
    if images.dtype.kind in "biu":
        raise UserError(f"Expected normalised floating-point images, got {images.dtype}.")
