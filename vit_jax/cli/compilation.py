"""Keeping compiled programs from one command to the next."""

from vit_jax.files import cache_folder

_CACHE_BYTES = 2**31


def use_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has set one up."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
