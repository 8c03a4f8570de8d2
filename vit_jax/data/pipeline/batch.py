"""What a loader hands to the devices."""

from typing import Any, NamedTuple

# How the message starts for an image that is masked out as a copy, and not for damage.
LEFT_OUT = "A training image is left out, because it is a copy of the held-out image"


class Batch(NamedTuple):
    """`arrays` go to the devices; `unreadable` has a message for each image that is masked out.

    The arrays are `image`, `label` and `mask`, and `box` if the device is to enlarge the images.
    Training batches also have what `augment.draw` returns.
    """

    arrays: dict[str, Any]
    unreadable: list[str]
