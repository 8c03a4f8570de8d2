"""Recording a trace of a few steps."""

import logging
from pathlib import Path

import jax
from jaxtyping import Array

_LOG = logging.getLogger(__name__)


class Profiler:
    """Traces the `steps` steps after a process's first, which compiles."""

    def __init__(self, workdir: Path, steps: int) -> None:
        self._workdir, self._steps = workdir, steps
        self._taken, self._tracing = 0, False

    def after_step(self, result: Array) -> bool:
        """Starts or stops the trace if that is due, and says whether it did."""
        self._taken += 1
        if not self._steps or self._taken not in (1, 1 + self._steps):
            return False
        result.block_until_ready()
        if self._tracing:
            self.close()
        else:
            jax.profiler.start_trace(self._workdir)
            self._tracing = True
        return True

    def close(self) -> None:
        """Writes the trace, however far it has come."""
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            _LOG.info("Wrote a profiler trace to %s.", self._workdir / "plugins" / "profile")
