"""Finds the runs in some folders, and groups those that differ only in their seed."""

import dataclasses
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from vit_jax.checkpoints.saved import SavedRun
from vit_jax.config.schema import flatten
from vit_jax.config.settings import FREE_ON_RESUME
from vit_jax.config.sweep import ablated_keys
from vit_jax.errors import UserError, abridged
from vit_jax.io.files import read_json
from vit_jax.io.storage import Location, locate
from vit_jax.recipes.stored import DEFINITIONS, RECORD_FILE, stored_config, stored_values
from vit_jax.training.logging.metrics_file import METRICS_FILE
from vit_jax.training.workdir import DIVERGED, RESAMPLES_FILE, RESULTS

_LOG = logging.getLogger(__name__)

# These keys don't make another setting. A resume may move the `teacher`, but here another path may
# be another model. `require_same_images` stands for `pp.test`, and `folds` only adds scores.
_NOT_OF_A_SETTING = (FREE_ON_RESUME - {"teacher"}) | {"seed", "pp.test", "folds"}


@dataclasses.dataclass(frozen=True)
class Run:
    """A run that has ended. One that diverged has no `results`."""

    folder: Location
    results: dict[str, Any]
    record: dict[str, Any]
    resamples: dict[str, list[float]]

    @classmethod
    def read(cls, folder: Location) -> "Run":
        """Reads a workdir. One of an earlier release has its checkpoint's facts for a record."""
        results, record, resamples = (
            read_json(folder / name) if (folder / name).exists() else {}
            for name in (RESULTS, RECORD_FILE, RESAMPLES_FILE)
        )
        if "data" not in record and SavedRun(folder).steps():
            stored = SavedRun(folder).description()
            fingerprint = stored.get("run", {}).get("test_fingerprint")
            data = {"test": {"fingerprint": fingerprint}}
            record = {"model": stored, "preprocessing": stored["preprocessing"], "data": data}
        return cls(folder, results, record, resamples.get("scores", {}))


def finished_runs(folders: Sequence[str]) -> list[Run]:
    """Returns the final runs in or under the folders, in their order, without sweeps' trials."""
    places: list[Location] = []
    for folder in map(locate, folders):
        if not (found := [*_workdirs(folder)]):
            raise UserError(f"There is no run in {folder}.")
        places += [place.resolve() for place in found]
    ended = [x for x in dict.fromkeys(places) if (x / RESULTS).exists() or (x / DIVERGED).exists()]
    if others := [str(place) for place in dict.fromkeys(places) if place not in ended]:
        _LOG.warning("These runs have not ended, and are left out: %s.", abridged(others))
    if not any((place / RESULTS).exists() for place in ended):
        raise UserError("None of those runs has ended with a score.")
    return [*map(Run.read, ended)]


def settings_of(folders: Sequence[Location]) -> dict[Location, dict[str, Any]]:
    """Returns what makes each run's setting. A key that was ablated always counts."""
    ignored = _NOT_OF_A_SETTING - {key for folder in folders for key in ablated_in(folder)}
    return {folder: _setting_of(folder, ignored) for folder in folders}


def ablated_in(folder: Location) -> set[str]:
    """Returns the keys that an ablation varies, if the folder is its `settingN/seedS`."""
    if not re.fullmatch(r"setting\d+", folder.parent.name):
        return set()
    return ablated_keys((stored_config(folder.parent.parent) or {}).get("ablate"))


def differing_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Returns the keys in which some settings differ. Users' own parts count only if keys don't."""
    every = dict.fromkeys(key for setting in settings for key in setting)
    differing = [x for x in every if any(s.get(x) != settings[0].get(x) for s in settings)]
    keys = [key for key in differing if not key.startswith("(")]

    def count_told_apart(keys: list[str]) -> int:
        return len({repr([setting.get(key) for key in keys]) for setting in settings})

    return keys if count_told_apart(keys) == count_told_apart(differing) else differing


def by_setting(folders: Sequence[Location]) -> list[list[Location]]:
    """Groups workdirs that differ only in their seed. A repeated seed starts another group."""
    groups: dict[tuple[str, int], dict[Any, Location]] = {}
    for folder, keys in settings_of(folders).items():
        setting = json.dumps(keys, sort_keys=True)
        seed, copy = (stored_config(folder) or {}).get("seed"), 0
        while seed in groups.get((setting, copy), {}):
            copy += 1
        groups.setdefault((setting, copy), {})[seed] = folder
    return [[*group.values()] for group in groups.values()]


def require_same_images(runs: Sequence[Run]) -> None:
    """Refuses runs that were not scored on the same images, with the same labels."""
    scored = [run for run in runs if run.results]
    facts = [
        {**run.record.get("data", {}).get("test", {}), "images": run.results.get("examples")}
        for run in scored
    ]
    for run, fact in zip(scored, facts, strict=True):
        if not fact.get("fingerprint") and len(scored) > 1:
            raise UserError(f"{run.folder} does not record which images it was scored on.")
        for other, known in zip(scored, facts, strict=True):
            if any(fact[key] != known[key] for key in fact.keys() & known.keys() - {"name"}):
                raise UserError(
                    f"{run.folder} and {other.folder} were scored on different images or labels, "
                    "so their scores can't be compared; use `vit-jax eval` on one split."
                )


def _setting_of(folder: Location, ignored: frozenset[str]) -> dict[str, Any]:
    """Returns a run's keys and, under names in brackets, what any of the user's own parts were."""
    stored = stored_config(folder) or {}
    keys = flatten(stored_values(stored))
    if (folder / RECORD_FILE).exists():  # What `auto` meant depends on the machine.
        resolved = read_json(folder / RECORD_FILE).get("resolved", {})
        keys["precision"] = resolved.get("precision", keys["precision"])
    setting = {key: value for key, value in keys.items() if key not in ignored}
    # Two runs may have the same keys, and yet other code or other weights from Python.
    own = {x: y for x, y in stored.get(DEFINITIONS, {}).items() if y and x not in ("model", "code")}
    code = {x: y for x, y in stored.get(DEFINITIONS, {}).get("code", {}).items() if x != "python"}
    return (
        setting
        | {f"({x})": y for x, y in own.items()}
        | {f"({x}'s code)": y for x, y in code.items()}
    )


def _workdirs(folder: Location) -> Iterator[Location]:
    if stored_config(folder) and any((folder / x).exists() for x in (METRICS_FILE, DIVERGED)):
        yield folder
    elif folder.is_dir():
        if (stored_config(folder) or {}).get("ablate") and not (folder / RESULTS).exists():
            _LOG.warning("The ablation in %s has not ended, so it lacks seeds or rows.", folder)
        inner = [x for x in folder.iterdir() if x.is_dir() and x.name != "trials"]
        # setting2 comes before setting10.
        for path in sorted(inner, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(12), x.name)):
            yield from _workdirs(path)
