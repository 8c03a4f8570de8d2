"""The checkpoints in a workdir. docs/training.md describes their format."""

import contextlib
import logging
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers

from vit_jax.checkpoints.adapt import with_overrides, with_scaled_head
from vit_jax.checkpoints.description import FORMAT_VERSION as FORMAT_VERSION  # Public here too.
from vit_jax.checkpoints.description import (
    describe,
    own_code,
    problem_of,
    rebuild,
    require_known_format,
)
from vit_jax.checkpoints.opened import Opened
from vit_jax.checkpoints.weights import Weights
from vit_jax.code_digest import changed_code, code_of
from vit_jax.errors import UserError, abridged
from vit_jax.files import json_object
from vit_jax.models.fields import is_stock
from vit_jax.models.head import Scaling
from vit_jax.models.params import abstract_params, param_shapes, shapes_of

_LOG = logging.getLogger(__name__)

FOLDER = "checkpoints"
BEST = "best"  # The folder, in a workdir, that has the checkpoint which `keep_best` chose.

_KEPT = 2
_DOOMED = "old.deleted"  # A checkpoint loses its number first, so half of one is never read.


class SavedRun:
    """The numbered checkpoints of one run. Orbax numbers a folder only once it is whole.

    With `step`, that checkpoint is read in place of the newest.
    """

    def __init__(self, workdir: Path, step: int | None = None) -> None:
        self._folder, self._step = workdir.resolve() / FOLDER, step

    def steps(self) -> list[int]:
        """The saved steps, oldest first."""
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdigit())

    def save(
        self,
        step: int,
        weights: Weights,
        optimizer: Any,
        run: Mapping[str, Any],
        keep: Collection[int] = (),
        scaling: Scaling | None = None,
    ) -> None:
        """Adds a checkpoint, and deletes old ones but `keep`. `run` is the trainer's record.

        `scaling` is applied to the head on loading, so that training can go on with the same bits.
        """
        description = describe(weights) | {"run": run, "head_scaling": scaling}
        if not is_stock(weights.module):
            description["shapes"] = shapes_of(weights.params)
            description["code"] = code_of(model=own_code(weights.module))
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(weights.params),
            description=ocp.args.JsonSave(description),
            **{} if optimizer is None else {"optimizer": ocp.args.StandardSave(optimizer)},
        )
        try:
            with self._manager(keep) as manager:
                manager.save(step, args=items, force=True)
        except Exception as error:  # Each of Orbax's layers fails in its own way.
            whole = f"that of step {self.steps()[-1]} is whole" if self.steps() else "there is none"
            raise UserError(
                f"Can't save step {step} in {self._folder} ({_cause(error)}); of earlier "
                f"checkpoints, {whole}. Make room, and run the same command again."
            ) from error

    def replace(
        self, step: int, weights: Weights, run: Mapping[str, Any], scaling: Scaling | None
    ) -> None:
        """Makes a later model the only checkpoint. It has no optimizer's state."""
        self.save(step, weights, None, run, scaling=scaling)
        for older in self.steps()[:-1]:
            self.delete(older)

    def delete(self, step: int) -> None:
        """Removes a checkpoint."""
        with self._manager() as manager:
            manager.delete(step)

    @contextlib.contextmanager
    def _manager(self, keep: Collection[int] = ()) -> Iterator[ocp.CheckpointManager]:
        kept = [checkpoint_managers.LatestN(_KEPT), checkpoint_managers.CustomSteps([*keep])]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=checkpoint_managers.AnyPreservationPolicy(kept),
            todelete_subdir=_DOOMED,
            create=False,  # With one host of several, Orbax leaves that to us.
            enable_async_checkpointing=False,
            save_root_metadata=False,
            multiprocessing_options=_alone(),
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        self._remove_leftovers()
        try:
            with ocp.CheckpointManager(
                self._folder, options=options, item_handlers=_handlers()
            ) as manager:
                yield manager
        finally:
            self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        """Removes old checkpoints, and what a failed or killed save left."""
        for pattern in ("*.orbax-checkpoint-tmp*", "*.deleted"):
            for path in self._folder.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)

    def run(self) -> dict[str, Any]:
        """The trainer's record in the newest checkpoint."""
        return dict(self._description()["run"])

    def weights(self, overrides: Mapping[str, Any]) -> Weights:
        """The model in the newest checkpoint."""
        weights, scaling = self.weights_in_training(), self.scaling()
        return with_overrides(with_scaled_head(weights, scaling) if scaling else weights, overrides)

    def scaling(self) -> Scaling | None:
        """From the outputs of `weights_in_training` to those of `weights`."""
        stored = self._description().get("head_scaling")
        return Scaling.of(*stored) if stored else None

    def weights_in_training(self) -> Weights:
        """What a run goes on from."""
        module, preprocessing, labels = rebuild(self._description())
        self._require_arrays(param_shapes(module, preprocessing.size), type(module).__name__)
        params = self._restore("params", abstract_params(module, preprocessing.size))
        if changed_code(self._description().get("code", {}), code_of(model=own_code(module))):
            _LOG.warning("The model's code has changed since %s was saved.", self._newest())
        return Weights(module, params, preprocessing, labels, problem_of(self._description()))

    def backbone(self) -> dict[str, Any]:
        """The description of the model in the newest checkpoint, or of its backbone."""
        description = self._description()
        backbone = description["module"].get("backbone")
        return backbone if isinstance(backbone, dict) else description

    def _require_arrays(self, shapes: Mapping[str, Any], name: str) -> None:
        """The description of a user's class has the shapes, since its code may have changed."""
        stored = {x: tuple(y) for x, y in self._description().get("shapes", shapes).items()}
        if wrong := [x for x in {**stored, **shapes} if stored.get(x) != shapes.get(x)]:
            raise UserError(
                f"{name}'s code has changed since {self._newest()} was saved, in the parameters "
                f"{abridged(wrong, 3)}; undo that, or train it in a new workdir."
            )

    def optimizer(self, like: Any) -> Any:
        """The optimizer's state in the newest checkpoint, in the structure of `like`."""
        return self._restore("optimizer", like)

    def _newest(self) -> Path:
        steps = self.steps()
        if not steps:
            raise UserError("its run has not saved a checkpoint yet.")
        return self._folder / str(self._step or steps[-1])

    def _description(self) -> dict[str, Any]:
        newest = self._newest()
        try:
            description = json_object((newest / "description" / "metadata").read_bytes())
        except (OSError, ValueError) as error:
            raise _damaged(newest, error) from error
        require_known_format(description, newest)
        return dict(description)

    def _restore(self, item: str, like: Any) -> Any:
        newest = self._newest()
        on_host = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), like)
        wanted = ocp.args.Composite(**{item: ocp.args.StandardRestore(on_host)})
        try:
            with _checkpointer() as checkpointer:
                return checkpointer.restore(newest, wanted)[item]
        except Exception as error:  # Orbax reports unreadable arrays as a bare Exception.
            unless = ", unless the optimizer's code has changed" * (item == "optimizer")
            raise _damaged(newest, error, unless) from error


def locate(folder: Path) -> tuple[Path, int | None]:
    """The workdir and the step of one checkpoint's folder. Any other is taken as a workdir."""
    real = folder.resolve()
    if real.parent.name == FOLDER and real.name.isdigit() and (real / "params").is_dir():
        return real.parents[1], int(real.name)
    return folder, None


def workdir_of(folder: Path) -> Path:
    """That of a checkpoint's folder, or of `BEST`."""
    found = locate(folder)[0].resolve()
    return found.parent if found.name == BEST and not (found / "config.json").exists() else found


def knows(opened: Opened) -> bool:
    """Whether it is a workdir, or one of its checkpoints."""
    return (locate(opened.path)[0] / FOLDER).is_dir()


def read(opened: Opened, overrides: Mapping[str, Any]) -> Weights:
    """The model in that checkpoint, or in the newest."""
    return SavedRun(*locate(opened.path)).weights(overrides)


def _alone() -> ocp.options.MultiprocessingOptions:
    """Orbax would otherwise wait for every host to do the same."""
    host = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})


def _handlers() -> dict[str, Any]:
    arrays = ocp.StandardCheckpointHandler(multiprocessing_options=_alone())
    text = ocp.JsonCheckpointHandler(multiprocessing_options=_alone())
    return {"params": arrays, "optimizer": arrays, "description": text}


def _checkpointer() -> ocp.Checkpointer:
    """For reading. A manager would look into every checkpoint, and so stop at a damaged one."""
    options = ocp.CompositeOptions(multiprocessing_options=_alone())
    handler = ocp.CompositeCheckpointHandler(composite_options=options, **_handlers())
    return ocp.Checkpointer(handler, multiprocessing_options=_alone())


def _cause(error: Exception) -> str:
    """The system's reason, which TensorStore puts deep in a long message."""
    reason = re.search(r": ([^:\[\]]+) \[os_error_code", str(error))
    return reason[1] if reason else str(error).partition("\n")[0][:160]


def _damaged(checkpoint: Path, error: Exception, unless: str = "") -> UserError:
    return UserError(
        f"{checkpoint} is damaged ({_cause(error)}){unless}; remove it to use the one before."
    )
