"""What a program on CPU asks of glibc and of the kernel."""

import mmap
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from vit_jax.ops import hardware
from vit_jax.ops.cpu import huge_pages

on_request = pytest.mark.skipif(not huge_pages.is_on_request(), reason="The kernel needs no asking")


def is_advised(address):
    pattern = r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    return any(int(a, 16) <= address < int(b, 16) and " hg" in flags for a, b, flags in mappings)


@on_request
def test_a_large_mapping_that_is_being_filled_gets_huge_pages():
    huge_pages.watch()
    for _ in range(200):
        buffer = np.frombuffer(mmap.mmap(-1, 2**26, flags=mmap.MAP_PRIVATE), np.uint8)
        buffer[::4096] = 1
        time.sleep(0.02)
        if is_advised(buffer.ctypes.data):
            break
    assert is_advised(buffer.ctypes.data)


@on_request
def test_importing_starts_no_thread_and_the_watch_ends_by_itself():
    program = """
import threading, vit_jax.ops.hardware as hardware
assert threading.active_count() == 1
hardware.huge_pages._LINGER = 0.5
hardware.huge_pages.watch()
hardware.huge_pages.watch()
(_, thread) = threading.enumerate()
thread.join()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60, env=os.environ)


def test_a_user_who_has_tuned_glibc_is_left_alone(monkeypatch):
    calls = []
    monkeypatch.setattr(huge_pages, "watch", lambda: calls.append("watch"))
    monkeypatch.setattr(hardware, "platform", lambda: "cpu")
    monkeypatch.setattr(os, "environ", {"GLIBC_TUNABLES": ""})
    hardware.expect_program()
    assert not calls
    os.environ.clear()
    hardware.expect_program()
    assert calls == ["watch"]
