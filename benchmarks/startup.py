"""Times a training command up to its first step, with an empty compilation cache and a warm one.

python -m benchmarks.startup -- --config=demo
"""

import statistics
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks.commands import cost, training
from benchmarks.sides import Ratio

_ROUNDS = flags.DEFINE_integer("rounds", 3, "Pairs of a cold and a warm start.", lower_bound=1)


def main(arguments: list[str]) -> None:
    """Prints both times, and the warm one's share of the cold one."""
    seconds: dict[str, list[float]] = {"cold": [], "warm": []}
    for _ in range(_ROUNDS.value):
        with tempfile.TemporaryDirectory() as scratch:
            for name, times in seconds.items():
                command = training(arguments[1:], Path(scratch, name))
                ready = cost(command, {"VIT_JAX_CACHE": scratch}, "Prepared the training step")
                times.append(ready.seconds)
    cold, warm = map(statistics.median, seconds.values())
    print(f"Cold {cold:.1f} s, warm {warm:.1f} s: {Ratio.of(seconds['cold'], seconds['warm'])}")


if __name__ == "__main__":
    app.run(main)
