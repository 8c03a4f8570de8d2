"""Tiny models spend their time being compiled, so most tests ask XLA for less."""

import contextlib

import jax
import pytest
from jax._src import compiler

# These save a third of the time. They are XLA's own, so they are kept to the release measured.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
_RELEASE = (0, 10)


@contextlib.contextmanager
def quickly():
    """Applies to this process, and to those that it starts."""
    before = jax.config.values["jax_disable_most_optimizations"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "True")
        if jax.__version_info__[:2] == _RELEASE:
            _add_options(patch)
        jax.config.update("jax_disable_most_optimizations", True)
        yield
        jax.config.update("jax_disable_most_optimizations", before)


def _add_options(patch):
    """XLA reads its flags once, so this process takes them with each program instead."""
    jax.jit(lambda: 0)()
    flags = " ".join(f"--{name}={str(value).lower()}" for name, value in _OPTIONS.items())
    patch.setenv("XLA_FLAGS", flags, prepend=" ")
    options_for = compiler.get_compile_options

    def with_ours(*args, env_options_overrides=None, **kwargs):
        overrides = _OPTIONS | (env_options_overrides or {})
        return options_for(*args, env_options_overrides=overrides, **kwargs)

    patch.setattr(compiler, "get_compile_options", with_ours)
