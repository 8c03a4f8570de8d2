"""Reads what Slurm's `srun` and Open MPI's `mpirun` tell a process in its environment."""

import logging
import os
import re

from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)


def task_count() -> int:
    """Returns the number of processes that were started with this one, on all the nodes."""
    return int(os.getenv("OMPI_COMM_WORLD_SIZE") or os.getenv("SLURM_STEP_NUM_TASKS") or 1)


def gpu_ids_of_this_task() -> list[int] | None:
    """Returns JAX's `local_device_ids`, which are an equal share of the node's GPUs.

    An empty list means every GPU that this process sees. None leaves the choice to JAX, which gives
    a task one GPU even if it is alone on its node.
    """
    place = _place_on_node()
    if place is None or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    (index, tasks), listed = place, os.environ.get("CUDA_VISIBLE_DEVICES")
    if tasks == 1:
        return []
    if not listed:
        return None
    visible = len(listed.split(","))
    # The variable is a count, or a list such as "a100:1,v100:2". With `--gpu-bind=none`, a task
    # sees the other tasks' GPUs as well as its own.
    per_task = re.findall(r"(?:^|[:,])(\d+)(?=,|$)", os.environ.get("SLURM_GPUS_PER_TASK", ""))
    if visible <= max(sum(map(int, per_task)), 1):  # Each was handed its own.
        return []
    each, spare = divmod(visible, tasks)
    if not each:
        raise UserError(f"{tasks} tasks can't share this node's {visible} GPUs; start fewer.")
    if spare:
        _LOG.warning("%d tasks leave %d of this node's %d GPUs idle.", tasks, spare, visible)
    return [*range(index * each, (index + 1) * each)]


def _place_on_node() -> tuple[int, int] | None:
    """Returns this task's number on its node, and the number of tasks there."""
    environment = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        return int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]), int(
            environment["OMPI_COMM_WORLD_LOCAL_SIZE"]
        )
    # "2(x3),1" is two tasks on each of three nodes, and one on the fourth.
    layout = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE")
    if not layout or "SLURM_LOCALID" not in environment:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return int(environment["SLURM_LOCALID"]), counts[int(environment.get("SLURM_NODEID", 0))]
