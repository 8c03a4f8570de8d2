"""Times a LoRA step beside a step of full fine-tuning, and compares their peak memory.

python -m benchmarks.methods --model=ViT-B_16 --batch=8 --rounds=5
"""

import contextlib
import os
import statistics

from absl import app, flags

from benchmarks.case import MODELS, Case, Machine
from benchmarks.sides import Ratio, Side, alternate

_MODEL = flags.DEFINE_enum("model", "ViT-B_16", MODELS, "The model, at 224 px.")
_PRECISION = flags.DEFINE_enum("precision", "auto", ["auto", "float32", "bfloat16"], "For both.")
_BATCH = flags.DEFINE_integer("batch", 8, "Images in a step.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed turns for each method.", lower_bound=1)


def main(_: list[str]) -> None:
    """Prints the table."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share a GPU's memory.
    with contextlib.ExitStack() as stack:
        sides = {}
        for method in ("full", "lora"):
            side = sides[str(method)] = stack.enter_context(Side())
            case = Case(_MODEL.value, _BATCH.value, True, _PRECISION.value, method)
            side.prepare("ours.make_step", case)
        seconds = alternate(sides, _ROUNDS.value)
        peaks = {name: side.call("ours.peak_bytes") for name, side in sides.items()}
        machine: Machine = side.call("ours.machine", _PRECISION.value)

    print(f"{machine.name}; {machine.precision}; {_MODEL.value}; batch {_BATCH.value}\n")
    print("| Method | Images/s | Speed over full's | Peak GB | Memory over full's |")
    print(f"{'|---' * 5}|")
    for name, peak in peaks.items():
        speed = _BATCH.value / statistics.median(seconds[name])
        ratio, share = Ratio.of(seconds[name], seconds["full"]), peak / peaks["full"]
        print(f"| {name} | {speed:.2f} | {ratio} | {peak / 1e9:.2f} | {share:.2f} |")


if __name__ == "__main__":
    app.run(main)
