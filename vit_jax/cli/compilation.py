"""Keeps compiled programs on disk, so that the next command need not compile them again."""

import contextlib
import logging
import tempfile
from pathlib import Path

from vit_jax.io.files import cache_folder

_LOG = logging.getLogger(__name__)

_CACHE_BYTES = 2**31
# JAX looks at every entry whenever it writes one, so the entries must stay few.
_MOST_PROGRAMS = 300
_LEAST_SECONDS = 0.5  # A program that compiles more quickly is not kept.


def use_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has set one up or turned it off."""
    import jax

    config, folder = jax.config.values, cache_folder() / "compiled"
    has_own_cache = config["jax_compilation_cache_dir"] is not None
    if has_own_cache or not config["jax_enable_compilation_cache"]:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # Raises if the folder is read-only.
        _drop_least_recent(folder)
    except OSError as error:
        _LOG.warning("Compiled programs can't be kept in %s: %s.", folder, error.strerror)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
    if config["jax_compilation_cache_max_size"] < 0:
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


def _drop_least_recent(folder: Path) -> None:
    """Deletes all but the most recently used programs. JAX rewrites NAME-atime at each use."""
    with contextlib.suppress(FileNotFoundError):  # Another process is doing the same.
        uses = sorted(folder.glob("*-atime"), key=lambda path: path.stat().st_mtime)
        for use in uses[:-_MOST_PROGRAMS]:
            use.with_name(use.name.removesuffix("atime") + "cache").unlink(missing_ok=True)
            use.unlink()
