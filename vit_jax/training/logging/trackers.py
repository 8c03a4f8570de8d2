"""Sends a run to Weights & Biases or MLflow. Their own environment variables say where it goes."""

import functools
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

from vit_jax.config.schema import flatten
from vit_jax.io.files import cache_folder
from vit_jax.io.storage import is_bucket
from vit_jax.names import without_secrets

Ending = Literal["finished", "stopped", "failed"]

_PROJECT = "vit_jax"


class Tracker(Protocol):
    """A run in a tracker. It is opened with the `id` of the run to continue, or with None."""

    id: str

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """Adds the metrics of a step, which is later than all before it."""

    def conclude(self, step: int, results: Mapping[str, Any]) -> None:
        """Adds the run's final results."""

    def close(self, ending: Ending) -> None:
        """Sends what is left, and marks how the run ended."""


class WandbRun:
    """A `Tracker` whose files are in WANDB_DIR, or else the workdir, or the cache for a bucket."""

    def __init__(self, folder: Path, config: Mapping[str, Any], id: str | None) -> None:
        import wandb

        settings: dict[str, Any] = {"console": "off"}  # It would wrap the progress bar's stream.
        if any(without_secrets(argument) != argument for argument in sys.argv):
            settings["x_disable_meta"] = True  # W&B's record of the system has the command line.
        start = functools.partial(
            wandb.init,
            resume="allow",
            reinit="create_new",  # The caller may have a run of its own.
            project=os.environ.get("WANDB_PROJECT") or _PROJECT,
            name=os.environ.get("WANDB_NAME") or _as_text(str(folder)),
            dir=os.environ.get("WANDB_DIR") or (cache_folder() if is_bucket(folder) else folder),
            settings=settings,
        )
        self.id = id or uuid.uuid4().hex
        try:
            self._run = start(id=self.id)
        except wandb.Error as error:  # The server never takes the ID of a deleted run again.
            if not (id and "deleted" in str(error)):
                raise
            self.id = uuid.uuid4().hex
            self._run = start(id=self.id)
        self._run.config.update(dict(config), allow_val_change=True)

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """Adds a step's metrics."""
        self._run.log(dict(scalars), step=step, commit=True)

    def conclude(self, step: int, results: Mapping[str, Any]) -> None:
        """Adds the results to the run's summary."""
        self._run.summary.update({f"results/{name}": x for name, x in results.items()})

    def close(self, ending: Ending) -> None:
        """Ends the run. The summary says how, since an exit code shows only success or failure."""
        self._run.summary["status"] = ending
        self._run.finish(exit_code={"finished": 0, "stopped": 255, "failed": 1}[ending])


class MlflowRun:
    """A `Tracker` with a client of its own, which leaves the caller's active run alone."""

    def __init__(self, folder: Path, config: Mapping[str, Any], id: str | None) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        self._client = mlflow.MlflowClient()
        run = self._find_run(id)
        run = run or self._client.create_run(self._experiment_id(), run_name=_as_text(str(folder)))
        self.id, first = run.info.run_id, run.data.params
        self._client.update_run(self.id, status="RUNNING")
        # MLflow's parameters can't change, so a key that has changed on a resume becomes a tag.
        now = {_as_key(name): _as_text(x) for name, x in flatten(config).items()}
        params = [Param(name, x) for name, x in now.items() if name not in first]
        tags = [RunTag(f"resumed.{name}", x) for name, x in now.items() if first.get(name, x) != x]
        self._client.log_batch(self.id, params=params, tags=tags)

    def _find_run(self, id: str | None) -> Any:
        """Returns the run with this ID, or None if it was deleted or is in another store."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(id) if id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> str:
        if id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """Adds a step's metrics."""
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        metrics = [Metric(_as_key(name), float(x), now, step) for name, x in scalars.items()]
        self._client.log_batch(self.id, metrics)

    def conclude(self, step: int, results: Mapping[str, Any]) -> None:
        """Adds the results: numbers as metrics, and the rest as tags."""
        named = {f"results/{name}": x for name, x in results.items()}
        numbers = {name: x for name, x in named.items() if isinstance(x, int | float)}
        self.log(step, numbers)
        for name in named.keys() - numbers.keys():
            self._client.set_tag(self.id, _as_key(name), _as_text(named[name]))

    def close(self, ending: Ending) -> None:
        """Ends the run with the matching status."""
        status = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[ending]
        self._client.set_terminated(self.id, status)


# Each name is also that of the package, and of the extra that installs it.
TRACKERS: dict[str, Callable[[Path, Mapping[str, Any], str | None], Tracker]] = {
    "wandb": WandbRun,
    "mlflow": MlflowRun,
}


def _as_key(name: str) -> str:
    """Returns a name with only the characters and the length that MLflow accepts."""
    return re.sub(r"[^\w./ -]", "_", name)[:250]


def _as_text(value: Any) -> str:
    """Returns a value as valid UTF-8, within MLflow's limit on length."""
    text = value if isinstance(value, str) else json.dumps(value)
    return text.encode(errors="backslashreplace").decode()[:6000]
