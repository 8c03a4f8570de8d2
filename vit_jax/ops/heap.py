"""How glibc's allocator is set up. With another C library, nothing here has an effect.

On CPU, XLA maps one buffer for a step's temporaries and unmaps it after the step, so the kernel
faults in every page of it each time. Huge pages make that cheap. Keeping the buffer on the heap is
no alternative: small objects split the hole that it leaves, and memory grows by whole buffers.
"""

import ctypes
import importlib.util
import os

# Huge pages, with buffers under 32 MiB reused rather than mapped anew.
_TUNABLES = (
    "glibc.malloc.hugetlb=1",
    f"glibc.malloc.mmap_threshold={2**25}",
    f"glibc.malloc.trim_threshold={2**28}",
)


def tuned_environment() -> dict[str, str]:
    """What to add to the environment of a new process, since glibc reads it only at the start.

    It is empty if the user has tuned glibc, or if JAX has a plugin for a GPU or a TPU.
    """
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if accelerated or "GLIBC_TUNABLES" in os.environ:
        return {}
    return {"GLIBC_TUNABLES": ":".join(_TUNABLES)}


def release_freed_memory() -> None:
    """Hands back what compiling or saving has freed, a gigabyte for ViT-B."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
