"""One check: a function that says what it found, or raises. Every host runs each."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax

from vit_jax.devices import hosts
from vit_jax.errors import UserError

_SECONDS, _MOST_CALLS = 3.0, 2048


class Check(NamedTuple):
    """What came of it."""

    name: str
    passed: bool
    detail: str


class FailedError(Exception):
    """The message says what is wrong."""


def outcome(name: str, check: Callable[[], str]) -> Check:
    """It passes if it does on all the hosts. The detail is that of the first to fail."""
    try:
        own = Check(name, True, check())
    except (FailedError, UserError) as error:
        own = Check(name, False, str(error))
    except Exception as error:  # Whatever a driver raises belongs in the report.
        own = Check(name, False, f"{type(error).__name__}: {error}")
    each = [Check(*x) for x in hosts.gather(own)]
    failed = [host for host, x in enumerate(each) if not x.passed]
    if failed and len(failed) < len(each):
        places = ", ".join(map(str, failed))
        return Check(name, False, f"In process {places}: {each[failed[0]].detail}")
    return each[0]


def seconds_for(work: Callable[[], object]) -> float:
    """One call's time on the slowest host, once it has compiled and any buffer has run dry."""
    calls, result = 1, jax.block_until_ready(work())
    while True:
        started = time.perf_counter()
        for _ in range(calls):
            before, result = result, work()
            jax.block_until_ready(before)  # One call ahead, as in training.
        jax.block_until_ready(result)
        seconds: float = max(hosts.gather(time.perf_counter() - started))
        if seconds >= _SECONDS or calls == _MOST_CALLS:
            return seconds / calls
        calls *= 2
