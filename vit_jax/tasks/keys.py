"""Checks that every config key which the user set is read by the run's task."""

import logging
from collections.abc import Sequence

from vit_jax.config import unused_keys
from vit_jax.config.settings import Settings
from vit_jax.config.sweep import every_run
from vit_jax.tasks.base import Task
from vit_jax.tasks.table import TASKS, USUAL, chosen_task

# What to call each built-in task in a message.
_KINDS = {
    "classification": USUAL["classes"],
    "segmentation": USUAL["pixels"],
    "detection": USUAL["objects"],
    "distillation from a teacher": TASKS["distil"],
    "MAE": TASKS["mae"],
}
# The keys that only some tasks read, with single keys before the sections that they lie in.
_TASK_KEYS = sorted({key for task in _KINDS.values() for key in task.config_keys or ()})[::-1]


def require_keys_read(settings: Settings, own_task: Task | None = None) -> None:
    """Refuses a key that would have no effect. In a sweep, one trial that reads it is enough."""
    runs = every_run(settings)
    tasks = [chosen_task(run, own_task) for run in runs]
    for key in dict(unused_keys.changed_keys([settings, *runs])):
        if reason := _why_unread(key, tasks):
            unused_keys.report_unused(settings, key, reason)
    for key, reason in unused_keys.switched_off(runs).items():
        unused_keys.report_unused(settings, key, reason, logging.DEBUG)


def _why_unread(key: str, tasks: Sequence[Task]) -> str | None:
    """Returns why none of the tasks reads a key, or None if one does."""
    pattern = next((x for x in _TASK_KEYS if unused_keys.matches(key, x)), None)
    if not pattern or any(x.config_keys is None or pattern in x.config_keys for x in tasks):
        return None
    readers = [kind for kind, task in _KINDS.items() if pattern in (task.config_keys or ())]
    if "classification" in readers and tasks[0].target == "classes":
        return f"{type(tasks[0]).__name__} has no use for it"
    return f"it only applies to {' and '.join(readers[:1] if readers[2:] else readers)}"
