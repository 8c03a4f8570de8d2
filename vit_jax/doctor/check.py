"""Runs and times a check on all the hosts together.

A check is a function that returns a description of what it found, or raises an error.
"""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax

from vit_jax.devices import hosts
from vit_jax.errors import UserError
from vit_jax.names import safe_message

T = TypeVar("T")

# A timing doubles its calls until it reaches one of these.
_SECONDS, _MAX_CALLS = 3.0, 2048


class Check(NamedTuple):
    """The result of one check."""

    name: str
    passed: bool
    detail: str


class FailedError(Exception):
    """A check has failed. The message says what is wrong."""


def run_check(name: str, check: Callable[[], str]) -> Check:
    """Runs a check on every host. It passes if all do, and otherwise reports the first failure."""
    try:
        own = Check(name, True, check())
    except (FailedError, UserError) as error:
        own = Check(name, False, str(error))
    except Exception as error:  # Whatever a driver raises belongs in the report.
        own = Check(name, False, f"{type(error).__name__}: {error}")
    by_host = [Check(*x) for x in hosts.gather(own._replace(detail=safe_message(own.detail)))]
    failed = [host for host, x in enumerate(by_host) if not x.passed]
    if failed and len(failed) < len(by_host):
        places = ", ".join(map(str, failed))
        return Check(name, False, f"In process {places}: {by_host[failed[0]].detail}")
    return by_host[0]


def on_all(action: Callable[[], T]) -> T:
    """Returns `action()`, but raises on every host if it fails on one, so that none hangs."""
    results: list[T] = []

    def run() -> str:
        results.append(action())
        return ""

    if not (check := run_check("", run)).passed:
        raise FailedError(check.detail)
    return results[0]


def seconds_for(work: Callable[[], object]) -> float:
    """Returns the seconds that one call takes on the slowest host, after a call to warm up."""

    def timed(calls: int) -> float:
        started, result = time.perf_counter(), None
        for _ in range(calls):
            before, result = result, work()
            jax.block_until_ready(before)  # One call ahead, as in training.
        jax.block_until_ready(result)
        return time.perf_counter() - started

    calls = 1
    on_all(functools.partial(timed, calls))
    while True:
        seconds: float = max(hosts.gather(on_all(functools.partial(timed, calls))))
        if seconds >= _SECONDS or calls == _MAX_CALLS:
            return seconds / calls
        calls *= 2
