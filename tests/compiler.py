"""Tiny models spend their time being compiled, so most tests ask XLA for less, and share."""

import contextlib
import os

import jax
import pytest

# These save a third of the time. They are XLA's own, and one that it does not know is fatal, so
# they are kept to the release measured.
_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
_RELEASE = (0, 10)


def set_quick_flags():
    """Applies for good to this process, and to those that it starts.

    XLA reads its flags once, so no test module may use a device while it is being imported.
    """
    if jax.__version_info__[:2] == _RELEASE:
        os.environ["XLA_FLAGS"] = f"{_FLAGS} {os.environ.get('XLA_FLAGS', '')}".strip()


@contextlib.contextmanager
def quickly():
    """Applies to this process, and to those that it starts."""
    before = jax.config.values["jax_disable_most_optimizations"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "True")
        jax.config.update("jax_disable_most_optimizations", True)
        try:
            yield
        finally:
            jax.config.update("jax_disable_most_optimizations", before)


def keep_programs_in(folder):
    """Any number of processes may share it. One that meets a half-written file compiles anew."""
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def cache_environment():
    """What gives another process this one's cache."""
    names = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")
    settings = {name.upper(): jax.config.values[name] for name in names}
    return {name: str(value) for name, value in settings.items() if value is not None}
