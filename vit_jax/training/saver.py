"""Saving in the background. Every host makes the same calls, and writes its own shares."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from vit_jax.checkpoints.checksummed import Writer
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.devices import hosts
from vit_jax.devices.sharding import Layout
from vit_jax.devices.shares import own_shares
from vit_jax.errors import UserError
from vit_jax.models.head import Scaling
from vit_jax.ops.cpu import heap
from vit_jax.training.monitor import NotFiniteError
from vit_jax.weights.weights import Weights

# From the saved steps to those that must stay, beside the newest.
Keep = Callable[[Sequence[int]], Collection[int]]


class _Save(NamedTuple):
    step: int
    keep: Keep
    writing: futures.Future[None]


class Saver:
    """The steps pause only while the devices' arrays are copied to the hosts.

    Saves are written in order, and none after one has failed. So a checkpoint is whole only if all
    before it were. Leaving the `with` block waits for this host's writes, whatever has happened.
    `before` runs in the background ahead of each write, and may forbid it by raising.
    """

    def __init__(self, layout: Layout, before: Callable[[], None] = lambda: None) -> None:
        self._layout, self._before = layout, before
        self._pending: dict[SavedRun, _Save] = {}

    def __enter__(self) -> Self:
        attempt = hosts.on_first(lambda: uuid.uuid4().hex)
        self._writer = Writer(jax.process_index(), jax.process_count(), attempt)
        self._thread = futures.ThreadPoolExecutor(1, "save")
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        self._pending.clear()

    def save(
        self,
        saved: SavedRun,
        step: int,
        weights: Weights,
        optimizer: Any,
        run: Mapping[str, Any],
        scaling: Scaling | None,
        keep: Keep = lambda _: (),
    ) -> None:
        """Starts `saved.save` for arrays that are on the devices, once its last one has ended."""
        if saved in self._pending:
            self.wait()
        params, optimizer = own_shares((weights.params, optimizer), self._layout)
        weights = dataclasses.replace(weights, params=params)
        earlier = [save.writing for save in self._pending.values()]

        def write() -> None:
            for future in earlier:
                future.result()
            for share in jax.tree.leaves((params, optimizer)):
                if not all(np.isfinite(piece.values).all() for piece in share.pieces):
                    raise NotFiniteError(step)
            self._before()
            saved.save(step, weights, optimizer, run, keep(saved.steps()), scaling, self._writer)

        self._pending[saved] = _Save(step, keep, self._thread.submit(write))
        self._thread.submit(heap.release_freed_memory)

    def check(self) -> None:
        """Raises the error of a save that has failed on any host, and waits for no other."""
        if not self._pending:
            return
        ended = [save.writing for save in self._pending.values() if save.writing.done()]
        own = [len(ended) == len(self._pending), any(x.exception() for x in ended)]
        has_ended, has_failed = zip(*hosts.gather(own), strict=True)
        if all(has_ended) or any(has_failed):
            self.wait()

    def wait(self) -> None:
        """Returns once every save is whole. If one fails on any host, all raise its error."""
        pending, self._pending = self._pending, {}
        futures.wait([save.writing for save in pending.values()])
        for saved, save in pending.items():
            try:
                _require_written(saved, save)
            except (UserError, NotFiniteError):
                hosts.on_first(lambda: self._tidy(pending))
                raise
        for saved, save in pending.items() if hosts.is_first() else ():
            # Its own write may have ended before another host's made the checkpoint whole.
            self._thread.submit(lambda x, keep: x.prune(keep(x.steps())), saved, save.keep)

    def _tidy(self, runs: Iterable[SavedRun]) -> None:
        """Gives back the room that a failed save took. Its own error is the one to report."""
        with contextlib.suppress(OSError, UserError):
            self._before()
            for saved in runs:
                saved.tidy()


def _require_written(saved: SavedRun, save: _Save) -> None:
    error = save.writing.exception()
    if error and not isinstance(error, UserError | OSError | NotFiniteError):
        raise error
    own = [isinstance(error, NotFiniteError), error and str(error)]
    has_diverged, messages = zip(*hosts.gather(own), strict=True)
    if any(has_diverged):
        raise NotFiniteError(save.step)
    if message := next(filter(None, messages), None):
        raise UserError(message) from error
    if not hosts.on_first(lambda: saved.has(save.step)):
        raise UserError(
            f"Every host has saved step {save.step}, but the first can't see all their files in "
            f"{saved.folder}; choose a --workdir that they share, such as a gs:// address."
        )
