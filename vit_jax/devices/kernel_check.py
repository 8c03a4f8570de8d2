"""Checks cuDNN's fused attention against XLA's at each shape, before a program uses it."""

import logging
from concurrent.futures import ThreadPoolExecutor

from vit_jax.devices import hosts
from vit_jax.ops import comparison
from vit_jax.ops.attention import Shape

_LOG = logging.getLogger(__name__)

_VERDICTS: dict[Shape, bool] = {}


def is_sound(shape: Shape) -> bool:
    """Returns whether the kernel is right at a shape on all hosts. One fault rules it out."""
    if all(_VERDICTS.values()) and shape not in _VERDICTS:
        # This is asked in the middle of a trace, and only another thread is outside that.
        with ThreadPoolExecutor(1) as thread:
            faults = thread.submit(lambda: hosts.gather(_fault(shape))).result()
        _VERDICTS[shape] = not any(faults)
        if any(faults):
            _LOG.warning(
                "cuDNN's attention is faulty at %s (%s), so XLA's takes its place.",
                *(shape, next(filter(None, faults))),
            )
    return all(_VERDICTS.values())


def _fault(shape: Shape) -> str | None:
    try:
        return comparison.describe_fault(comparison.attention_errors(shape, "bfloat16"), "bfloat16")
    except (RuntimeError, ValueError) as error:  # cuDNN is too old, or has no kernel for it.
        return str(error).strip().partition("\n")[0] or type(error).__name__
