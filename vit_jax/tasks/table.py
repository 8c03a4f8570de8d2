"""The tasks by name. To add one, add a row."""

from vit_jax import models
from vit_jax.config.settings import Settings
from vit_jax.errors import NOT_IMPORTED, UserError, suggestion
from vit_jax.models.variants import require_head
from vit_jax.tasks.base import Task
from vit_jax.tasks.classification.linear import LinearProbe
from vit_jax.tasks.classification.task import Classify
from vit_jax.tasks.dense.detection import Detect
from vit_jax.tasks.dense.segmentation import Segment
from vit_jax.tasks.distillation import Distil
from vit_jax.tasks.mae import Mae

# What the key `task` names. `register` adds to it.
TASKS: dict[str, Task] = {"mae": Mae(), "distil": Distil()}
BUILT_IN = frozenset(TASKS)
# With no name, the task follows from what the model predicts.
USUAL: dict[str, Task] = {"classes": Classify(), "pixels": Segment(), "objects": Detect()}
_LINEAR = LinearProbe()


def chosen_task(settings: Settings, given: Task | None = None) -> Task:
    """Returns a run's task: the `given` one, the one that `task` names, or else the usual one."""
    own, head, method = given or settings.task_name, settings.head.name, settings.method
    if head:
        require_head(head)
    usual = USUAL[models.HEADS[head].dense_output if head else "classes"]
    if not own:
        return _LINEAR if method == "linear" and not head else usual
    if isinstance(own, str) and own not in TASKS:
        raise UserError(f"There is no task called {own!r}.{suggestion(own, TASKS)} {NOT_IMPORTED}")
    task = TASKS[own] if isinstance(own, str) else own
    if method == "linear":
        raise UserError(
            f"method=linear has a loss of its own, so {type(task).__name__}'s is unused."
        )
    if task.target != usual.target:
        raise UserError(
            f"{type(task).__name__} is for {task.target}, and with head.name={head} the "
            f"model predicts {usual.target}."
        )
    return task
