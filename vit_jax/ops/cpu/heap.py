"""How glibc's allocator is set up. With another C library, nothing here has an effect."""

import ctypes
import functools
import importlib.util
import os
import platform

# Buffers under the first size are reused rather than mapped anew, until the second is free.
_MMAP_THRESHOLD, _TRIM_THRESHOLD = 2**25, 2**28
_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD = -3, -1  # From malloc.h.
_USERS_OWN = ("GLIBC_TUNABLES", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")


def is_users_own() -> bool:
    """Whether the user has tuned glibc, and so wants the allocator left alone."""
    return any(name in os.environ for name in _USERS_OWN)


@functools.cache
def reuse_buffers() -> None:
    """Sets those two thresholds in this process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD)


def tuned_environment() -> dict[str, str]:
    """What gives a new process those thresholds and huge pages, whatever it runs.

    It is empty if the user has tuned glibc, or if JAX has a plugin for a GPU or a TPU.
    """
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if accelerated or "GLIBC_TUNABLES" in os.environ:
        return {}
    values = {"hugetlb": 1, "mmap_threshold": _MMAP_THRESHOLD, "trim_threshold": _TRIM_THRESHOLD}
    return {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{x}={n}" for x, n in values.items())}


def release_freed_memory() -> None:
    """Hands back what compiling or saving has freed, a gigabyte for ViT-B."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
