"""Times a fine-tuning of ViT-B/16 from start to end, and the same in timm or by a faster recipe.

python -m benchmarks.finetune --dataset=CIFAR10_FOLDER --side=finetune --side=finetune:fast

The side `command` is `vit-jax finetune --minutes`, which chooses its own weights and settings.
"""

import json
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks import case
from benchmarks.commands import cost, training
from benchmarks.sides import Side
from vit_jax.ops.cpu import heap

_DATASET = flags.DEFINE_string(
    "dataset", None, "For timm, it holds train/ and test/.", required=True
)
_CHOICES = ["finetune", "finetune:fast", "timm", "command"]
_SIDES = flags.DEFINE_multi_enum("side", ["finetune", "timm"], _CHOICES, "What to time.")
_MINUTES = flags.DEFINE_float("minutes", 2.0, "The time that `command` is given.")


def main(_: list[str]) -> None:
    """Prints a row for each side. The weights are downloaded before either starts."""
    with Side() as side:
        machine = side.call("ours.machine", "auto")
    with Side() as side:
        side.call("peer_finetune.download")
    if "command" in _SIDES.value:
        cost(["-c", "import vit_jax; vit_jax.load('hf://facebook/dinov2-small')"], {})
    print(f"{machine.name}; {machine.precision}\n")
    print("| | Seconds | Peak GB | Top-1 | Waiting for data |\n|---|---|---|---|---|")
    keys = {
        "pretrained": f"hf://{case.PRETRAINED}",
        "dataset": _DATASET.value,
        "pp.crop": case.FINETUNE_SIZE,
        "batch": case.FINETUNE_BATCH,
        "total_steps": case.FINETUNE_STEPS,
        "warmup_steps": case.FINETUNE_WARMUP,
        "calibrate": "timm" not in _SIDES.value,  # The peer does not.
    }
    arguments = [f"--config.{key}={value}" for key, value in keys.items()]
    for name in _SIDES.value:
        with tempfile.TemporaryDirectory() as scratch:
            workdir = Path(scratch, "run")
            command = training([f"--config={name}", *arguments], workdir)
            environment = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
            if name == "command":
                asked = ["finetune", _DATASET.value, f"--minutes={_MINUTES.value}"]
                command = training(asked, workdir)
            if name == "timm":
                command = ["-m", "benchmarks.peer_finetune", _DATASET.value]
                command += [machine.precision, str(workdir)]
                environment |= heap.tuned_environment()
            seconds, megabytes = cost(command, environment)[:2]
            results = json.loads((workdir / "results.json").read_text())
            waiting = results["train_data_wait_fraction"]  # A probe has none.
            scores = f"{results['top1']:.2%} | {'' if waiting is None else f'{waiting:.2%}'}"
            row = f"| {name} | {seconds:.0f} | {megabytes / 1000:.2f} | {scores} |"
            print(row, flush=True)


if __name__ == "__main__":
    app.run(main)
