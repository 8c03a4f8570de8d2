"""Lets the hosts of one run agree. Every host must call these functions at the same points."""

import collections
import contextlib
import itertools
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from vit_jax.errors import DivergedError, StoppedError, UserError, abridged

T = TypeVar("T")


class SavedAndInterrupted(KeyboardInterrupt):
    """Ctrl-C has stopped a run in good order, as SIGTERM would have."""


def is_first() -> bool:
    """Returns whether this is host 0, which writes the log, the metrics and the results."""
    return jax.process_index() == 0


def require_joined() -> None:
    """Refuses hosts that can't work as one. It sends no message, so it may come before any."""
    counts = collections.Counter(device.process_index for device in jax.devices())
    if len(counts) > 1 and not jax.distributed.is_initialized():  # A pod's chips find each other.
        raise UserError(
            f"This is one of {len(counts)} hosts, which can't save or stop together until they are "
            "joined; give each --detect_cluster, or in Python call jax.distributed.initialize()."
        )
    if len(set(counts.values())) > 1:
        each = abridged([f"process {host} has {n}" for host, n in sorted(counts.items())], 16)
        raise UserError(f"The hosts differ in the number of devices: {each}.")


def gather(value: Any) -> list[Any]:
    """Returns every host's value, which must be fit for JSON. Arrays may come back as lists."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value, default=np.ndarray.tolist).encode()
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


@contextlib.contextmanager
def failing_together(*kinds: type[Exception]) -> Iterator[None]:
    """Makes every host raise if the block raises one of these errors on any. Earlier kinds win."""
    own_error, own_failure = None, None
    try:
        yield
    except kinds as error:
        rank = next(i for i, kind in enumerate(kinds) if isinstance(error, kind))
        own_error, own_failure = error, [rank, str(error)]
    if failures := [failure for failure in gather(own_failure) if failure]:
        rank, message = min(failures)
        raise own_error if own_error and own_failure == [rank, message] else kinds[rank](message)


@contextlib.contextmanager
def ending_together() -> Iterator[None]:
    """Makes the hosts wait for each other after a block that has stopped all of them at one step.

    The first host may take long to close a tracker. If the others were exiting meanwhile, JAX would
    give up waiting for it, and abort them all with a status that no scheduler requeues.
    """
    try:
        yield
    except (StoppedError, DivergedError, SavedAndInterrupted):
        gather(None)
        raise


def require_same(facts: Mapping[str, Any], remedy: str) -> None:
    """Refuses hosts that disagree, since their sums would be wrong with no other sign."""
    require_joined()
    first, *others = gather(facts)
    names = dict.fromkeys(name for host in (first, *others) for name in host)
    if differing := [name for name in names if any(x.get(name) != first.get(name) for x in others)]:
        raise UserError(f"The hosts differ in {abridged(differing)}; {remedy}.")


class _StopSignal(threading.Event):
    """A signal handler that only takes note, until Ctrl-C comes a second time."""

    is_interrupted = False

    def __call__(self, number: int, *_: object) -> None:
        if number == signal.SIGINT:
            if self.is_interrupted:
                raise KeyboardInterrupt
            self.is_interrupted = True
            os.write(2, b"Saving after this step. Ctrl-C again stops with no new save.\n")
            if jax.process_count() > 1:
                signal.raise_signal(signal.SIGTERM)  # JAX then tells the other hosts.
        self.set()


class _AgreedStop:
    """Says whether the hosts have come to the step at which they agreed to stop.

    JAX answers yes for one number only: the next after the last that a host had asked about when
    the signal came. So the numbers count this process's calls, wherever a run starts or resumes.
    """

    _calls, has_come = itertools.count(1), False

    def __call__(self, _: int) -> bool:
        self.has_come |= multihost_utils.reached_preemption_sync_point(next(self._calls))
        return self.has_come


@contextlib.contextmanager
def catching_sigterm() -> Iterator[Callable[[int], bool]]:
    """Yields a function to call at every step. After a SIGTERM, all hosts get True at one step.

    Ctrl-C does the same, and is raised again once the block has ended or stopped.
    """
    is_alone = jax.process_count() == 1  # Otherwise JAX has caught SIGTERM since they connected.
    outer = signal.getsignal(signal.SIGTERM)  # A sweep must hear of one that a trial outlasts.
    if isinstance(outer, _StopSignal):
        yield lambda _: outer.is_set()
        return
    caught, numbers = _StopSignal(), [signal.SIGTERM] if is_alone else []
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        numbers.append(signal.SIGINT)
    can_set_handlers = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in numbers if can_set_handlers else ():
            before = signal.signal(number, caught)
            stack.callback(signal.signal, number, before or signal.SIG_DFL)
        try:
            yield (lambda _: caught.is_set()) if is_alone else _AgreedStop()
        except StoppedError as stop:
            if caught.is_interrupted:
                raise SavedAndInterrupted(str(stop)) from None
            raise
    if caught.is_interrupted:
        raise KeyboardInterrupt("The run had reached its end, and is whole.")
