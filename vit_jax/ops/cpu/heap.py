"""Tunes glibc's allocator for large arrays. With another C library, nothing here has an effect."""

import ctypes
import functools
import importlib.util
import os
import platform

# glibc reuses freed buffers under the first size, until more than the second size lies free.
_MMAP_THRESHOLD, _TRIM_THRESHOLD = 2**25, 2**28
_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD = -3, -1  # From malloc.h.
_TUNING_VARIABLES = ("GLIBC_TUNABLES", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")


def is_tuned_by_user() -> bool:
    """Returns whether the environment tunes glibc, in which case we leave the allocator alone."""
    return any(name in os.environ for name in _TUNING_VARIABLES)


@functools.cache
def reuse_buffers() -> None:
    """Makes this process reuse freed buffers, rather than map new ones in every step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD)


def tuned_environment() -> dict[str, str]:
    """Returns environment variables that give a new process these thresholds, and huge pages.

    It is empty if the user has tuned glibc, or if JAX has a plugin for a GPU or a TPU.
    """
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if accelerated or "GLIBC_TUNABLES" in os.environ:
        return {}
    values = {"hugetlb": 1, "mmap_threshold": _MMAP_THRESHOLD, "trim_threshold": _TRIM_THRESHOLD}
    return {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{x}={n}" for x, n in values.items())}


def release_freed_memory() -> None:
    """Returns freed memory to the system. Compiling or saving ViT-B frees about a gigabyte."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
