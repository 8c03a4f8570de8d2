"""The flags that join several processes into one run."""

import logging
import re
from typing import Any

from absl import flags

from vit_jax.devices import schedulers
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

_EXPLICIT = ("coordinator", "num_processes", "process_id")
_JOINING_SECONDS = 300
_SILENT_SECONDS = 100
_GOODBYE_SECONDS = 30  # How long a host that has failed waits for the others to end too.


def define_flags(values: flags.FlagValues) -> None:
    """Adds them to a command's."""
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0.", flag_values=values)
    flags.DEFINE_integer("num_processes", None, "how many take part.", 1, flag_values=values)
    flags.DEFINE_integer("process_id", None, "this one's number, from 0.", 0, flag_values=values)
    flags.DEFINE_bool(
        "detect_cluster",
        False,
        "in place of those three, let JAX ask Slurm, MPI or the cloud's metadata service.",
        flag_values=values,
    )
    for name, least, meaning in (
        ("expect_devices", 1, "stop unless all the hosts together have so many devices."),
        (
            "host_timeout",
            2,
            f"seconds until a silent host ends the rest; {_SILENT_SECONDS} if unset.",
        ),
    ):
        flags.DEFINE_integer(name, None, meaning, least, flag_values=values)


def connect(values: flags.FlagValues) -> None:
    """Waits for the other processes, if the flags name any. JAX must not have run anything yet."""
    given = [name for name in _EXPLICIT if values[name].value is not None]
    if given or values.detect_cluster:
        _check(values, given)
    elif values.host_timeout:
        raise UserError("--host_timeout goes with --coordinator or --detect_cluster.")
    tasks, ours = schedulers.task_count(), values.num_processes or 1
    if not values.detect_cluster and tasks not in (1, ours):  # Each may have a run of its own.
        _LOG.warning(
            "%d tasks were started, and this run has %d; --detect_cluster joins all.", tasks, ours
        )
    if given or values.detect_cluster:
        _join(values)
    if values.expect_devices:
        _require_devices(values.expect_devices)


def _join(values: flags.FlagValues) -> None:
    import jax

    from vit_jax.devices import hosts

    how = {"local_device_ids": schedulers.own_gpus()} if values.detect_cluster else _named(values)
    if not values.process_id:
        _LOG.info("Waiting up to %d s for the other processes.", _JOINING_SECONDS)
    try:
        jax.distributed.initialize(
            initialization_timeout=_JOINING_SECONDS,
            heartbeat_timeout_seconds=values.host_timeout or _SILENT_SECONDS,
            shutdown_timeout_seconds=_GOODBYE_SECONDS,
            **how,
        )
        platform = jax.default_backend()  # The hosts tell each other their devices.
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Can't join the other processes: {error}") from error
    if values.num_processes not in (None, jax.process_count()):
        raise UserError(
            f"--num_processes is {values.num_processes}, but the {platform} devices that this one "
            f"can reach belong to {jax.process_count()}."
        )
    hosts.require_joined()
    # On CPU, a host that loads a program can deadlock with one that compiles it. Elsewhere a cache
    # is left to users, who know whether all the hosts share its folder.
    if platform == "cpu" or jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_enable_compilation_cache", False)
    if jax.process_index():
        logging.getLogger("vit_jax").setLevel(logging.WARNING)


def _named(values: flags.FlagValues) -> dict[str, Any]:
    on_loopback = values.coordinator.startswith(("127.", "localhost:"))
    return {
        "coordinator_address": values.coordinator,
        "num_processes": values.num_processes,
        "process_id": values.process_id,
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": values.coordinator if on_loopback else None,
    }


def _require_devices(expected: int) -> None:
    import jax

    if jax.device_count() != expected:
        raise UserError(
            f"--expect_devices is {expected}, but the run has {jax.device_count()} x "
            f"{jax.devices()[0].device_kind} in {jax.process_count()} process(es)."
        )


def _check(values: flags.FlagValues, given: list[str]) -> None:
    if "dry_run" in values and values.dry_run:
        raise UserError("--dry_run plans for the devices of one process, so run it on its own.")
    if len(given) != (0 if values.detect_cluster else len(_EXPLICIT)):
        raise UserError(
            "Give --coordinator, --num_processes and --process_id, or --detect_cluster alone."
        )
    if given and not re.fullmatch(r".+:\d+", values.coordinator):
        raise UserError(f"--coordinator must be HOST:PORT, not {values.coordinator!r}.")
    if given and values.process_id >= values.num_processes:
        raise UserError(f"--process_id must be from 0 to {values.num_processes - 1}.")
