"""Runs a sweep: tries each setting on validation images, retrains the best, and tests once.

Every trial is an ordinary run in a folder of its own, and those folders are all the state there is.
"""

import contextlib
import dataclasses
import logging
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from vit_jax.checkpoints import saved
from vit_jax.config import lists
from vit_jax.config.settings import Settings
from vit_jax.config.sweep import describe_point, grid, with_point
from vit_jax.data.dense.source import Scenes
from vit_jax.data.source import Split
from vit_jax.devices import hosts
from vit_jax.errors import DivergedError, StoppedError, UserError
from vit_jax.io import storage
from vit_jax.io.files import read_json, write_json
from vit_jax.io.storage import Location
from vit_jax.metrics.intervals import INTERVALS
from vit_jax.splits.owner import SplitOwner
from vit_jax.splits.scoring import SEEN_IN_TRAINING, Scored
from vit_jax.tasks import start
from vit_jax.tasks.classification.task import PROBLEMS
from vit_jax.training import run_splits
from vit_jax.training.best import is_better_lower
from vit_jax.training.run import check_settings, make_trial_trainer, open_workdir, task_of
from vit_jax.training.run_cache import RunCache
from vit_jax.training.workdir import DIVERGED, Workdir
from vit_jax.weights.weights import backbone_digest

_LOG = logging.getLogger(__name__)

SPLITS_RECORD = "splits.json"

Point = Mapping[str, Any]


class Splits(NamedTuple):
    """A sweep's splits. Trials use `train` and `validation`; the winner trains again on `whole`."""

    train: Split
    validation: Split
    whole: Split
    test: Split


def sweep_splits(data: start.Data, settings: Settings) -> Splits:
    """Returns the splits of a sweep, from data whose training and test splits are already apart.

    The trials are scored on `pp.validation`, or else on the data set's own validation split if it
    is free, or else on the last fifth of the training split.
    """
    whole, test, owner = data.train, data.test, data.owner
    if not (hasattr(data.dataset, "overlap") or isinstance(whole, Scenes)):
        raise UserError("A sweep needs a data source with `overlap`, to keep its splits apart.")
    if settings.sweep and owner.named_twice:
        raise UserError(f"{whole.name} has images of {test.name}, which would sway the choice.")
    name = settings.pp.validation
    if name or "validation" in getattr(data.dataset, "split_names", ()):
        train, validation = owner.own_validation(name, whole, test)
        if validation:
            return Splits(train, validation, whole, test)
    if owner.named_twice:  # There are only seeds, so no trial runs.
        return Splits(whole, test, whole, test)
    train, validation = owner.set_aside(whole, one_in=5)
    within = getattr(validation, "within", None)
    if within and within[1] == [*range(train.size, whole.size)]:
        # The two parts lie end to end, so their features also serve for the whole.
        whole = owner.same_images(whole, dataclasses.replace(whole, parts=(train, validation)))
    return Splits(train, validation, whole, test)


class Sweep:
    """A grid of settings and seeds.

    It checks them all at once, and can then run on many data sets.
    """

    def __init__(self, settings: Settings, cache: RunCache | None = None) -> None:
        if jax.process_count() > 1:
            raise UserError("Sweeps, seeds and VTAB run on one host, with all of its devices.")
        self.points, self.seeds = grid(settings), lists.seeds(settings)
        self._keeps_models, self._reuse = settings.keep_models, cache or RunCache()
        self._base = dataclasses.replace(
            settings,
            sweep=None,
            ablate=None,
            ablate_share=None,
            seeds=None,
            tasks=None,
            seed=self.seeds[0],
        )
        for point in self.points:
            check_settings(self.settings_of(point))

    def settings_of(self, point: Point) -> Settings:
        """Returns the settings of the run at one point of the grid."""
        return with_point(self._base, point)

    def make_owner(self, data: start.Data, workdir: Workdir | None = None) -> SplitOwner:
        """Returns the owner of the splits that all the runs on some data share."""
        runs = [self.settings_of(point) for point in self.points]
        has_begun = bool(workdir and (workdir.path / SPLITS_RECORD).exists())
        return run_splits.make_owner(runs, data, self._reuse, workdir, has_begun)

    def heading(self) -> dict[str, Any]:
        """Returns what all the results share. It reads the weights, so bad ones fail early."""
        origins = dict.fromkeys(_origin(self.settings_of(x), 0) for x in self.points)
        published = (origin for origin in origins if origin.seed is None)
        digests = {x.name: backbone_digest(self._reuse.weights(x).params) for x in published}
        swept = self.points[0].keys()
        return {
            "method": None if "method" in swept else self._base.method,
            "checkpoint": ", ".join(digests) or None,
            "checkpoint_sha256": ", ".join(digests.values()) or None,
            "seeds": None if "seed" in swept else self.seeds,
        }

    def run(
        self,
        source: start.Data,
        splits: Splits,
        folder: Location,
        fitted: Callable[[Settings], Settings] = lambda settings: settings,
    ) -> dict[str, Any]:
        """Runs whatever the folder lacks, and returns the sweep's results.

        Args:
          source: the classes, the data set and the owner of the splits.
          splits: the images to try the settings on, and to train and score the best on.
          folder: where the runs go.
          fitted: has the last word on each run's settings.
        """
        self._reuse.forget_features()
        hashes = {x.name: {"images": x.size, "hash": x.fingerprint} for x in splits}
        leaked = source.owner.has_left_out and source.owner.keeps_hold_outs
        note = " It held out copies of training images." if leaked else ""
        _require_unchanged(folder / SPLITS_RECORD, hashes, note)

        whole, own = source.replace(train=splits.whole, test=splits.test), self._reuse.own
        compared = task_of(self.settings_of(self.points[0]), own).compared(whole)
        name = compared[0]
        data = source.replace(train=splits.train, test=splits.validation, reported=splits.test)
        data = data.replace(validation=splits.validation)
        trials = self._trials(data, folder, fitted, name)
        selected = _best(trials, name) if trials else self.points[0]
        chosen = dataclasses.replace(fitted(self.settings_of(selected)), eval_every=0)

        tests, data = [], whole
        for seed in [chosen.seed] if "seed" in selected else self.seeds:
            _LOG.info(
                "Training on %s, with %s.",
                data.train.name,
                describe_point({**selected, "seed": seed}),
            )
            settings = dataclasses.replace(chosen, seed=seed)
            results = self._fit(settings, data, folder / f"seed{seed}", keep=self._keeps_models)
            names = (
                "examples",
                "skipped",
                SEEN_IN_TRAINING,
                INTERVALS,
                *compared,
                *lists.items(chosen.metrics or ""),
            )
            tests.append({"seed": seed} | {x: results[x] for x in names if x in results})

        scores = [test[name] for test in tests]
        return {
            "examples": tests[0]["examples"],
            **Scored(splits.test, tests[0].get(SEEN_IN_TRAINING, 0)).marks(),
            name: statistics.fmean(scores),
            f"{name}_std": statistics.stdev(scores) if len(scores) > 1 else None,
            "selected": selected,
            "trials": trials,
            "tests": tests,
            "preprocessing": None if chosen.head.name else self._preprocessing(chosen, source),
            "splits": hashes,
        }

    def _trials(
        self, data: start.Data, folder: Location, fitted: Callable[[Settings], Settings], name: str
    ) -> list[dict[str, Any]]:
        """Returns each setting's validation scores. A single setting needs no trial."""
        trials = []
        for number, point in enumerate(self.points if len(self.points) > 1 else [], 1):
            title = f"Trial {number} of {len(self.points)} ({describe_point(point)})"
            workdir = folder / "trials" / str(number)
            scores = {f"validation_{name}": None, "validation_loss": None}
            if not (workdir / DIVERGED).exists():
                _LOG.info("%s.", title)
                try:
                    plain = dataclasses.replace(fitted(self.settings_of(point)), calibrate=False)
                    results = self._fit(plain, data, workdir, keep=False)
                    scores = {f"validation_{x}": results.get(x) for x in (name, "loss")}
                except DivergedError as error:
                    write_json(workdir / DIVERGED, {"error": str(error)})
            storage.remove(workdir / saved.FOLDER)  # If it diverged.
            if diverged := scores[f"validation_{name}"] is None:
                _LOG.warning("%s diverged, so it loses.", title)
            trials.append({"setting": point, **scores, "diverged": diverged})
        return trials

    def _fit(
        self, settings: Settings, data: start.Data, folder: Location, *, keep: bool
    ) -> dict[str, Any]:
        """Returns the results of `finish_run`, which must have the score that is compared."""
        results = finish_run(settings, data, folder, self._reuse, keeps_model=keep)
        if (name := task_of(settings, self._reuse.own).compared(data)[0]) not in results:
            raise UserError(f"Sweeps and seeds compare the score {name}, which the task lacks.")
        return results

    def _preprocessing(self, settings: Settings, data: start.Data) -> dict[str, Any]:
        """Returns how a classifier's images were prepared, for the results."""
        pp, plain = settings.pp, settings.method == "linear"
        published = self._reuse.weights(_origin(settings, len(data.classes))).preprocessing
        evaluation = dataclasses.asdict(start.fitted_preprocessing(published, pp))
        training = {"augment": "none" if plain else pp.augmentation, "flip": pp.flip and not plain}
        return evaluation | training | {"resize": pp.resize}


def finish_run(
    settings: Settings, data: start.Data, folder: Location, cache: RunCache, *, keeps_model: bool
) -> dict[str, Any]:
    """Takes one of several runs to its end, if it has not got there, and returns its results."""
    pp = dataclasses.replace(settings.pp, train=data.train.name, test=data.test.name)
    settings = dataclasses.replace(settings, pp=pp)
    workdir = open_workdir(folder, settings, cache.own)
    if workdir.has_results():
        _LOG.info("That run has ended already.")
        return workdir.results()
    with workdir.logging(), hosts.catching_sigterm() as should_stop:
        if should_stop(0):
            raise StoppedError("The same command goes on with the next run.")
        trainer = make_trial_trainer(settings, workdir, cache, data, saves_last=keeps_model)
        trainer.run()
        for step in set(workdir.saved.steps()) - {trainer.total_steps}:
            workdir.saved.delete(step)
        storage.remove(workdir.path / saved.BEST)  # `restore_best` has made that the last step.
    return workdir.results()


@contextlib.contextmanager
def open_sweep_workdir(workdir: Workdir, sweep: Sweep) -> Iterator[dict[str, Any]]:
    """Holds a sweep's workdir, and yields its `heading`."""
    heading = sweep.heading()
    with workdir.hold(), hosts.catching_sigterm():
        _require_unchanged(workdir.path / "weights.json", {"weights": heading["checkpoint_sha256"]})
        yield heading


def main_score(results: Mapping[str, Any]) -> str:
    """Returns the name of the metric by which a sweep with these results has chosen."""
    firsts = (*(problem.score_names[0] for problem in PROBLEMS.values()), "miou", "box_ap")
    return next((name for name in firsts if name in results), "loss")


def _origin(settings: Settings, classes: int) -> start.Origin:
    return start.Origin.of(settings, classes)


def _require_unchanged(record: Location, facts: dict[str, Any], note: str = "") -> None:
    """Notes what a folder's runs are made from, or refuses if that differs from the note."""
    if not record.exists():
        record.parent.mkdir(parents=True, exist_ok=True)
        write_json(record, facts)
    stored = read_json(record)
    if changed := [repr(name) for name in stored | facts if stored.get(name) != facts.get(name)]:
        raise UserError(
            f"{' and '.join(changed)} changed after the runs in {record.parent} began; "
            "undo that, remove that folder, or choose another --workdir." + note
        )


def _best(trials: list[dict[str, Any]], name: str) -> Point:
    """Returns the best trial's setting.

    Ties go to the lower loss, and then to the earlier trial.
    """
    finished = [trial for trial in trials if not trial["diverged"]]
    if not finished:
        raise UserError("Every trial diverged; sweep lower learning rates in a new workdir.")
    sign = 1 if is_better_lower(name) else -1
    best = min(finished, key=lambda x: (sign * x[f"validation_{name}"], x["validation_loss"] or 0))
    setting: Point = best["setting"]
    _LOG.info(
        "Chose %s, with validation %s %.4f.",
        describe_point(setting),
        name,
        best[f"validation_{name}"],
    )
    return setting
