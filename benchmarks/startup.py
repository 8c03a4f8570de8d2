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
_READY = "Prepared the training step"


def main(arguments: list[str]) -> None:
    """Prints both times, and the warm one's share of the cold one."""
    with tempfile.TemporaryDirectory() as scratch:
        cost(training(arguments[1:], Path(scratch)), {}, _READY)  # Downloads what it needs.
    seconds: dict[str, list[float]] = {"cold": [], "warm": []}
    for _ in range(_ROUNDS.value):
        with tempfile.TemporaryDirectory() as scratch:
            cache = {
                "JAX_COMPILATION_CACHE_DIR": scratch,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            for name, times in seconds.items():
                command = training(arguments[1:], Path(scratch, name))
                times.append(cost(command, cache, _READY).seconds)
    cold, warm = map(statistics.median, seconds.values())
    print(f"Cold {cold:.1f} s, warm {warm:.1f} s: {Ratio.of(seconds['cold'], seconds['warm'])}")


if __name__ == "__main__":
    app.run(main)
