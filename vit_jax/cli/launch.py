"""Defines the flags that join several processes into one run, and joins them."""

import logging
import re
from typing import Any

from absl import flags

from vit_jax.devices import schedulers
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

_MANUAL_FLAGS = ("coordinator", "num_processes", "process_id")
# The timeouts are in seconds.
_JOIN_TIMEOUT = 300
_HOST_TIMEOUT = 100
_SHUTDOWN_TIMEOUT = 30  # How long a host that has failed waits for the others to end too.


def define_flags(values: flags.FlagValues) -> None:
    """Adds the flags for several processes to a command's flags."""
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0.", flag_values=values)
    meaning = "let JAX find the other processes from Slurm, MPI or the cloud's metadata service."
    flags.DEFINE_bool("detect_cluster", False, meaning, flag_values=values)
    for name, least, meaning in (
        ("num_processes", 1, "how many processes take part."),
        ("process_id", 0, "this process's number, from 0."),
        ("expect_devices", 1, "stop unless all the hosts together have this many devices."),
        ("host_timeout", 2, f"seconds until a silent host ends the run; {_HOST_TIMEOUT} if unset."),
    ):
        flags.DEFINE_integer(name, None, meaning, lower_bound=least, flag_values=values)


def connect(values: flags.FlagValues) -> None:
    """Waits for the other processes, if the flags name any. JAX must not have run anything yet."""
    import jax

    given = [name for name in _MANUAL_FLAGS if values[name].value is not None]
    has_others = bool(given or values.detect_cluster)
    if has_others:
        _check_flags(values, given)
    elif values.host_timeout:
        raise UserError("--host_timeout goes with --coordinator or --detect_cluster.")
    tasks, ours = schedulers.task_count(), values.num_processes or 1
    if not values.detect_cluster and tasks not in (1, ours):  # Each may have a run of its own.
        _LOG.warning(
            "%d tasks were started, and this run has %d; --detect_cluster joins all.", tasks, ours
        )
    if has_others:
        _join(values)
    if values.expect_devices and values.expect_devices != jax.device_count():
        raise UserError(
            f"--expect_devices is {values.expect_devices}, but the run has {jax.device_count()} x "
            f"{jax.devices()[0].device_kind} in {jax.process_count()} process(es)."
        )


def _join(values: flags.FlagValues) -> None:
    """Connects this process to the others, and then leaves the log to the first of them."""
    import jax

    from vit_jax.devices import hosts

    options: dict[str, Any]
    if values.detect_cluster:
        options = {"local_device_ids": schedulers.gpu_ids_of_this_task()}
    else:
        # JAX would listen on every interface, even if the processes are all on this machine.
        on_loopback = values.coordinator.startswith(("127.", "localhost:"))
        options = {
            "coordinator_address": values.coordinator,
            "num_processes": values.num_processes,
            "process_id": values.process_id,
            "cluster_detection_method": "deactivate",
            "coordinator_bind_address": values.coordinator if on_loopback else None,
        }
    if not values.process_id:
        _LOG.info("Waiting up to %d s for the other processes.", _JOIN_TIMEOUT)
    try:
        jax.distributed.initialize(
            initialization_timeout=_JOIN_TIMEOUT,
            heartbeat_timeout_seconds=values.host_timeout or _HOST_TIMEOUT,
            shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT,
            **options,
        )
        platform = jax.default_backend()  # The hosts tell each other their devices.
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Can't join the other processes: {error}") from error
    if values.num_processes not in (None, jax.process_count()):
        raise UserError(
            f"--num_processes is {values.num_processes}, but the {platform} devices within reach "
            f"belong to {jax.process_count()} process(es)."
        )
    hosts.require_joined()  # Among other things, each must have as many devices as the others.
    # On CPU, a host that loads a program can deadlock with one that compiles it. Elsewhere a cache
    # is left to users, who know whether all the hosts share its folder.
    if platform == "cpu" or jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_enable_compilation_cache", False)
    if jax.process_index():
        logging.getLogger("vit_jax").setLevel(logging.WARNING)


def _check_flags(values: flags.FlagValues, given: list[str]) -> None:
    if "dry_run" in values and values.dry_run:
        raise UserError("--dry_run plans for the devices of one process, so run it on its own.")
    if len(given) != (0 if values.detect_cluster else len(_MANUAL_FLAGS)):
        raise UserError(
            "Give --coordinator, --num_processes and --process_id, or --detect_cluster alone."
        )
    if given and not re.fullmatch(r".+:\d+", values.coordinator):
        raise UserError(f"--coordinator must be HOST:PORT, not {values.coordinator!r}.")
    if given and values.process_id >= values.num_processes:
        raise UserError(f"--process_id must be from 0 to {values.num_processes - 1}.")
