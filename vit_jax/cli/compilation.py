"""Keeping compiled programs from one command to the next."""

import logging
import tempfile

from vit_jax.files import cache_folder

_LOG = logging.getLogger(__name__)

_CACHE_BYTES = 2**31


def use_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has set one up or turned it off."""
    import jax

    config, folder = jax.config, cache_folder() / "compiled"
    if config.jax_compilation_cache_dir is not None or not config.jax_enable_compilation_cache:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        _LOG.warning("Compiled programs can't be kept in %s: %s.", folder, error.strerror)
        return
    config.update("jax_compilation_cache_dir", str(folder))
    config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if config.jax_compilation_cache_max_size < 0:
        config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
