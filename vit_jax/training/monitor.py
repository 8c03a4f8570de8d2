"""Keeps track of the steps' losses, their speed, and the images that they skipped."""

import collections
import contextlib
import dataclasses
import logging
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import jax
from jaxtyping import Array

from vit_jax.data import damage
from vit_jax.data.pipeline.batch import LEFT_OUT, Batch
from vit_jax.devices import parallel
from vit_jax.errors import UserError
from vit_jax.tasks.forward import SOWN

_LOG = logging.getLogger(__name__)

_DAMAGED_BY_CHANCE = 7  # So many in one batch may be chance, even if few images are damaged.


class NotFiniteError(ArithmeticError):
    """The weights after `step` updates are not finite, or give a loss that is not."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step


@dataclasses.dataclass
class Tally:
    """The time that the steps took and the images they skipped. A checkpoint stores these."""

    timed_images: int = 0
    seconds: float = 0.0
    unreadable: list[str] = dataclasses.field(default_factory=list)
    seconds_waiting: float = 0.0

    @classmethod
    def restored(cls, record: dict[str, Any]) -> Self:
        """Rebuilds a stored tally. Timings from before the wait was stored start again."""
        tally = cls(**record)
        return tally if "seconds_waiting" in record else cls(unreadable=tally.unreadable)

    @property
    def damaged(self) -> list[str]:
        """The messages in `unreadable`, without those of copies that were left out on purpose."""
        return _about_damage(self.unreadable)

    @property
    def copies_left_out(self) -> int:
        """The number of held-out images whose copies the loader has masked out."""
        return len(self.unreadable) - len(self.damaged)

    @property
    def images_per_second(self) -> float | None:
        """The speed of training, or None if every step so far included a compilation."""
        return self.timed_images / self.seconds if self.seconds else None

    @property
    def wait_fraction(self) -> float | None:
        """The share of `seconds` in which the loop waited for a batch."""
        return self.seconds_waiting / self.seconds if self.seconds else None


class Monitor:
    """Records the steps. It reads each loss one step late, so the devices never wait for the host.

    `on_loss` is given each step and its loss, without any terms that the module added by `sow`.
    The run stops if too many of its `train_size` images are damaged.
    """

    def __init__(
        self,
        tally: Tally,
        on_loss: Callable[[int, float], None] | None = None,
        train_size: int = sys.maxsize,
    ) -> None:
        self._train_size, self._empty_steps = train_size, 0
        self.tally, self._recent, self._on_loss = tally, Tally(), on_loss
        self._pending: tuple[int, Any, Mapping[str, Any]] | None = None
        self._losses: dict[str, list[float]] = collections.defaultdict(list)
        self._compiled: set[tuple[Any, ...]] = set()
        self._skipped = set(tally.unreadable)
        self._restart_clock()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the last step and checks its loss, and leaves the block out of the speed."""
        if self._pending:
            self._check_pending()
            self._count_time(images=0)
        yield
        self._restart_clock()

    def timing(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Passes batches on, and notes how long each took if the devices ran out of work."""
        asked = time.perf_counter()
        for batch in batches:
            if self._pending is None or self._pending[1].is_ready():
                self._waited = time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def note_unreadable(self, messages: Iterable[str]) -> None:
        """Counts each masked image once, and stops the run if too many are damaged."""
        new = [message for message in dict.fromkeys(messages) if message not in self._skipped]
        self._skipped.update(new)
        self.tally.unreadable += new
        for message in _about_damage(new):
            damage.require_few_damaged(self.tally.damaged, self._train_size, "training")
            _LOG.warning("%s It is skipped.", message)

    def require_any_readable_image(self, steps: int) -> None:
        """Refuses to end a run whose steps had no usable image, unless there was only one."""
        if self._empty_steps == steps > 1:
            raise UserError(
                f"No image was left to train on in {steps} steps. {self.tally.unreadable[-1]}"
            )

    def record(
        self,
        step: int,
        loss: Array,
        batch: Batch,
        *,
        terms: Mapping[str, Array] | None = None,
    ) -> None:
        """Notes a step that was just dispatched."""
        shapes = tuple(x.shape for x in batch.arrays.values())
        own_images = math.prod(shapes[0][:2])
        images = jax.process_count() * own_images
        damaged = [*dict.fromkeys(_about_damage(batch.unreadable))]
        # A large split would reach its own cap on damaged images only after many such batches.
        if len(damaged) > max(own_images / 2, _DAMAGED_BY_CHANCE):
            raise damage.too_many_damaged(damaged, own_images, f"the batch of step {step}")
        self.note_unreadable(batch.unreadable)
        compiles = shapes not in self._compiled
        self._compiled.add(shapes)
        self._check_pending()
        if len(batch.unreadable) < images:  # Otherwise the batch has no loss.
            self._pending = (step, loss, terms or {})
        else:
            self._empty_steps += 1
        if compiles:
            self._check_pending()
        if not compiles:
            self._count_time(images)
        self._restart_clock()

    def scalars(self) -> dict[str, float]:
        """Returns the mean losses, the speed and the wait for data since the last call."""
        scalars = {name: statistics.fmean(values) for name, values in self._losses.items()}
        if speed := self._recent.images_per_second:
            scalars["images_per_second"] = speed
            scalars["img_sec_core_train"] = speed / jax.device_count()
            scalars["data_wait_fraction"] = self._recent.wait_fraction or 0.0
        if damaged := self.tally.damaged:
            scalars["train_images_skipped"] = len(damaged)
        self._losses.clear()
        self._recent = Tally()
        return scalars

    def _restart_clock(self) -> None:
        self._started, self._waited = time.perf_counter(), 0.0

    def _count_time(self, images: int) -> None:
        for tally in (self.tally, self._recent):
            tally.timed_images += images
            tally.seconds += time.perf_counter() - self._started
            tally.seconds_waiting += self._waited

    def _check_pending(self) -> None:
        """Waits for the loss of the last step that was recorded, and notes it."""
        if not self._pending:
            return
        (step, loss, terms), self._pending = self._pending, None
        total = float(parallel.unreplicate(loss))
        if not math.isfinite(total):
            raise NotFiniteError(step - 1)
        self._losses["train_loss"].append(total)
        for name, on_devices in terms.items():
            term = float(parallel.unreplicate(on_devices))
            self._losses[f"train_loss/{name}"].append(term)
            if name.startswith(SOWN):
                total -= term
        if self._on_loss:
            self._on_loss(step, total)


def _about_damage(messages: Iterable[str]) -> list[str]:
    return [message for message in messages if not message.startswith(LEFT_OUT)]
