"""Recording a trace of a few steps."""

import logging
from pathlib import Path

import jax

_LOG = logging.getLogger(__name__)


class Profiler:
    """Traces the `steps` steps after a process's first, which compiles."""

    def __init__(self, workdir: Path, steps: int) -> None:
        self._workdir, self._steps, self._tracing = workdir, steps, False

    def switches_after(self, steps_taken: int) -> bool:
        """Whether the trace starts or stops once this process has taken so many steps."""
        return self._steps > 0 and steps_taken in (1, 1 + self._steps)

    def switch(self) -> None:
        """Starts or stops the trace. The devices should have finished their work."""
        if self._tracing:
            self.close()
        else:
            jax.profiler.start_trace(self._workdir)
            self._tracing = True

    def close(self) -> None:
        """Writes the trace, however far it has come."""
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            _LOG.info("Wrote a profiler trace to %s.", self._workdir / "plugins" / "profile")
