"""The flags that join several processes into one run."""

import logging
import re

from absl import flags

from vit_jax.errors import UserError

_EXPLICIT = ("coordinator", "num_processes", "process_id")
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


def connect(values: flags.FlagValues) -> None:
    """Waits for the other processes, if the flags name any. JAX must not have run anything yet."""
    given = [name for name in _EXPLICIT if values[name].value is not None]
    if not (given or values.detect_cluster):
        return
    _check(values, given)

    import jax

    try:
        if values.detect_cluster:
            jax.distributed.initialize(shutdown_timeout_seconds=_GOODBYE_SECONDS)
        else:
            on_loopback = values.coordinator.startswith(("127.", "localhost:"))
            jax.distributed.initialize(
                values.coordinator,
                values.num_processes,
                values.process_id,
                cluster_detection_method="deactivate",
                shutdown_timeout_seconds=_GOODBYE_SECONDS,
                coordinator_bind_address=values.coordinator if on_loopback else None,
            )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Can't join the other processes: {error}") from error
    # On CPU, a host that loads a program can deadlock with one that compiles it. Elsewhere a cache
    # is left to users, who know whether all the hosts share its folder.
    if jax.default_backend() == "cpu" or jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_enable_compilation_cache", False)
    if jax.process_index():
        logging.getLogger("vit_jax").setLevel(logging.WARNING)


def _check(values: flags.FlagValues, given: list[str]) -> None:
    if values.dry_run:
        raise UserError("--dry_run plans for the devices of one process, so run it on its own.")
    if len(given) != (0 if values.detect_cluster else len(_EXPLICIT)):
        raise UserError(
            "Give --coordinator, --num_processes and --process_id, or --detect_cluster alone."
        )
    if given and not re.fullmatch(r".+:\d+", values.coordinator):
        raise UserError(f"--coordinator must be HOST:PORT, not {values.coordinator!r}.")
    if given and values.process_id >= values.num_processes:
        raise UserError(f"--process_id must be from 0 to {values.num_processes - 1}.")
