"""Checks what is installed, which devices JAX has, and whether they can reach each other."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess

import jax
import numpy as np

from vit_jax.devices import hosts, parallel
from vit_jax.doctor.check import Check, FailedError, seconds_for
from vit_jax.errors import UserError
from vit_jax.ops.devices import AXIS

_PACKAGES = re.compile(
    r"vit-jax|jax|jaxlib|jax-.*-plugin|libtpu|nvidia-(cudnn|nccl|cublas).*|flax|optax|numpy"
    r"|orbax-checkpoint|grain|array-record|opencv-python.*"
)
_VARIABLES = re.compile(r"(JAX|XLA|NCCL)_.*|CUDA_VISIBLE_DEVICES|LIBTPU_INIT_ARGS|LD_LIBRARY_PATH")
_FIRST_DRIVER_FOR_CUDA_13 = 580
_SUMMED_VALUES = 2**22


def report_startup_failure() -> list[Check]:
    """Returns a short report if JAX can't start or the hosts are not joined, and otherwise []."""
    try:
        hosts.require_joined()
    except (RuntimeError, UserError) as error:
        found = "\n".join([str(error), *_nvidia_gpus()])
        system = _describe_system(_read_versions())
        return [Check("versions", True, system), Check("devices", False, found)]
    return []


def check_versions() -> str:
    """Reports the versions of Python and the libraries, and fails if the hosts differ."""
    hosts.require_same(found := _read_versions(), "install the same versions on each")
    return _describe_system(found)


def check_devices() -> str:
    """Reports the devices, and fails if JAX is on the CPU beside a GPU without being told to."""
    device, gpus = jax.local_devices()[0], _nvidia_gpus()
    is_chosen = jax.config.values["jax_platforms"] or os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if gpus and device.platform == "cpu" and not is_chosen:
        driver = re.search(r"driver (\d+)", gpus[0])
        extra = "cuda12" if driver and int(driver[1]) < _FIRST_DRIVER_FOR_CUDA_13 else "cuda"
        raise FailedError(f"JAX is on the CPU beside {gpus[0]}; pip install 'vit_jax[{extra}]'.")
    memory = (device.memory_stats() or {}).get("bytes_limit")
    kind = f"{device.device_kind} with {memory / 1e9:.1f} GB" if memory else device.device_kind
    line = f"{jax.device_count()} x {kind}, in {jax.process_count()} process(es)"
    runtime = " ".join(device.client.platform_version.split())
    return "\n".join([f"{line}; {os.cpu_count()} cores on this host; runtime {runtime}", *gpus])


def check_collective() -> str:
    """Sums an array over every device of every host, as a step does its gradient."""
    count, own = jax.device_count(), jax.local_device_count()
    pattern = np.arange(_SUMMED_VALUES, dtype=np.float32) % 7 + 1  # Its sums are exact.
    parts = jax.pmap(lambda x: x + jax.lax.axis_index(AXIS) % 5, AXIS)(parallel.replicate(pattern))
    total = jax.pmap(lambda x: jax.lax.psum(x, AXIS), AXIS)
    seconds = seconds_for(lambda: total(parts).block_until_ready())
    expected = count * pattern + (np.arange(count) % 5).sum()
    if wrong := int((parallel.local_rows(total(parts)) != expected).any(axis=1).sum()):
        raise FailedError(f"The sum over all devices is wrong on {wrong} of this host's {own}.")
    return f"{pattern.nbytes / 1e6:.0f} MB summed over {count} device(s) in {seconds * 1e3:.1f} ms"


def _read_versions() -> dict[str, str]:
    named = {str(x.name).lower().replace("_", "-"): x for x in importlib.metadata.distributions()}
    ours = {name: named[name].version for name in sorted(named) if _PACKAGES.fullmatch(name)}
    return {"Python": platform.python_version()} | ours


def _describe_system(versions: dict[str, str]) -> str:
    variables = [f"{name}={x}" for name, x in os.environ.items() if _VARIABLES.fullmatch(name)]
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return "\n".join([platform.platform(), listed, *sorted(variables)])


def _nvidia_gpus() -> list[str]:
    """Returns a line for each kind of GPU that nvidia-smi reports."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60)
    rows = [] if answer.returncode else answer.stdout.splitlines()
    return [f"{rows.count(x)} x {x.replace(', ', ' with driver ')}" for x in sorted(set(rows))]
