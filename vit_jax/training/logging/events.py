"""Opens TensorBoard's event file."""

from pathlib import Path
from typing import Any


def open_events(folder: Path, step: int) -> Any:
    """Returns a `SummaryWriter` that hides any earlier events from after `step`."""
    import tensorboardX  # It imports torch if that is installed, which takes seconds.

    # An absolute path, because tensorboardX takes a name such as "s3:x" for a bucket.
    return tensorboardX.SummaryWriter(str(folder.resolve()), purge_step=step + 1)
