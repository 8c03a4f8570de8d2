"""Defines the batch that a loader hands to the devices."""

from typing import Any, NamedTuple

# How the message starts for an image that is masked out as a copy, and not for damage.
LEFT_OUT = "A training image is left out, because it is a copy of the held-out image"


class Batch(NamedTuple):
    """The `arrays` for the devices, and a message in `unreadable` for each masked image.

    The arrays are `image`, `label` and `mask`, and `box` if the device is to enlarge the images.
    Training batches also have the random choices for the augmentation on the device.
    """

    arrays: dict[str, Any]
    unreadable: list[str]
