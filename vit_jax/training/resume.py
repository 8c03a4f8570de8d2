"""Reads the newest sound checkpoint of a run, which the run then goes on from."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from vit_jax.checkpoints.checkpoint import Checkpoint, ShardingOf
from vit_jax.checkpoints.digests import DamageError
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.devices import hosts
from vit_jax.errors import UserError
from vit_jax.io.storage import Location

_LOG = logging.getLogger(__name__)

_READ_ERRORS = (UserError, OSError, DamageError)


class Restored(NamedTuple):
    """A checkpoint, with the verified arrays of each item that was read from it."""

    step: int
    checkpoint: Checkpoint
    arrays: dict[str, dict[str, Any]]

    @property
    def record(self) -> dict[str, Any]:
        """The trainer's record of its splits, its counts and its last scalars."""
        return dict(self.checkpoint.description["run"])


def restore_newest(
    saved: SavedRun, sharding_of: ShardingOf, items: Sequence[str] = ("params", "optimizer")
) -> Restored | None:
    """Reads the newest checkpoint that is not damaged, or returns None if the run has none.

    Each host reads only its own shards, once. Damaged checkpoints are noted in `saved.damaged`,
    and nothing is deleted.
    """
    steps, faults = saved.steps(), {}
    hosts.require_same({"the checkpoints": steps}, "put the workdir on storage that they share")
    for step in reversed(steps):
        folder = saved.folder / str(step)
        try:
            restored = _restore(step, folder, sharding_of, items)
        except DamageError as error:
            faults[step] = f"{folder} is damaged ({error})"
            continue
        for fault in faults.values():
            _LOG.warning("%s, so the run goes back to step %d.", fault, step)
        saved.damaged |= faults.keys()
        return restored
    if faults:
        raise UserError(
            f"{' and '.join(faults.values())}, and there is no other; restore a copy, or "
            f"remove {saved.folder} to do without."
        )
    return None


def _restore(
    step: int, folder: Location, sharding_of: ShardingOf, items: Sequence[str]
) -> Restored:
    with hosts.failing_together(*_READ_ERRORS):
        checkpoint = Checkpoint(folder)
        arrays = {item: checkpoint.read(item, sharding_of) for item in items}
    for item in items:  # Every host takes part in a digest, so all must have read their shards.
        with hosts.failing_together(*_READ_ERRORS):
            checkpoint.verify(item, arrays[item])
    return Restored(step, checkpoint, arrays)
