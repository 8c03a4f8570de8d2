"""Agreeing among the processes of one run. Each must call these at the same points."""

import contextlib
import json
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from vit_jax.errors import UserError, abridged

T = TypeVar("T")


def is_first() -> bool:
    """Whether this is the host that writes."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's value, which must be fit for JSON."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = text.ljust(2 ** max(longest.bit_length(), 8))  # Each length is a compilation.
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def on_first(action: Callable[[], T]) -> T:
    """Runs an action on the first host. All get its result, or fail with its error."""
    if jax.process_count() == 1:
        return action()
    result, failure = None, None
    try:
        result = action() if is_first() else None
    except (UserError, OSError) as error:
        failure = str(error)
    shared, failure = gather([result, failure])[0]
    if failure is not None:
        raise UserError(failure)
    return shared


def require_same(facts: Mapping[str, Any], remedy: str) -> None:
    """Refuses hosts that disagree, since their sums would be wrong with no other sign."""
    first, *others = gather(facts)
    if differing := [name for name in facts if any(x[name] != first[name] for x in others)]:
        raise UserError(f"The hosts differ in {abridged(differing)}; {remedy}.")


class _Caught(threading.Event):
    """A signal handler that only takes note."""

    def __call__(self, *_: object) -> None:
        self.set()


@contextlib.contextmanager
def catching_sigterm() -> Iterator[Callable[[int], bool]]:
    """Yields a function to call at every step. After a SIGTERM, all hosts get True at one step."""
    if jax.process_count() > 1:  # JAX has caught the signal since the hosts connected.
        yield multihost_utils.reached_preemption_sync_point
        return
    outer = signal.getsignal(signal.SIGTERM)  # A sweep must hear of one that a trial outlasts.
    caught = outer if isinstance(outer, _Caught) else _Caught()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, caught)
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield lambda _: caught.is_set()
