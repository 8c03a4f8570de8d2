"""The benchmarks' arithmetic. No test depends on how long anything takes."""

import pytest

from benchmarks import commands, ours
from benchmarks.case import Case
from benchmarks.sides import Ratio


def test_a_ratio_pairs_the_turns_of_each_round():
    assert Ratio.of([1, 10, 2], [2, 15, 6]) == Ratio(median=2, low=1.5, high=3)


def test_the_operations_counted_are_those_done():
    tokens, width = 197, 384
    whole_block = tokens * (12 * width**2 + 2 * tokens * width)
    last_block = tokens * 2 * width**2 + 10 * width**2 + 2 * tokens * width
    multiplies = 196 * 768 * width + 11 * whole_block + last_block + width * 1000
    assert ours.matmul_flops(Case("ViT-S_16", batch=2, train=True)) == 2 * multiplies * 2 * 3


@pytest.mark.parametrize("until", ["", "Ready"])
def test_a_command_that_fails_has_no_time(until):
    with pytest.raises(SystemExit, match="Broken"):
        commands.cost(["-c", "raise SystemExit('Broken')"], {}, until)
