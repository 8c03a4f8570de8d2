"""Timing a whole command, in a process of its own."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    """Wall time, peak resident memory, and the time of all the cores together."""

    seconds: float
    megabytes: float
    processor_seconds: float


def training(arguments: Sequence[str], workdir: Path) -> list[str]:
    """The arguments to Python for `vit-jax train`."""
    return ["-m", "vit_jax.main", *arguments, f"--workdir={workdir}"]


def cost(arguments: Sequence[str], environment: Mapping[str, str], until: str = "") -> Cost:
    """Runs Python to its end, or kills it once it has logged `until`."""
    started, log = time.perf_counter(), []
    command = [sys.executable, *arguments]
    with subprocess.Popen(
        command, env={**os.environ, **environment}, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr or ():
            log.append(line)
            if until and until in line:
                process.kill()
                break
        seconds = time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
    if until not in "".join(log) or (status and not until):
        sys.exit(f"{' '.join(command)} failed:\n{''.join(log)}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Cost(seconds, megabytes, usage.ru_utime + usage.ru_stime)
