"""Makes a workdir's run.json, which says what made the run. docs/experiments.md explains it."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.config.schema import as_dict, flatten
from vit_jax.config.settings import Settings
from vit_jax.io.files import read_json, write_json
from vit_jax.io.storage import Location, as_path
from vit_jax.models.params.tree import parameter_count, shapes_of
from vit_jax.names import without_secrets
from vit_jax.ops import hardware
from vit_jax.recipes.stored import RECORD_FILE
from vit_jax.tasks.start import Data, Origin
from vit_jax.training import provenance
from vit_jax.weights.description import module_to_json
from vit_jax.weights.sources import hub_revision
from vit_jax.weights.weights import Weights


def describe_run(
    settings: Settings, data: Data, weights: Weights, total_steps: int
) -> dict[str, Any]:
    """Returns the entries about one run, from the settings and the weights that it really uses."""
    origin = Origin.of(settings, len(data.classes))
    source = origin.name if origin.seed is None else None
    repository, commit = (source and hub_revision(source)) or (None, None)
    splits = {"train": data.train, "validation": data.validation, "test": data.test}
    described: dict[str, Any] = {
        role: {"name": split.name, "images": split.size, "fingerprint": split.fingerprint}
        for role, split in splits.items()
        if split
    }
    contents = np.sort(data.owner.hashes(data.test)["digest"]).tobytes()
    described["test"]["contents"] = hashlib.sha256(contents).hexdigest()
    described["test"]["annotations"] = getattr(data.test, "label_fingerprint", None)
    described["is_named"] = not as_path(settings.dataset or ".").exists()  # As a TFDS set is.
    precision = {"precision": hardware.resolve_precision(settings.precision)}
    return {
        "weights": {"source": source, "hub_repository": repository, "hub_revision": commit},
        "data": described,
        "steps": total_steps,
        "parameters": parameter_count(shapes_of(weights.params)),
        "model": module_to_json(weights.module),
        "preprocessing": dataclasses.asdict(weights.preprocessing),
        "resolved": flatten(as_dict(settings)) | precision,
    }


def write_record(
    folder: Location, settings: Settings, entries: Mapping[str, Any], step: int
) -> None:
    """Starts the record of a run that is at `step`, or adds a resume to it.

    Args:
      folder: the workdir.
      settings: the settings as they were given.
      entries: what else is known by now. `vit-jax finetune` gives its plan before the run starts.
      step: the step that the run goes on from.
    """
    path, now = folder / RECORD_FILE, provenance.circumstances(settings, folder)
    stored = read_json(path) if path.exists() else {}
    if not stored:
        record = {**now, "resolved": flatten(as_dict(settings)), **entries, "resumes": []}
        record |= {"recorded_from_step": step} if step else {}  # An earlier release began it.
    elif stored.keys() >= entries.keys() or step:  # The run has started before.
        resume = {"step": step, **now}
        resolved, began_with = entries.get("resolved", {}), stored.get("resolved", {})
        resume["changed"] = {x: y for x, y in _masked(resolved).items() if began_with.get(x) != y}
        record = {**entries, **stored, "resumes": [*stored.get("resumes", ()), resume]}
    else:  # Only the plan was written so far.
        record = {**stored, **entries}
    write_json(path, _masked(record))


def _masked(value: Any) -> Any:
    """Returns JSON's form of a value, with stars for the secrets in any address."""
    if isinstance(value, Mapping):
        return {key: _masked(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_masked, value)]
    return without_secrets(value) if isinstance(value, str) else value
