"""Keeping a tracker level with a workdir. The workdir is the record, so a tracker may fail."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vit_jax.errors import MissingExtraError, StoppedError
from vit_jax.io.files import read_json, write_json
from vit_jax.io.storage import Location
from vit_jax.names import without_secrets
from vit_jax.training.logging.metrics_file import METRICS_FILE, read_metrics
from vit_jax.training.logging.trackers import TRACKERS, Ending, Tracker

_LOG = logging.getLogger(__name__)

Row = Mapping[str, float]


def require_installed(name: str | None) -> None:
    """A folder of that name, such as the one that wandb leaves, is not the package."""
    if name and not getattr(importlib.util.find_spec(name), "origin", None):
        raise MissingExtraError(f"tracker={name}", name)


def record_name(name: str) -> str:
    """The workdir's file on a tracker's run."""
    return f"{name}_run.json"


@contextlib.contextmanager
def tracked(
    name: str | None,
    folder: Location,
    config: Mapping[str, Any],
    results: Location,
    local: Path | None = None,
) -> Iterator[Callable[[Row], None]]:
    """Yields a function for each new line of the metrics. How the block ends, the run does.

    `local` is where the metrics and the tracker's record are written, if not in `folder` itself.
    """
    if name is None:
        yield lambda _: None
        return
    copy = _Copy(name, folder, results, local or folder)
    copy.open(_public(config))
    ending: Ending = "failed"
    try:
        yield copy.add
        ending = "finished"
    except (StoppedError, KeyboardInterrupt):
        ending = "stopped"
        raise
    finally:
        copy.close(ending)


def _public(value: Any) -> Any:
    """Returns a config or results without the passwords and tokens of any address in them."""
    if isinstance(value, Mapping):
        return {_public(key): _public(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_public(x) for x in value]
    return without_secrets(value) if isinstance(value, str) else value


class _Copy:
    """Its record in the workdir has the tracker's run, and how much of the workdir that has."""

    def __init__(self, name: str, folder: Location, results: Location, local: Path) -> None:
        self._name, self._folder, self._results = name, folder, results
        self._path, self._metrics = local / record_name(name), local / METRICS_FILE
        self._record: dict[str, Any] = {"id": None, "step": 0, "has_results": False}
        self._run: Tracker | None = None
        self._is_behind = False

    def open(self, config: Mapping[str, Any]) -> None:
        """Starts the tracker's run or goes on with it, unless it is complete."""
        with self._at_worst_a_warning():
            if self._path.exists():
                self._record |= read_json(self._path)
            if self._record["has_results"] and self._results.exists():
                return
            self._run = TRACKERS[self._name](self._folder, config, self._record["id"])
            if self._run.id != self._record["id"]:
                self._note(id=self._run.id, step=0, has_results=False)
            self._catch_up(self._run)

    def add(self, row: Row) -> None:
        """After a failure nothing is tried until the end, since each try may take minutes."""
        if self._run and not self._is_behind:
            with self._at_worst_a_warning():
                self._send(self._run, row)

    def close(self, ending: Ending) -> None:
        """Sends the results, and whatever a failure held back."""
        if not self._run:
            return
        with self._at_worst_a_warning():
            try:
                if self._is_behind:
                    self._catch_up(self._run)
                if ending == "finished":
                    self._run.conclude(self._record["step"], _public(read_json(self._results)))
            finally:
                self._run.close(ending)
            self._note(has_results=ending == "finished")

    def _catch_up(self, run: Tracker) -> None:
        for row in read_metrics(self._metrics):
            self._send(run, row)

    def _send(self, run: Tracker, row: Row) -> None:
        """A run that resumes from an earlier checkpoint reports some steps again."""
        if (step := int(row["step"])) > self._record["step"]:
            run.log(step, {name: x for name, x in row.items() if name != "step"})
            self._note(step=step)

    def _note(self, **facts: Any) -> None:
        self._record |= facts
        write_json(self._path, self._record)

    @contextlib.contextmanager
    def _at_worst_a_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Another's client and server may fail in any way.
            self._is_behind = True
            _LOG.warning(
                "%s failed (%s: %s). The workdir has everything, and the same command sends what "
                "the tracker lacks.",
                *(self._name, type(error).__name__, error),
            )
