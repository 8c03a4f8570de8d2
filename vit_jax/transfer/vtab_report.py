"""Writes VTAB's results as JSON, a table, a CSV file and a chart."""

import csv
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vit_jax.config.sweep import describe_point
from vit_jax.io.console import columns
from vit_jax.io.files import replacing, write_json
from vit_jax.transfer.vtab_tasks import GROUPS, TASKS
from vit_jax.visualize.scores import draw_scores

Results = Mapping[str, Any]


def means(scores: Mapping[str, float]) -> dict[str, float | None]:
    """Returns the mean of each group and of all tasks, or None where a task has no score."""

    def mean(values: Iterable[float | None]) -> float | None:
        given: list[Any] = list(values)
        return statistics.fmean(given) if given and None not in given else None

    groups = {
        group: mean(scores.get(name) for name, task in TASKS.items() if task.group == group)
        for group in GROUPS
    }
    return groups | {
        "mean_of_19_tasks": mean(map(scores.get, TASKS)),
        "mean_of_groups": mean(groups.values()),
    }


def write(
    folder: Path, heading: Results, tasks: Mapping[str, Results], failed: Mapping[str, str]
) -> dict[str, Any]:
    """Writes results.json, results.csv and results.png, and returns the first."""
    results = {
        "complete": len(tasks) == len(TASKS),
        "means": means({name: task["top1"] for name, task in tasks.items()}),
        "failed": failed,
        **heading,
        "tasks": tasks,
    }
    write_json(folder / "results.json", results)
    with replacing(folder / "results.csv") as scratch, scratch.open("w", newline="") as stream:
        csv.writer(stream).writerows(_csv_rows(results))
    bars = [(name, x["group"], x["top1"], x["top1_std"]) for name, x in tasks.items()]
    with replacing(folder / "results.png") as scratch:
        draw_scores(bars, GROUPS, _verdict(results), scratch)
    return results


def table(results: Results) -> str:
    """Formats the results as text, in percent."""
    rows = [("Task", "Group", "Top-1", "Images", "Selected")]
    for name, task in results["tasks"].items():
        spread = "" if task["top1_std"] is None else f" +- {100 * task['top1_std']:.1f}"
        score, images = f"{100 * task['top1']:.1f}{spread}", f"{task['examples']:,}"
        mark = " *" if task["departures"] else ""
        rows.append((name + mark, task["group"], score, images, describe_point(task["selected"])))
    rows += [(name, TASKS[name].group, "none", "", "") for name in results["failed"]]
    rows += [(name, "", f"{100 * mean:.1f}", "", "") for name, mean in _named_means(results)]
    lines = [columns(rows)]
    lines += [f"{name}: {y}." for name, x in results["tasks"].items() for y in x["doubts"]]
    if _unofficial(results):
        lines.append("* Not the official splits; results.json says how they differ.")
    return "\n".join([*lines, _verdict(results)])


def _verdict(results: Results) -> str:
    if not results["complete"]:
        return f"A partial suite: {len(results['tasks'])} of the {len(TASKS)} tasks."
    if _unofficial(results):
        return "All 19 tasks, but not on the official splits."
    return f"VTAB-1k score, the mean of 19 tasks: {100 * results['means']['mean_of_19_tasks']:.2f}"


def _unofficial(results: Results) -> bool:
    return any(task["departures"] for task in results["tasks"].values())


def _named_means(results: Results) -> list[tuple[str, float]]:
    return [(name, mean) for name, mean in results["means"].items() if mean is not None]


def _csv_rows(results: Results) -> Iterable[tuple[Any, ...]]:
    """Yields the rows of results.csv. No cell starts with a user's text, so none is a formula."""
    yield "name", "group", "top1", "top1_std", "examples", "official_splits", "selected"
    for name, task in results["tasks"].items():
        scores = (task[key] for key in ("group", "top1", "top1_std", "examples"))
        yield name, *scores, not task["departures"], describe_point(task["selected"])
    for name, mean in _named_means(results):
        yield name, "", mean, "", "", "", ""
