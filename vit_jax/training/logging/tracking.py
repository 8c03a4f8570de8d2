"""Copies a workdir's metrics and results to a tracker, whose failures never stop the run."""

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
    """Raises if a tracker's package is missing. A folder of that name is not taken for it."""
    if name and not getattr(importlib.util.find_spec(name), "origin", None):
        raise MissingExtraError(f"tracker={name}", name)


def record_name(name: str) -> str:
    """Returns the name of the workdir's file that says what a tracker has been sent."""
    return f"{name}_run.json"


@contextlib.contextmanager
def tracked(
    name: str | None,
    folder: Location,
    config: Mapping[str, Any],
    results: Location,
    local: Path | None = None,
) -> Iterator[Callable[[Row], None]]:
    """Yields a function that sends one row of metrics to the tracker `name`, if there is one.

    The tracker's run ends with the block, and then gets the file `results`. `local` is where the
    metrics and the tracker's record are written, if that is not `folder` itself.
    """
    if name is None:
        yield lambda _: None
        return
    sender = _Sender(name, folder, results, local or folder)
    sender.open(_hide_secrets(config))
    ending: Ending = "failed"
    try:
        yield sender.add
        ending = "finished"
    except (StoppedError, KeyboardInterrupt):
        ending = "stopped"
        raise
    finally:
        sender.close(ending)


def _hide_secrets(value: Any) -> Any:
    """Returns a config or results without the passwords and tokens of any address in them."""
    if isinstance(value, Mapping):
        return {_hide_secrets(key): _hide_secrets(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_hide_secrets(x) for x in value]
    return without_secrets(value) if isinstance(value, str) else value


class _Sender:
    """Sends rows to a tracker, and records in the workdir its run's ID and how much that has."""

    def __init__(self, name: str, folder: Location, results: Location, local: Path) -> None:
        self._name, self._folder, self._results = name, folder, results
        self._path, self._metrics = local / record_name(name), local / METRICS_FILE
        self._record: dict[str, Any] = {"id": None, "step": 0, "has_results": False}
        self._run: Tracker | None = None
        self._is_behind = False

    def open(self, config: Mapping[str, Any]) -> None:
        """Starts the tracker's run or goes on with it, unless it is complete."""
        with self._warn_on_failure():
            if self._path.exists():
                self._record |= read_json(self._path)
            if self._record["has_results"] and self._results.exists():
                return
            self._run = TRACKERS[self._name](self._folder, config, self._record["id"])
            if self._run.id != self._record["id"]:
                self._update_record(id=self._run.id, step=0, has_results=False)
            self._catch_up(self._run)

    def add(self, row: Row) -> None:
        """Sends a row. After a failure it waits for `close`, since each try may take minutes."""
        if self._run and not self._is_behind:
            with self._warn_on_failure():
                self._send(self._run, row)

    def close(self, ending: Ending) -> None:
        """Sends the results, and whatever a failure held back."""
        if not self._run:
            return
        with self._warn_on_failure():
            try:
                if self._is_behind:
                    self._catch_up(self._run)
                if ending == "finished":
                    self._run.conclude(
                        self._record["step"], _hide_secrets(read_json(self._results))
                    )
            finally:
                self._run.close(ending)
            self._update_record(has_results=ending == "finished")

    def _catch_up(self, run: Tracker) -> None:
        for row in read_metrics(self._metrics):
            self._send(run, row)

    def _send(self, run: Tracker, row: Row) -> None:
        """Sends a row unless the tracker has its step, as after a resume from a checkpoint."""
        if (step := int(row["step"])) > self._record["step"]:
            run.log(step, {name: x for name, x in row.items() if name != "step"})
            self._update_record(step=step)

    def _update_record(self, **changes: Any) -> None:
        self._record |= changes
        write_json(self._path, self._record)

    @contextlib.contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Another's client and server may fail in any way.
            self._is_behind = True
            _LOG.warning(
                "%s failed (%s: %s). The workdir has everything, and the same command sends what "
                "the tracker lacks.",
                *(self._name, type(error).__name__, error),
            )
