"""Implements the key `deterministic`, with which a GPU repeats a run bit for bit.

XLA reads the flag for that from the environment, once, when JAX starts its devices.
"""

import os

from vit_jax.errors import UserError

_FLAG = "--xla_gpu_deterministic_ops=true"


def set_flag() -> None:
    """Sets XLA's flag. Call it before JAX has started its devices."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_FLAG}".strip()


def require_flag() -> None:
    """Refuses to go on if JAX has started without the flag."""
    if not {_FLAG, _FLAG.removesuffix("=true")} & {*os.environ.get("XLA_FLAGS", "").split()}:
        raise UserError(
            f"deterministic=True comes too late, since JAX has started; set XLA_FLAGS={_FLAG} in "
            "the environment, or give --config.deterministic on the command line."
        )
