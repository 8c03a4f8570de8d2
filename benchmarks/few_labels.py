"""What to do with N labels: each method's accuracy, cost and speed on CIFAR-10, as a table.

python -m benchmarks.few_labels --dataset=CIFAR10_FOLDER --out=FOLDER [--labels=1000] [--seeds=0,1]

The runs stay in `--out`, so the command goes on where it stopped. With `--choosing`, the last tenth
of the training images is scored in place of the test images, and is kept out of all training.
"""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks.commands import cost, training
from benchmarks.sides import cpu_name
from vit_jax.io.files import read_json

_PUBLIC = "hf://facebook/dinov2-small"
_STEPS = {100: 150, 1000: 500, 10_000: 500}  # Of 128 images.
_PLAIN = "ViT-Mini_4"

_DATASET = flags.DEFINE_string("dataset", None, "Holds train/ and test/.", required=True)
_OUT = flags.DEFINE_string("out", None, "For the workdirs.", required=True)
_LABELS = flags.DEFINE_list("labels", [*map(str, _STEPS)], "The table's columns.")
_SEEDS = flags.DEFINE_list("seeds", ["0"], "A figure is their mean.")
_CHOOSING = flags.DEFINE_bool("choosing", False, "Leave the test images alone.")
_SPEED = flags.DEFINE_bool("speed", True, "Time inference.")

Runs = list[Path]  # The workdirs that a result took. The last has the model.


def run(name: str, recipe: str | None, seed: int, keys: dict[str, Any]) -> Path:
    """Trains with a recipe, or else with `vit-jax finetune`, and notes the processor time.

    A run that has already ended is left as it is. Returns the workdir.
    """
    workdir = Path(_OUT.value, f"{name}_seed{seed}" + "_choosing" * _CHOOSING.value)
    keys = {"seed": seed, "eval_every": 0} | keys
    keys |= {"pp.test": "train[90%:]"} if _CHOOSING.value else {}
    if not (workdir / "seconds").exists():
        arguments = ["finetune", _DATASET.value, f"--model={_PUBLIC}"]
        if recipe:  # `finetune` finds out for itself that a mirror keeps CIFAR's labels.
            arguments = [f"--config={recipe}", f"--config.dataset={_DATASET.value}"]
            arguments.append("--config.pp.flip")
        arguments += [f"--config.{key}={value}" for key, value in keys.items()]
        spent = cost(training(arguments, workdir), {}).processor_seconds
        (workdir / "seconds").write_text(str(spent))
    return workdir


def _pool() -> str:
    return "train[:90%]" if _CHOOSING.value else "train"


def _labelled(count: int) -> dict[str, Any]:
    return {"pp.train": f"train[:{count}]" if count < 10_000 else _pool()}


def _small(count: int) -> dict[str, Any]:
    return _labelled(count) | {"total_steps": _STEPS[count]}


def resnet(count: int, seed: int) -> Runs:
    """The baseline."""
    return [run(f"resnet_{count}", "small_data_plain:resnet18", seed, _small(count))]


def plain(count: int, seed: int) -> Runs:
    """The ViT that MAE pretrains."""
    return [run(f"plain_{count}", f"small_data_plain:{_PLAIN}", seed, _small(count))]


def scratch(count: int, seed: int) -> Runs:
    """The student, with no teacher."""
    return [run(f"scratch_{count}", "small_data", seed, _small(count))]


def mae(count: int, seed: int) -> Runs:
    """As `plain`, from other first weights."""
    first = run("mae", f"mae:{_PLAIN}", seed, {"pp.train": _pool()})
    keys = _small(count) | {"pretrained": first}
    return [first, run(f"mae_{count}", f"small_data_plain:{_PLAIN}", seed, keys)]


def probe(count: int, seed: int) -> Runs:
    """A linear head."""
    return [run(f"probe_{count}", None, seed, _labelled(count) | {"method": "linear"})]


def tuned(count: int, seed: int) -> Runs:
    """The whole model."""
    return [run(f"tuned_{count}", None, seed, _labelled(count))]


def student(count: int, seed: int) -> Runs:
    """Its teacher has seen only the same labels."""
    (teacher,) = tuned(count, seed)
    keys = _labelled(count) | {"teacher": teacher}
    keys |= {"unlabelled": _DATASET.value, "pp.unlabelled": _pool()} if count < 10_000 else {}
    keys |= {"leaks": "drop"} if _CHOOSING.value and count < 10_000 else {}  # CIFAR has copies.
    return [teacher, run(f"student_{count}", "distil", seed, keys | {"distillation.once": True})]


METHODS: dict[Callable[[int, int], Runs], str] = {
    resnet: "ResNet-18 from scratch",
    plain: "A plain ViT from scratch",
    mae: "That ViT, after MAE on all the images",
    scratch: "`small_data` from scratch",
    student: "That model, as the fine-tune's student",
    probe: "A probe of DINOv2-S",
    tuned: "A fine-tune of DINOv2-S",
}
_NAMES = [method.__name__ for method in METHODS]
_METHODS = flags.DEFINE_list("methods", _NAMES, "The table's rows.")
flags.register_validator("methods", set(_NAMES).issuperset, f"They are {', '.join(_NAMES)}.")
flags.register_validator("labels", {*map(str, _STEPS)}.issuperset, f"They are {[*_STEPS]}.")


def cell(by_seed: list[Runs]) -> str:
    """Top-1, and the core-minutes of all that led to it."""
    scores = [100 * read_json(runs[-1] / "results.json")["top1"] for runs in by_seed]
    seconds = [sum(float((x / "seconds").read_text()) for x in runs) for runs in by_seed]
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.1f}%{spread} in {statistics.mean(seconds) / 60:.0f} min"


def speeds(workdirs: list[Path]) -> list[float]:
    """Images a second, at batch 64. The models take turns."""
    import timeit

    import numpy as np

    import vit_jax

    def step(model: vit_jax.Model) -> None:
        model(np.zeros((64, *model.preprocessing.size, 3), np.float32)).block_until_ready()

    steps = [functools.partial(step, vit_jax.load(x, precision="auto")) for x in workdirs]
    rounds = [[timeit.timeit(x, number=2) / 2 for x in steps] for _ in range(6)][1:]
    return [64 / statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def main(_: list[str]) -> None:
    """Inference is timed last, so that no training is beside it."""
    counts, seeds = ([*map(int, flag.value)] for flag in (_LABELS, _SEEDS))
    methods = [x for name in _METHODS.value for x in METHODS if x.__name__ == name]
    runs = [[[method(count, seed) for seed in seeds] for count in counts] for method in methods]
    rows = [[METHODS[x], *map(cell, row)] for x, row in zip(methods, runs, strict=True)]
    header = ["Method", *(f"{count:,} labels" for count in counts)]
    if _SPEED.value:
        header.append("Images a second")
        found = speeds([row[0][0][-1] for row in runs])
        for row, speed in zip(rows, found, strict=True):
            row.append(f"{speed:,.0f} ({speed / found[0]:.2f}x)")
    print(f"{cpu_name()}; {len(seeds)} seed(s).\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    app.run(main)
