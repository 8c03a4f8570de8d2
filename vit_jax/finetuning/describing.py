"""Puts a plan into a few plain sentences."""

from collections.abc import Mapping

from vit_jax.config.settings import Settings
from vit_jax.finetuning.choices import Verdict
from vit_jax.models.families import family_of
from vit_jax.training.loop import RunSetup

_TASKS = {
    "instances": "instance segmentation",
    "multi_label": "multi-label classification",
    "regression": "regression",
}


def describe(
    kind: str,
    settings: Settings,
    setup: RunSetup,
    verdicts: Mapping[str, Verdict],
    seconds: float | None,
    minutes: float | None,
) -> list[str]:
    """Returns the plan's lines. `seconds` is how long it should take, if it was timed."""
    job, weights = setup.job, setup.weights
    held = job.best_step_rule.feed.split.size if job.best_step_rule else 0
    trained, scored = job.train.split.size, job.test.split.size
    chosen_on = f", {held} to choose the best step on" if held else ""
    height, width = weights.preprocessing.size
    head = f"the head {settings.head.name}, on images within" if settings.head.name else "images of"
    task = _TASKS.get(weights.problem) or _TASKS.get(kind, kind)
    outputs = "target(s)" if weights.problem == "regression" else "class(es)"
    lines = [
        f"Task: {task}, with {weights.module.num_classes} {outputs}.",
        f"Images: {trained} to train on{chosen_on}, and {scored} to score.",
        f"Model: {settings.pretrained}, with {head} {height}x{width} px.",
    ]
    if settings.method == "linear" and not settings.base_lr:
        part = f" to {settings.probe_images} images" if settings.probe_images < trained else ""
        return [*lines, f"Training: only a linear probe is fitted{part}, which takes no steps."]

    steps = settings.total_steps or job.total_steps
    epochs = steps * settings.batch / trained
    lines += [
        f"Training: {_what_trains(settings, setup)}.",
        f"Length: {steps} steps of {settings.batch} images, which is {epochs:.1f} epochs.",
        *(
            f"{name}: {'on' if x.is_on else 'off'}, because {x.reason}."
            for name, x in verdicts.items()
        ),
    ]
    if seconds and minutes:
        is_over = seconds > 1.1 * 60 * minutes
        excuse = " A smaller pp.crop or model would be quicker." if is_over else ""
        lines.append(f"Time: about {seconds / 60:.1f} minutes in all.{excuse}")
    return lines


def _what_trains(settings: Settings, setup: RunSetup) -> str:
    head = f"{settings.base_lr * settings.head_lr_scale:.2g}"
    if settings.method == "linear":
        return f"only the head, at a learning rate of {head}"
    if settings.method == "lora":
        return f"LoRA adapters at a learning rate of {settings.base_lr:.2g}, and the head at {head}"
    return (
        f"the backbone at a learning rate of {settings.base_lr:.2g} with a layer decay of "
        f"{settings.layer_decay:g}, as suits {family_of(setup.weights.module).name}, and the head "
        f"at {head}"
    )
