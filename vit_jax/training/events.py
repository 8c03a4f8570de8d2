"""TensorBoard's event files."""

import sys
from pathlib import Path
from typing import Any


def open_events(folder: Path, step: int) -> Any:
    """A `SummaryWriter` that hides any earlier events from after `step`."""
    # tensorboardX imports torch if it can, for one type annotation, which takes seconds.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    try:
        import tensorboardX
    finally:
        if modules["torch"] is None:
            del modules["torch"]
    # An absolute path, because tensorboardX takes a name such as "s3:x" for a bucket.
    return tensorboardX.SummaryWriter(str(folder.resolve()), purge_step=step + 1)
