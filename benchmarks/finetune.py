"""Times the README's fine-tuning from start to end, and the same in timm.

python -m benchmarks.finetune --dataset=CIFAR10_FOLDER
"""

import json
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks import case
from benchmarks.commands import cost, training
from benchmarks.sides import Side

_DATASET = flags.DEFINE_string("dataset", None, "Holds train/ and test/.", required=True)


def main(_: list[str]) -> None:
    """Prints a row for each side. The weights are downloaded before either starts."""
    with Side() as side:
        machine = side.call("ours.machine", "auto")
    with Side() as side:
        side.call("peer_finetune.download")
    print(f"{machine.name}; {machine.precision}\n")
    print("| | Seconds | Peak GB | Top-1 | Waiting for data |\n|---|---|---|---|---|")
    keys = {
        "pretrained": f"hf://{case.PRETRAINED}",
        "dataset": _DATASET.value,
        "pp.crop": case.FINETUNE_SIZE,
        "batch": case.FINETUNE_BATCH,
        "total_steps": case.FINETUNE_STEPS,
        "warmup_steps": case.FINETUNE_WARMUP,
        "calibrate": False,  # The peer does not.
    }
    arguments = ["--config=finetune", *(f"--config.{key}={value}" for key, value in keys.items())]
    with tempfile.TemporaryDirectory() as scratch:
        ours, peer = Path(scratch, "vit_jax"), Path(scratch, "timm")
        commands = {
            ours: training(arguments, ours),
            peer: ["-m", "benchmarks.peer_finetune", _DATASET.value, machine.precision, str(peer)],
        }
        for workdir, command in commands.items():
            seconds, megabytes = cost(command, {"JAX_ENABLE_COMPILATION_CACHE": "false"})[:2]
            results = json.loads((workdir / "results.json").read_text())
            scores = f"{results['top1']:.2%} | {results['train_data_wait_fraction']:.2%}"
            row = f"| {workdir.name} | {seconds:.0f} | {megabytes / 1000:.2f} | {scores} |"
            print(row, flush=True)


if __name__ == "__main__":
    app.run(main)
