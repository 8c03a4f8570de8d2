"""The numbered checkpoints in a workdir: saving, listing, deleting and loading them."""

import contextlib
import errno
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax

from vit_jax.checkpoints import checkpoint, older_formats
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.checkpoints.digests import DamageError
from vit_jax.errors import UserError
from vit_jax.io import storage
from vit_jax.io.storage import Location
from vit_jax.models.head import Scaling
from vit_jax.weights.adapt import with_overrides, with_scaled_head
from vit_jax.weights.reader import OpenedSource
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

FOLDER = "checkpoints"
BEST = "best"  # The folder, in a workdir, that has the checkpoint which `keep_best` chose.

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Given the saved steps, returns those that must stay beside the newest.
StepsToKeep = Callable[[Sequence[int]], Collection[int]]


class SavedRun:
    """The checkpoints of one run. One that is not yet whole does not count.

    Args:
      workdir: the folder that holds `checkpoints/`.
      step: the checkpoint to read. By default it is the newest.
      kept: how many of the newest checkpoints a save leaves.

    Attributes:
      damaged: the steps that a resume has passed over. They don't count, and `tidy` removes them.
    """

    def __init__(self, workdir: Location, step: int | None = None, kept: int = 2) -> None:
        self.folder, self._step, self._kept = workdir.resolve() / FOLDER, step, kept
        self.damaged: set[int] = set()

    def steps(self) -> list[int]:
        """Returns the saved steps, oldest first."""
        names = checkpoint.names_in(self.folder)
        return sorted(int(name) for name in names if name.isdecimal() and self._has(int(name)))

    def save(self, step: int, weights: Weights, optimizer: Any, run: Mapping[str, Any]) -> None:
        """Adds a checkpoint, and returns once it is whole."""
        self.prepare_save(step)
        self.start_save(step, weights, optimizer, run)()

    def prepare_save(self, step: int) -> None:
        """Makes way for a checkpoint. One host must call this before all call `start_save`."""
        if self._has(step):
            raise UserError(f"{self.folder} already has a checkpoint of step {step}.")
        with self._saving(step):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.delete(step)

    def start_save(
        self,
        step: int,
        weights: Weights,
        optimizer: Any,
        run: Mapping[str, Any],
        scaling: Scaling | None = None,
        keep: StepsToKeep = lambda _: (),
    ) -> Callable[[], None]:
        """Starts a save, and returns a function that waits for it and then deletes old ones.

        `run` is the trainer's record. `scaling` is applied to the head only on loading, so that
        training can go on with the same bits.
        """
        folder, record = self.folder / str(step), {"run": run, "head_scaling": scaling}
        with self._saving(step):
            wait = checkpoint.start_write(folder, weights, optimizer, record)

        def finish() -> None:
            with self._saving(step):
                wait()
            self.damaged.discard(step)
            if jax.process_index() == 0:
                with self._saving(step):
                    _copy_record(folder)
                checkpoint.flush_to_disk(folder)
                self._delete_old(keep)

        return finish

    def delete(self, step: int) -> None:
        """Removes a checkpoint, if it is there."""
        checkpoint.delete(self.folder / str(step))

    def tidy(self) -> None:
        """Removes damaged checkpoints, and what a failed save left. No host may be saving."""
        for name in checkpoint.names_in(self.folder):
            if older_formats.LEFTOVER.fullmatch(name):
                storage.remove(self.folder / name)
            elif name.isdecimal() and not self._has(int(name)):
                _LOG.info("Removing %s, which is not whole.", self.folder / name)
                self.delete(int(name))

    def description(self) -> dict[str, Any]:
        """Reads the JSON that describes the checkpoint's model and its run."""
        with self._reading() as opened:
            return opened.description

    def weights(self, overrides: Mapping[str, Any]) -> Weights:
        """Reads the checkpoint's model, with its head scaled and `overrides` applied."""
        with self._reading() as opened:
            arrays = opened.read("params")
            opened.verify("params", arrays)
        weights, scaling = opened.weights(arrays), opened.head_scaling()
        return with_overrides(with_scaled_head(weights, scaling) if scaling else weights, overrides)

    def optimizer(self, like: Any) -> Any:
        """Reads the checkpoint's optimizer state into NumPy, in the structure of `like`."""
        with self._reading() as opened:
            arrays = opened.read("optimizer")
            opened.verify("optimizer", arrays)
        return opened.as_tree("optimizer", arrays, like)

    def _has(self, step: int) -> bool:
        return step not in self.damaged and checkpoint.is_whole(self.folder / str(step))

    def _delete_old(self, keep: StepsToKeep) -> None:
        try:
            steps = self.steps()
            for step in set(steps[: -self._kept]) - set(keep(steps)):
                self.delete(step)
        except OSError as error:
            _LOG.warning("Can't delete an old checkpoint in %s (%s).", self.folder, error)

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        """Turns the failure of a save into a message."""
        try:
            yield
        except OSError as error:
            earlier = [saved for saved in self.steps() if saved != step]
            whole = f"that of step {earlier[-1]} is whole" if earlier else "there is none"
            remedy = "Make room" if error.errno in _NO_ROOM else "Mend that"
            raise UserError(
                f"Can't save step {step} in {self.folder} ({error.strerror or error}); of earlier "
                f"checkpoints, {whole}. {remedy}, and run the same command again."
            ) from error

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Checkpoint]:
        """Opens the checkpoint, and turns any damage in it into a message."""
        steps = [self._step] if self._step else self.steps()
        if not steps:
            raise UserError("its run has not saved a checkpoint yet.")
        folder = self.folder / str(steps[-1])
        if not checkpoint.is_whole(folder):
            raise UserError(f"{folder} is not whole: it is being saved, or its save was cut off.")
        try:
            yield Checkpoint(folder)
        except DamageError as error:
            remedy = "remove it to use the one before" if steps[:-1] else "restore it from a copy"
            raise UserError(f"{folder} is damaged ({error}); {remedy}.") from error


def locate(folder: Location) -> tuple[Location, int | None]:
    """Returns the workdir and step of a checkpoint's folder. Any other is taken as a workdir."""
    real = folder.resolve()
    has_description = (real / checkpoint.DESCRIPTION).parent.is_dir()  # Even a damaged one.
    if real.parent.name == FOLDER and real.name.isdecimal() and has_description:
        return real.parent.parent, int(real.name)
    return folder, None


def workdir_of(folder: Location) -> Location:
    """Returns the workdir, given the workdir itself, its `best` or one of its checkpoints."""
    found = locate(folder)[0].resolve()
    return found.parent if found.name == BEST and not (found / "config.json").exists() else found


def knows(opened: OpenedSource) -> bool:
    """Returns whether a source of weights is a workdir, or one of its checkpoints."""
    return (locate(opened.path)[0] / FOLDER).is_dir() or _is_checkpoint(opened.path)


def read(opened: OpenedSource, overrides: Mapping[str, Any]) -> Weights:
    """Reads the model in a checkpoint, or in a workdir's newest one."""
    workdir, step = locate(opened.path)
    if _is_checkpoint(workdir):
        raise UserError(f"it is one checkpoint of a run; put it at FOLDER/{FOLDER}/STEP.")
    return SavedRun(workdir, step).weights(overrides)


def _copy_record(folder: Location) -> None:
    """Gives a checkpoint its workdir's record of seen images, so that any copy of it has one."""
    if (record := workdir_of(folder) / checkpoint.SEEN_FILE).exists():
        storage.write_whole(folder / checkpoint.SEEN_FILE, record.read_bytes())


def _is_checkpoint(folder: Location) -> bool:
    return (folder / checkpoint.DESCRIPTION).is_file()
