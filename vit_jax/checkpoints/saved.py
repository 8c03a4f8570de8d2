"""The checkpoints in a workdir. docs/training.md describes their format."""

import json
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from vit_jax import models
from vit_jax.checkpoints.description import FORMAT_VERSION as FORMAT_VERSION  # Public here too.
from vit_jax.checkpoints.description import describe, rebuild, require_known_format
from vit_jax.checkpoints.weights import Weights, nest, param_shapes
from vit_jax.errors import UserError

FOLDER = "checkpoints"

_KEPT = 2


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
    ) -> None:
        """Adds a checkpoint, and deletes old ones but `keep`. `run` is the trainer's record."""
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(weights.params),
            optimizer=ocp.args.StandardSave(optimizer),
            description=ocp.args.JsonSave(describe(weights) | {"run": run}),
        )
        self._remove_leftovers()
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(self._folder / str(step), items)
        except Exception as error:  # Each of Orbax's layers fails in its own way.
            self._remove_leftovers()
            whole = f"that of step {self.steps()[-1]} is whole" if self.steps() else "there is none"
            raise UserError(
                f"Can't save step {step} in {self._folder} ({_cause(error)}); of earlier "
                f"checkpoints, {whole}. Make room, and run the same command again."
            ) from error
        for old in set(self.steps()[:-_KEPT]) - set(keep):
            self.delete(old)

    def _remove_leftovers(self) -> None:
        """Removes what a failed or killed save left."""
        for pattern in ("*.orbax-checkpoint-tmp*", "*.deleted"):
            for path in self._folder.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)

    def delete(self, step: int) -> None:
        """Removes a checkpoint. It loses its number first, so half of one is never read."""
        doomed = self._folder / f"{step}.deleted"
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree((self._folder / str(step)).rename(doomed))

    def run(self) -> dict[str, Any]:
        """The trainer's record in the newest checkpoint."""
        return dict(self._description()["run"])

    def weights(self, overrides: Mapping[str, Any]) -> Weights:
        """The model in the newest checkpoint."""
        stored, preprocessing, labels = rebuild(self._description())
        module = models.with_fields(stored, **overrides)
        shapes = param_shapes(stored)
        if param_shapes(module) != shapes:
            raise UserError(f"its arrays do not fit a model with {dict(overrides)}.")
        like = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
        return Weights(module, self._restore("params", nest(like)), preprocessing, labels)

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
            description = json.loads((newest / "description" / "metadata").read_bytes())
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
            raise _damaged(newest, error) from error


def locate(folder: Path) -> tuple[Path, int | None]:
    """The workdir and the step of one checkpoint's folder. Any other is taken as a workdir."""
    real = folder.resolve()
    if real.parent.name == FOLDER and real.name.isdigit() and (real / "params").is_dir():
        return real.parents[1], int(real.name)
    return folder, None


def _checkpointer() -> ocp.Checkpointer:
    """One that works alone. Orbax would otherwise wait for every host to do the same."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    arrays = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
        params=arrays,
        optimizer=arrays,
        description=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _cause(error: Exception) -> str:
    """The system's reason, which TensorStore puts deep in a long message."""
    reason = re.search(r": ([^:\[\]]+) \[os_error_code", str(error))
    return reason[1] if reason else str(error).partition("\n")[0][:160]


def _damaged(checkpoint: Path, error: Exception) -> UserError:
    return UserError(f"{checkpoint} is damaged ({_cause(error)}); remove it to use the one before.")
