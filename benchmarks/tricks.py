"""Measures what each hand-written kernel and trick is worth in a step, at 224 px.

python -m benchmarks.tricks --trick=chunks --trick=winograd --rounds=5
"""

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor

from absl import app, flags

from benchmarks.case import Case
from benchmarks.plain_forms import TRICKS
from benchmarks.sides import Ratio, Side, alternate, cpu_name

_TRICKS = flags.DEFINE_multi_enum("trick", [*TRICKS], [*TRICKS], "Those to leave out in turn.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed turns for each side.", lower_bound=1)


def report(case: Case, tricks: list[str]) -> None:
    """Times a step with all the tricks and without each of `tricks`, and prints a row for each."""
    with contextlib.ExitStack() as stack:
        sides = {name: stack.enter_context(Side()) for name in ("all", *tricks)}
        with ThreadPoolExecutor(2) as pool:
            ready = [pool.submit(sides["all"].prepare, "ours.make_step", case)]
            ready += [
                pool.submit(sides[x].prepare, "plain_forms.make_step", case, x) for x in tricks
            ]
        for step in ready:
            step.result()
        seconds = alternate(sides, _ROUNDS.value)
        peaks = {name: side.call("ours.peak_bytes") for name, side in sides.items()}
    for name in tricks:
        cells = [name, f"{case.model}, {'training' if case.train else 'inference'}"]
        cells += [str(Ratio.of(seconds["all"], seconds[name])), f"{peaks['all'] / peaks[name]:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(_: list[str]) -> None:
    """Prints a Markdown table of each trick's effect on speed and memory."""
    cases = collections.defaultdict(list)
    for name in _TRICKS.value:
        cases[Case(TRICKS[name].model, TRICKS[name].batch, TRICKS[name].train)].append(name)
    print(f"{cpu_name()}\n\n| Trick | Step | Speed with it, over without | Peak memory |")
    print("|---|---|---|---|")
    for case, tricks in cases.items():
        report(case, tricks)


if __name__ == "__main__":
    app.run(main)
