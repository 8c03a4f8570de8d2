"""Records a trace of a few training steps with JAX's profiler."""

import contextlib
import logging

import jax

from vit_jax.io.storage import Location
from vit_jax.training.logging.mirror import mirrored

_LOG = logging.getLogger(__name__)


class Profiler:
    """Traces `steps` steps, starting after a process's first step, which compiles."""

    def __init__(self, workdir: Location, steps: int) -> None:
        self._workdir, self._steps, self._tracing = workdir, steps, False
        self._stack = contextlib.ExitStack()

    def switches_after(self, steps_taken: int) -> bool:
        """Returns whether the trace starts or stops once this process has taken so many steps."""
        return self._steps > 0 and steps_taken in (1, 1 + self._steps)

    def switch(self) -> None:
        """Starts or stops the trace. The devices should have finished their work."""
        if self._tracing:
            self.close()
        else:
            jax.profiler.start_trace(self._stack.enter_context(mirrored(self._workdir)).local)
            self._tracing = True

    def close(self) -> None:
        """Writes the trace, however far it has come."""
        if self._tracing:
            self._tracing = False
            with self._stack:
                jax.profiler.stop_trace()
            _LOG.info("Wrote a profiler trace to %s.", self._workdir / "plugins" / "profile")
