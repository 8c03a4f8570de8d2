"""A run's folder, with its lock, config, log, metrics, curves and results."""

import contextlib
import fnmatch
import functools
import json
import logging
import logging.handlers
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vit_jax.checkpoints import saved
from vit_jax.code_digest import changed_code
from vit_jax.config.schema import as_dict, flatten
from vit_jax.config.settings import FREE_ON_RESUME, Settings
from vit_jax.errors import UserError, abridged
from vit_jax.io import storage
from vit_jax.io.files import locked, read_json, replacing, write_json
from vit_jax.io.lease import Lease
from vit_jax.io.storage import Location
from vit_jax.recipes.stored import CONFIG_FILE, DEFINITIONS, RECORD_FILE, stored_config
from vit_jax.training import moved_paths, record
from vit_jax.training.logging import tracking
from vit_jax.training.logging.curve_rows import for_curves
from vit_jax.training.logging.events import open_events
from vit_jax.training.logging.metrics_file import METRICS_FILE, RATES_FILE, read_metrics
from vit_jax.training.logging.mirror import Mirror, mirrored
from vit_jax.visualize.curves import draw_curves, thin_rows
from vit_jax.weights import seen_files
from vit_jax.weights.description import differences

_LOGGER = logging.getLogger(__name__)

_LOG = "train.log"
_CURVES, RESULTS = "curves.png", "results.json"
DIVERGED = "diverged.json"  # Marks a run of a sweep or an ablation whose loss was not finite.
RESAMPLES_FILE = "resamples.json"  # Each score on 200 resamples of the scored images.
_ABOUT_THE_DATA = ("split_column", "group_column", "label_column", "problem")
# What any task, sweep or tracker may write in a workdir. A folder that has one is not taken over.
_WRITTEN_BY_A_RUN = (
    *(CONFIG_FILE, _LOG, METRICS_FILE, _CURVES, "results.*", "checkpoint*", saved.BEST),
    *(seen_files.SEEN_FILE, seen_files.INHERITED_FILE, "unlabelled.npy", tracking.record_name("*")),
    *("classes.csv", "reconstructions.png", "coco_boxes.json", "coco_masks.json"),
    *("splits.json", "weights.json", "trials", "folds", RECORD_FILE, "seed[0-9]*"),
    *("setting[0-9]*", RESAMPLES_FILE, RATES_FILE),
)


class Workdir:
    """Opens a run's folder, and refuses one that holds a different run or other work.

    Nothing is written until `claim` or `hold`, so a run that fails its checks leaves no trace.
    `definitions` describe the model, task and optimizer that the settings name. Like the settings,
    they may not change during a run.
    """

    def __init__(
        self, path: str | Location, settings: Settings, definitions: Mapping[str, Any] | None = None
    ) -> None:
        self.path = storage.locate(path)
        self.saved = saved.SavedRun(self.path)
        self._config, self._definitions = _recorded(settings), definitions or {}
        self._rows: list[dict[str, float]] = []
        self._has_warned = False
        self._held: tuple[Lease, Mirror] | None = None
        self._attached: dict[str, bytes | None] = {}
        self._settings, self._entries = settings, dict[str, Any]()
        self._tracker = settings.tracker
        tracking.require_installed(self._tracker)
        if settings.dataset and moved_paths.resolve_path(settings.dataset) == self.path.resolve():
            raise UserError(f"The workdir and the data can't both be {path}.")
        self._refuse_another_run()

    def _refuse_another_run(self) -> None:
        remedy = "choose another --workdir."
        if self.path.is_file():
            raise UserError(f"{self.path} is a file; {remedy}")
        stored = stored_config(self.path)
        if stored is None:
            if found := _names_in_the_way(self.path):
                raise UserError(f"{self.path} holds other work ({abridged(found)}); {remedy}")
            return
        if changes := _changes(stored, self._config, self.path) or self._redefined(stored):
            raise UserError(f"{self.path} holds a different run ({abridged(changes)}); {remedy}")

    def _redefined(self, stored: Mapping[str, Any]) -> list[str]:
        """Returns a phrase for each definition that differs from the stored config's."""
        before, changes = dict(stored.get(DEFINITIONS, {})), []
        from_scratch = not (stored.get("pretrained") or stored.get("pretrained_dir"))
        if DEFINITIONS not in stored and from_scratch and self.saved.steps():
            model = self.saved.description()  # Older runs have their model only there.
            backbone = model["module"].get("backbone")
            before["model"] = backbone if isinstance(backbone, dict) else model
        dropped = dict.fromkeys(before if self._definitions else ())
        for name, now in (dropped | dict(self._definitions)).items():
            if name == "model" and now and before.get(name):
                changes += differences(before[name], now)
            elif name == "code":
                changes += self._edits(before.get(name, {}), now or {})
            elif name != "model" and before.get(name) != now:
                old, new = (x or "the usual one" for x in (before.get(name), now))
                changes.append(f"the {name} was {old} and is now {new}")
        return changes

    def _edits(self, before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
        """Returns the edits to a user's code that forbid a resume, and warns of the others.

        An edit may mend what stopped a run, so only a run that has ended refuses it.
        """
        edits = [f"the {name}'s code has changed" for name in changed_code(before, now)]
        if edits and not self.has_results():
            if not self._has_warned and self.saved.steps():
                _LOGGER.warning("Since this run began, %s.", " and ".join(edits))
            self._has_warned, edits = True, []
        return edits

    def amend(self, **values: Any) -> None:
        """Changes keys in the config that is to be stored, to the values that the run chose."""
        self._config |= values

    def describe(self, **entries: Any) -> None:
        """Adds entries to run.json, which is written with the config."""
        self._entries |= entries

    def begin_unlocked(self) -> None:
        """Writes the config and the record if there are none, and takes no lock."""
        if not (self.path / CONFIG_FILE).exists():
            self.path.mkdir(parents=True, exist_ok=True)
            self._write_config()
            record.write_record(self.path, self._settings, self._entries, 0)
        self._refuse_another_run()

    def attach(self, name: str, contents: bytes | None) -> None:
        """Adds a file, which is written with the config. With None, there is to be no such file."""
        self._attached[name] = contents

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Copies the package's log to train.log. Records wait in memory until `hold`."""
        self._log = logging.handlers.MemoryHandler(capacity=1)
        logger = logging.getLogger("vit_jax")
        level = logger.level
        logger.addHandler(self._log)
        logger.setLevel(logging.INFO)
        self._log_resources = contextlib.ExitStack()
        try:
            yield
        except UserError as error:
            self._log.handle(logging.makeLogRecord({"msg": str(error), "levelno": logging.ERROR}))
            raise
        finally:
            logger.setLevel(level)
            logger.removeHandler(self._log)
            self._log_resources.close()

    @contextlib.contextmanager
    def claim(self, step: int) -> Iterator[None]:
        """Holds the folder for a run that is at `step`, and opens its metrics as they were then."""
        with self.hold(step):
            self._open_metrics(step)
            with contextlib.ExitStack() as stack:  # The first step need not wait for the import.
                self._events = functools.cache(
                    lambda: stack.enter_context(open_events(self._local, step))
                )
                results = self.path / RESULTS
                self._track = stack.enter_context(
                    tracking.tracked(self._tracker, self.path, self._config, results, self._local)
                )
                self.flush()
                yield

    @contextlib.contextmanager
    def hold(self, step: int = 0) -> Iterator[None]:
        """Locks the folder, writes the config and opens the log. That is all that a sweep needs."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path, f"Another process is training in {self.path}.") as lease:
            # Reading the data and the weights takes time, in which another run may have come.
            self._refuse_another_run()
            if max(self.saved.steps(), default=0) != step:
                raise UserError(f"Another process has just trained in {self.path}; run this again.")
            self._write_config()
            if not self.has_results():
                record.write_record(self.path, self._settings, self._entries, step)
            for name, contents in self._attached.items():
                if contents is None:
                    (self.path / name).unlink(missing_ok=True)
                else:
                    storage.write_whole(self.path / name, contents)
            growing = _LOG, METRICS_FILE, tracking.record_name("*")
            mirror = self._log_resources.enter_context(mirrored(self.path, growing, lease.require))
            self._local, self._held = mirror.local, (lease, mirror)
            log = logging.FileHandler(self._local / _LOG, "a", "utf-8", errors="backslashreplace")
            self._log_resources.callback(log.close)
            log.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            self._log.setTarget(log)
            yield
            self.flush()

    def flush(self) -> None:
        """Copies the log and the metrics to a bucket, so that they reach as far as a checkpoint.

        It raises if another process has taken the folder over, and does nothing before `hold`.
        """
        if self._held:
            lease, mirror = self._held
            lease.require()
            mirror.flush()

    def _open_metrics(self, step: int) -> None:
        metrics = self._local / METRICS_FILE
        rows = read_metrics(metrics) if metrics.exists() else []
        self._rows = [row for row in rows if row["step"] <= step]
        storage.write_whole(metrics, "".join(json.dumps(x) + "\n" for x in self._rows).encode())

    def has_reported(self, step: int) -> bool:
        """Returns whether the metrics have a line for this step."""
        return bool(self._rows) and self._rows[-1]["step"] >= step

    def report(self, step: int, scalars: Mapping[str, float]) -> None:
        """Adds a line to the metrics, TensorBoard and any tracker. A step gets only one."""
        if self.has_reported(step):
            return
        assert self._held
        self._held[0].require(ask=False)
        self._rows.append({"step": step, **scalars})
        with (self._local / METRICS_FILE).open("a") as stream:
            stream.write(json.dumps(self._rows[-1]) + "\n")
        self._track(self._rows[-1])
        self._rows = thin_rows(self._rows)
        for name, value in scalars.items():
            self._events().add_scalar(name, value, step)

    def draw_curves(self) -> None:
        """Redraws the curves."""
        with replacing(self.path / _CURVES) as scratch:
            draw_curves(for_curves(self._rows, self.path), scratch)

    def _write_config(self) -> None:
        """Writes config.json, and notes the place that its paths are relative to."""
        write_json(self.path / CONFIG_FILE, self._config | {DEFINITIONS: self._definitions})
        moved_paths.record_place(self.path)

    def has_results(self) -> bool:
        """Returns whether the run has ended."""
        return (self.path / RESULTS).exists()

    def results(self) -> dict[str, Any]:
        """Reads the results of a run that has ended."""
        return read_json(self.path / RESULTS)

    def remove_results(self) -> None:
        """Deletes the results, which belong to a last checkpoint that has been lost."""
        (self.path / RESULTS).unlink(missing_ok=True)

    def finish(
        self, results: Mapping[str, Any], resamples: Mapping[str, Any] | None = None
    ) -> None:
        """Writes the results, which mark the run as ended, and any resampled scores."""
        self.flush()
        if resamples:
            write_json(self.path / RESAMPLES_FILE, resamples)
        write_json(self.path / RESULTS, results)


def _names_in_the_way(folder: Location) -> list[str]:
    """Returns the entries of a folder that a run would write over or delete."""
    names = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    return [x for x in names if any(fnmatch.fnmatchcase(x.lower(), y) for y in _WRITTEN_BY_A_RUN)]


def _changes(stored: Mapping[str, Any], config: Mapping[str, Any], workdir: Location) -> list[str]:
    """Returns a phrase for each setting that differs from the stored one, and may not."""
    # A key that is newer than the run had its default.
    before = flatten(_recorded(Settings())) | flatten({**stored, DEFINITIONS: {}})
    now = flatten(config)
    pairs = {key: (before.get(key, "unset"), now.get(key, "unset")) for key in before | now}
    same = moved_paths.unchanged_keys(before, now, workdir)
    # These answer a question about the data. The fingerprints show if that changes the splits.
    same |= {key for key in _ABOUT_THE_DATA if before[key] is None}
    if bool(before["tasks"]) == bool(now["tasks"]):  # A VTAB run may go on with other tasks.
        same.add("tasks")
    return [
        f"{key} was {old!r} and is now {new!r}"
        for key, (old, new) in pairs.items()
        if key not in FREE_ON_RESUME and key not in same and old != new
    ]


def _recorded(settings: Settings) -> dict[str, Any]:
    """Returns the settings as JSON holds them, with one spelling for each local path."""
    config = json.loads(json.dumps(as_dict(settings)))
    for key in moved_paths.KEYS:
        if config[key] and (path := Path(config[key]).expanduser()).exists():
            config[key] = str(path.resolve())
    return dict(config)
