"""How glibc's allocator treats freed memory. With another C library, nothing here has an effect.

On CPU, XLA allocates one buffer for a step's temporaries and frees it after the step. glibc maps
such a buffer anew each time, and the kernel then faults in and zeroes every page of it.
"""

import ctypes
import importlib.util

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From malloc.h.


def keep_freed_memory() -> None:
    """Makes the process reuse large buffers, unless JAX has a plugin for a GPU or a TPU.

    Call it before importing NumPy or JAX. A thread that has an arena of its own by then goes on
    mapping them anew.
    """
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if not accelerated and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_ARENA_MAX, 1)
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Hands back what compiling or saving has freed, a gigabyte for ViT-B."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
