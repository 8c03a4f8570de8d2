"""Huge pages for XLA's temporaries on CPU, in any process and with no setting from outside.

XLA maps one buffer for a program's temporaries and unmaps it afterwards, so the kernel faults in
every page of it in every step. Most kernels give huge pages only to a mapping that asks for them,
and this one exists only while the program runs. So a thread watches for the faults, and then asks.
Keeping the buffer on the heap is no alternative: small objects split the hole that it leaves.
"""

import ctypes
import functools
import mmap
import re
import resource
import threading
import time
from pathlib import Path

_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MAPS = Path("/proc/self/maps")
_ANONYMOUS = re.compile(rb"\n(\w+)-(\w+) rw-p 00000000 00:00 0 *(?=\n)")
_LEAST_BYTES = 16 * 2**20  # More than a thread's stack, which is mostly untouched.
_BURST = 64  # This many page faults in one period are a burst.
_PERIOD, _LINGER = 0.001, 60.0  # The seconds between checks, and the seconds that a watch lasts.
_READING_SHARE = 0.02  # The most of a core to spend reading mappings, which compiling adds to.

_until = 0.0
_thread: threading.Thread | None = None


def watch() -> None:
    """For the next minute, asks for huge pages whenever the process faults in many small ones."""
    global _until, _thread
    _until = time.monotonic() + _LINGER
    if is_on_request() and not (_thread and _thread.is_alive()):
        _thread = threading.Thread(target=_advise_on_bursts, name="huge_pages", daemon=True)
        _thread.start()


@functools.cache
def is_on_request() -> bool:
    """Returns whether the kernel gives huge pages only on request, and not always or never."""
    return _MODE.exists() and "[madvise]" in _MODE.read_text()


def large_mappings() -> list[range]:
    """Returns the address ranges of this process's large, private, anonymous mappings."""
    found = _ANONYMOUS.findall(_MAPS.read_bytes())
    spans = (range(int(start, 16), int(end, 16)) for start, end in found)
    return [span for span in spans if len(span) >= _LEAST_BYTES]


def _advise_on_bursts() -> None:
    """Asks for huge pages at each burst of page faults, first where the buffer was last time."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    known, faults, bursts, next_reading = list[range](), 0, 0, 0.0
    while (now := time.monotonic()) < _until:
        before, faults = faults, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bursts = bursts + 1 if faults - before >= _BURST else 0
        if bursts > 4 and now >= next_reading:
            started, known = time.thread_time(), large_mappings()
            next_reading = now + (time.thread_time() - started) / _READING_SHARE
        for span in known if bursts else ():
            madvise(span.start, len(span), mmap.MADV_HUGEPAGE)
        time.sleep(_PERIOD)
