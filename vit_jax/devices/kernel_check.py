"""Trying the fused attention at each shape that a program needs, before the program has it."""

import logging
from concurrent.futures import ThreadPoolExecutor

from vit_jax.devices import hosts
from vit_jax.ops import comparison
from vit_jax.ops.attention import Shape

_LOG = logging.getLogger(__name__)

_VERDICTS: dict[Shape, bool] = {}


def is_sound(shape: Shape) -> bool:
    """All hosts give one answer. After one fault, the kernel is trusted with nothing."""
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
        return comparison.fault(comparison.attention_errors(shape, "bfloat16"), "bfloat16")
    except (RuntimeError, ValueError) as error:  # cuDNN is too old, or has no kernel for it.
        return str(error).strip().partition("\n")[0] or type(error).__name__
