"""One check: a function that says what it found, or raises. Every host runs each."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax

from vit_jax.devices import hosts
from vit_jax.errors import UserError
from vit_jax.names import safe_message

T = TypeVar("T")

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
    each = [Check(*x) for x in hosts.gather(own._replace(detail=safe_message(own.detail)))]
    failed = [host for host, x in enumerate(each) if not x.passed]
    if failed and len(failed) < len(each):
        places = ", ".join(map(str, failed))
        return Check(name, False, f"In process {places}: {each[failed[0]].detail}")
    return each[0]


def on_all(action: Callable[[], T]) -> T:
    """Fails on every host if it does on one, so that none goes on alone to their next exchange."""
    results: list[T] = []

    def run() -> str:
        results.append(action())
        return ""

    if not (check := outcome("", run)).passed:
        raise FailedError(check.detail)
    return results[0]


def seconds_for(work: Callable[[], object]) -> float:
    """One call's time on the slowest host, once it has compiled and any buffer has run dry."""

    def timed(calls: int) -> float:
        started, result = time.perf_counter(), None
        for _ in range(calls):
            before, result = result, work()
            jax.block_until_ready(before)  # One call ahead, as in training.
        jax.block_until_ready(result)
        return time.perf_counter() - started

    on_all(functools.partial(timed, calls := 1))
    while True:
        seconds: float = max(hosts.gather(on_all(functools.partial(timed, calls))))
        if seconds >= _SECONDS or calls == _MOST_CALLS:
            return seconds / calls
        calls *= 2
