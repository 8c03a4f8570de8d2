"""The checkpoints in a workdir. docs/training.md describes their format."""

import contextlib
import errno
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from vit_jax.checkpoints import checksummed
from vit_jax.checkpoints.checksummed import ALONE, Checksummed, DamageError, Writer
from vit_jax.checkpoints.orbax_folder import OrbaxFolder
from vit_jax.code_digest import changed_code, code_of
from vit_jax.errors import UserError, abridged
from vit_jax.io import storage
from vit_jax.io.storage import Location
from vit_jax.models.fields import is_stock
from vit_jax.models.head import Scaling
from vit_jax.models.params.tree import abstract_params, param_shapes, shapes_of
from vit_jax.weights.adapt import with_overrides, with_scaled_head
from vit_jax.weights.description import (
    describe,
    own_code,
    problem_of,
    rebuild,
    require_known_format,
)
from vit_jax.weights.reader import Opened
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

FOLDER = "checkpoints"
BEST = "best"  # The folder, in a workdir, that has the checkpoint which `keep_best` chose.

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Checkpoint = Checksummed | OrbaxFolder


class SavedRun:
    """The numbered checkpoints of one run. One that is not yet whole does not count.

    With `step`, that checkpoint is read in place of the newest. A save leaves the newest `kept`.
    """

    def __init__(self, workdir: Location, step: int | None = None, kept: int = 2) -> None:
        self.folder, self._step, self._kept = workdir.resolve() / FOLDER, step, kept
        self._damaged: set[int] = set()

    def steps(self) -> list[int]:
        """The saved steps, oldest first."""
        return [step for step in self._numbers() if self.has(step)]

    def has(self, step: int) -> bool:
        """Whether that step's checkpoint is whole, and not known to be damaged."""
        names = _names(self.folder / str(step))
        return step not in self._damaged and not checksummed.is_unfinished(names)

    def save(
        self,
        step: int,
        weights: Weights,
        optimizer: Any,
        run: Mapping[str, Any],
        keep: Collection[int] = (),
        scaling: Scaling | None = None,
        writer: Writer = ALONE,
    ) -> None:
        """Adds a checkpoint, and deletes old ones but `keep`. `run` is the trainer's record.

        `scaling` is applied to the head on loading, so that training can go on with the same bits.
        A `writer` that is not `ALONE` gives its own `Share`s, once the first host has run `tidy`.
        """
        description = describe(weights) | {"run": run, "head_scaling": scaling}
        if not is_stock(weights.module):
            description["shapes"] = shapes_of(weights.params)
            description["code"] = code_of(model=own_code(weights.module))
        items = {"params": weights.params} | ({} if optimizer is None else {"optimizer": optimizer})
        if self.has(step):
            raise UserError(f"{self.folder} already has a checkpoint of step {step}.")
        steps = self.steps()
        try:
            if writer is ALONE:
                self.tidy()
            checksummed.write(self.folder / str(step), items, description, writer)
        except OSError as error:
            whole = f"that of step {steps[-1]} is whole" if steps else "there is none"
            remedy = "Make room" if error.errno in _NO_ROOM else "Mend that"
            raise UserError(
                f"Can't save step {step} in {self.folder} ({error.strerror or error}); of earlier "
                f"checkpoints, {whole}. {remedy}, and run the same command again."
            ) from error
        self._damaged.discard(step)
        if writer.host == 0:
            self.prune(keep)

    def prune(self, keep: Collection[int] = ()) -> None:
        """Deletes old checkpoints but `keep`. Only whole ones count as newer."""
        try:
            for step in set(self.steps()[: -self._kept]) - set(keep):
                self.delete(step)
        except OSError as error:
            _LOG.warning("Can't delete an old checkpoint in %s (%s).", self.folder, error)

    def delete(self, step: int) -> None:
        """Removes a checkpoint. What a reader needs goes first, so half of one is never read."""
        folder = self.folder / str(step)
        is_link = not storage.is_bucket(folder) and folder.is_symlink()
        names = [] if is_link else _names(folder)  # A link's files are another workdir's.
        for marker in checksummed.markers(names):
            storage.remove(folder / marker[0])
        if "description" in names:  # Formats 1 to 3 have no markers.
            storage.remove(folder / "description")
        storage.remove(folder)

    def tidy(self) -> None:
        """Removes what a failed or killed save left, and what `skip_damaged` passed over.

        No host may be saving meanwhile.
        """
        for name in _names(self.folder):
            if ".orbax-checkpoint-tmp" in name or name.endswith(".deleted"):  # Formats 1 to 3.
                storage.remove(self.folder / name)
        for step in self._numbers():
            if not self.has(step):
                _LOG.info("Removing %s, which is not whole.", self.folder / str(step))
                self.delete(step)

    def skip_damaged(self) -> None:
        """Checks all of the newest checkpoint, and goes back until one is sound. None is lost."""
        faults = {}
        for step in reversed(self.steps()):
            checkpoint = self._open(step)
            try:
                require_known_format(checkpoint.description(), checkpoint.folder)
                checkpoint.verify()
            except DamageError as error:
                faults[step] = f"{checkpoint.folder} is damaged ({error})"
                continue
            for fault in faults.values():
                _LOG.warning("%s, so the run goes back to step %d.", fault, step)
            self._damaged |= faults.keys()
            return
        if faults:
            raise UserError(
                f"{' and '.join(faults.values())}, and there is no other; restore a copy, or "
                f"remove {self.folder} to do without."
            )

    def run(self) -> dict[str, Any]:
        """The trainer's record in the newest checkpoint."""
        with self._reading() as (_, description):
            return dict(description["run"])

    def weights(self, overrides: Mapping[str, Any]) -> Weights:
        """The model in the newest checkpoint."""
        with self._reading() as (checkpoint, description):
            weights, scaling = _weights(checkpoint, description), _scaling(description)
        return with_overrides(with_scaled_head(weights, scaling) if scaling else weights, overrides)

    def scaling(self) -> Scaling | None:
        """From the outputs of `weights_in_training` to those of `weights`."""
        with self._reading() as (_, description):
            return _scaling(description)

    def weights_in_training(self) -> Weights:
        """What a run goes on from."""
        with self._reading() as (checkpoint, description):
            return _weights(checkpoint, description)

    def backbone(self) -> dict[str, Any]:
        """The description of the model in the newest checkpoint, or of its backbone."""
        with self._reading() as (_, description):
            backbone = description["module"].get("backbone")
        return backbone if isinstance(backbone, dict) else description

    def optimizer(self, like: Any) -> Any:
        """The optimizer's state in the newest checkpoint, in the structure of `like`."""
        with self._reading(", unless the optimizer's code has changed") as (checkpoint, _):
            return checkpoint.restore("optimizer", like)

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in _names(self.folder) if name.isdecimal())

    def _open(self, step: int) -> Checkpoint:
        folder = self.folder / str(step)
        if checksummed.is_unfinished(names := _names(folder)):
            raise UserError(f"{folder} is not whole: it is being saved, or its save was cut off.")
        return Checksummed(folder, names) if checksummed.markers(names) else OrbaxFolder(folder)

    @contextlib.contextmanager
    def _reading(self, unless: str = "") -> Iterator[tuple[Checkpoint, dict[str, Any]]]:
        """Yields the newest checkpoint and its description, and names any damage in it."""
        if not (steps := [self._step] if self._step else self.steps()):
            raise UserError("its run has not saved a checkpoint yet.")
        checkpoint = self._open(steps[-1])
        try:
            description = checkpoint.description()
            require_known_format(description, checkpoint.folder)
            yield checkpoint, description
        except DamageError as error:
            remedy = "remove it to use the one before" if steps[:-1] else "restore it from a copy"
            raise UserError(
                f"{checkpoint.folder} is damaged ({error}){unless}; {remedy}."
            ) from error


def _names(folder: Location) -> list[str]:
    """Another process may have deleted the folder since it was listed."""
    try:
        return [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _weights(checkpoint: Checkpoint, description: Mapping[str, Any]) -> Weights:
    module, preprocessing, labels = rebuild(description)
    shapes = param_shapes(module, preprocessing.size)
    # The description of a user's class has the shapes, since its code may have changed.
    stored = {x: tuple(y) for x, y in description.get("shapes", shapes).items()}
    if wrong := [x for x in {**stored, **shapes} if stored.get(x) != shapes.get(x)]:
        raise UserError(
            f"{type(module).__name__}'s code has changed since {checkpoint.folder} was saved, in "
            f"the parameters {abridged(wrong, 3)}; undo that, or train it in a new workdir."
        )
    params = checkpoint.restore("params", abstract_params(module, preprocessing.size))
    if changed_code(description.get("code", {}), code_of(model=own_code(module))):
        _LOG.warning("The model's code has changed since %s was saved.", checkpoint.folder)
    return Weights(module, params, preprocessing, labels, problem_of(description))


def _scaling(description: Mapping[str, Any]) -> Scaling | None:
    stored = description.get("head_scaling")
    return Scaling.of(*stored) if stored else None


def locate(folder: Location) -> tuple[Location, int | None]:
    """The workdir and the step of one checkpoint's folder. Any other is taken as a workdir."""
    real = folder.resolve()
    if real.parent.name == FOLDER and real.name.isdecimal() and (real / "description").is_dir():
        return real.parent.parent, int(real.name)
    return folder, None


def workdir_of(folder: Location) -> Location:
    """That of a checkpoint's folder, or of `BEST`."""
    found = locate(folder)[0].resolve()
    return found.parent if found.name == BEST and not (found / "config.json").exists() else found


def knows(opened: Opened) -> bool:
    """Whether it is a workdir, or one of its checkpoints."""
    return (locate(opened.path)[0] / FOLDER).is_dir() or _is_checkpoint(opened.path)


def read(opened: Opened, overrides: Mapping[str, Any]) -> Weights:
    """The model in that checkpoint, or in the newest."""
    workdir, step = locate(opened.path)
    if _is_checkpoint(workdir):
        raise UserError(f"it is one checkpoint of a run; put it at FOLDER/{FOLDER}/STEP.")
    return SavedRun(workdir, step).weights(overrides)


def _is_checkpoint(folder: Location) -> bool:
    return (folder / checksummed.DESCRIPTION).is_file()
