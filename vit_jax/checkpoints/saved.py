"""The checkpoints in a workdir. docs/training.md describes their format."""

import dataclasses
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from vit_jax import models
from vit_jax.checkpoints.weights import Weights, nest, param_shapes
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError

FORMAT_VERSION = 1
FOLDER = "checkpoints"

_KEPT = 2
_FAMILIES = {"vit": models.VisionTransformer, "pvt": models.PyramidVisionTransformer}


class SavedRun:
    """The numbered checkpoints of one run. Orbax numbers a folder only once it is whole."""

    def __init__(self, workdir: Path) -> None:
        self._folder = workdir.resolve() / FOLDER

    def steps(self) -> list[int]:
        """The saved steps, oldest first."""
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdigit())

    def save(self, step: int, weights: Weights, optimizer: Any, run: Mapping[str, Any]) -> None:
        """Adds a checkpoint, then deletes the oldest. `run` is the trainer's own record."""
        module = weights.module
        fields = models.fields_of(module) | {"precision": "float32"}
        del fields["remat"], fields["scan_layers"]  # They belong to the run, not to the weights.
        description = {
            "format_version": FORMAT_VERSION,
            "family": next(name for name, kind in _FAMILIES.items() if isinstance(module, kind)),
            "module": fields,
            "preprocessing": dataclasses.asdict(weights.preprocessing),
            "labels": weights.labels,
            "run": run,
        }
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(weights.params),
            optimizer=ocp.args.StandardSave(optimizer),
            description=ocp.args.JsonSave(description),
        )
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            checkpointer.save(self._folder / str(step), items)
        for old in self.steps()[:-_KEPT]:
            self.delete(old)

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
        description = self._description()
        fields = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in description["module"].items()
        }
        stored = _FAMILIES[description["family"]](**fields)
        module = models.with_fields(stored, **overrides)
        shapes = param_shapes(stored)
        if param_shapes(module) != shapes:
            raise UserError(f"its arrays do not fit a model with {dict(overrides)}.")
        like = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
        labels = description["labels"]
        return Weights(
            module,
            self._restore("params", nest(like)),
            Preprocessing(**description["preprocessing"]),
            labels and tuple(labels),
        )

    def optimizer(self, like: Any) -> Any:
        """The optimizer's state in the newest checkpoint, in the structure of `like`."""
        return self._restore("optimizer", like)

    def _newest(self) -> Path:
        steps = self.steps()
        if not steps:
            raise UserError("its run has not saved a checkpoint yet.")
        return self._folder / str(steps[-1])

    def _description(self) -> dict[str, Any]:
        newest = self._newest()
        try:
            description = json.loads((newest / "description" / "metadata").read_bytes())
        except (OSError, ValueError) as error:
            raise _damaged(newest, error) from error
        if description["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{newest} has format {description['format_version']}, and this release reads "
                f"up to {FORMAT_VERSION}; upgrade vit_jax."
            )
        return dict(description)

    def _restore(self, item: str, like: Any) -> Any:
        newest = self._newest()
        on_host = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), like)
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                return checkpointer.restore(newest / item, on_host)
        except Exception as error:  # Orbax reports unreadable arrays as a bare Exception.
            raise _damaged(newest, error) from error


def _damaged(checkpoint: Path, error: Exception) -> UserError:
    cause = str(error).partition("\n")[0][:160]
    return UserError(f"{checkpoint} is damaged ({cause}); remove it to use the one before.")
