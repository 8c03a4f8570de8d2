"""Saves a run's state in the background. Every host makes the same calls."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, NamedTuple, Self

import jax

from vit_jax.checkpoints.saved import SavedRun, StepsToKeep
from vit_jax.devices import hosts
from vit_jax.devices.sharding import Layout
from vit_jax.errors import UserError
from vit_jax.models.head import Scaling
from vit_jax.ops.cpu import heap
from vit_jax.training.monitor import NotFiniteError
from vit_jax.weights.weights import Weights


class _PendingSave(NamedTuple):
    saved: SavedRun
    writing: futures.Future[None]


class Saver:
    """Writes one checkpoint at a time, while training goes on.

    The steps pause only while the arrays are hashed and copied from the devices. Leaving the `with`
    block waits for the write, whatever has happened.

    Args:
      layout: how the arrays lie on the devices.
      before_save: runs on the first host ahead of each save, and may forbid it by raising.
    """

    def __init__(self, layout: Layout, before_save: Callable[[], None] = lambda: None) -> None:
        self._layout, self._before = layout, before_save
        self._pending: _PendingSave | None = None
        self._known_to_be_shared: set[SavedRun] = set()

    def __enter__(self) -> Self:
        self._thread = futures.ThreadPoolExecutor(1, "save")
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        self._pending = None

    def save(
        self,
        saved: SavedRun,
        step: int,
        weights: Weights,
        optimizer: Any,
        run: Mapping[str, Any],
        scaling: Scaling | None,
        keep: StepsToKeep = lambda _: (),
    ) -> None:
        """Calls `saved.start_save` for arrays that are on the devices, once the last has ended."""
        self.wait()
        hosts.on_first(self._before)
        hosts.on_first(lambda: saved.prepare_save(step))
        if jax.process_count() > 1 and saved not in self._known_to_be_shared:
            _require_shared(saved)
            self._known_to_be_shared.add(saved)
        params, optimizer = self._layout.for_saving((weights.params, optimizer))
        weights = dataclasses.replace(weights, params=params)
        try:
            finish = saved.start_save(step, weights, optimizer, run, scaling, keep)
        except FloatingPointError:
            raise NotFiniteError(step) from None
        self._pending = _PendingSave(saved, self._thread.submit(finish))
        self._thread.submit(heap.release_freed_memory)

    def check(self) -> None:
        """Raises the error of a save that has failed, and doesn't wait for one that goes on."""
        if self._pending and all(hosts.gather(self._pending.writing.done())):
            self.wait()

    def wait(self) -> None:
        """Returns once the last save is whole. If it fails on any host, all raise its error."""
        if not self._pending:
            return
        from vit_jax.checkpoints.orbax_io import OtherHostError

        (saved, writing), self._pending = self._pending, None
        error = writing.exception()
        if error and not isinstance(error, UserError | OSError):
            raise error
        is_cause = error and not isinstance(error.__cause__, OtherHostError)
        messages = [message for message in hosts.gather(is_cause and str(error)) if message]
        if messages or error:
            hosts.on_first(lambda: self._tidy(saved))
            raise UserError(messages[0] if messages else str(error)) from error

    def _tidy(self, saved: SavedRun) -> None:
        """Frees the room that a failed save took. The save's own error is the one to report.

        Orbax doesn't wait for its other writes once one has failed, so a few files may arrive
        after this. They are never read, and a resume removes them.
        """
        with contextlib.suppress(OSError, UserError):
            self._before()
            saved.tidy()


def _require_shared(saved: SavedRun) -> None:
    """Refuses a folder that is not the same on all hosts, where each would save only a part."""
    probe = saved.folder / hosts.on_first(lambda: f".{uuid.uuid4().hex}")
    hosts.on_first(lambda: probe.write_bytes(b"\n"))
    is_shared = all(hosts.gather(probe.exists()))
    hosts.on_first(probe.unlink)
    if not is_shared:
        raise UserError(
            f"The hosts can't see each other's files in {saved.folder}; choose a --workdir that "
            "they share, such as a gs:// address."
        )
