"""Reading and damaging a checkpoint's files."""

import orbax.checkpoint as ocp

from vit_jax.checkpoints.checkpoint import Checkpoint


def stored_arrays(folder):
    checkpoint = Checkpoint(folder)
    return {item: checkpoint.read(item) for item in ("params", "optimizer")}


def opened_by_orbax(workdir):
    """The newest weights, as a program that knows nothing of this package reads them."""
    with ocp.CheckpointManager(workdir / "checkpoints") as manager:
        wanted = ocp.args.Composite(params=ocp.args.StandardRestore())
        return manager.restore(manager.latest_step(), args=wanted)["params"]


def flip_a_value(folder, item):
    """Flips the lowest bit of a value of an item's largest array, wherever Orbax has stored it."""
    values = max(Checkpoint(folder).read(item).values(), key=lambda x: x.nbytes).tobytes()
    changed = bytes([values[0] ^ 1]) + values[1:]
    for path in (folder / item).glob("*/0*"):
        path.write_bytes(path.read_bytes().replace(values, changed))
