"""Tells a damaged image, which may be skipped, from data that can't be reached, which may not."""

import os
from collections.abc import Collection, Sequence

from vit_jax.data import open_file_limit
from vit_jax.errors import UserError

_SKIPPED_SHARE, _SKIPPED_IN_ANY_SPLIT = 0.05, 2


class UnreadableImageError(UserError):
    """An image is damaged, or the model can't use it. A run may skip a few such images."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"Can't read the image {name}: {cause}.")
        self.image, self.cause = name, cause

    def require_no_outage(self, known_damaged: Collection[str] | None) -> None:
        """Stops the run if the image was sound at its start, since storage may be at fault.

        A failing server or mount can hand over an empty file, or an error page, with no error.
        `known_damaged` names the images that were damaged then. None means that nobody looked.
        """
        if known_damaged is not None and self.image not in known_damaged:
            cause = f"it was sound when the run began, but now {self.cause}"
            raise UnreachableError(self.image, cause) from self


class UnsuitableImageError(UnreadableImageError):
    """An image's file is sound, but the model's levels or background don't suit its values."""

    def require_no_outage(self, known_damaged: Collection[str] | None) -> None:
        """Does nothing, since the file was read whole."""


class UnreachableError(UserError):
    """Storage did not hand over a file or a folder. No reader may go on without it."""

    def __init__(self, path: object, cause: OSError | str) -> None:
        if isinstance(cause, OSError):
            open_file_limit.raise_if_exhausted(cause)
            cause = os.strerror(cause.errno) if cause.errno else str(cause)
        super().__init__(
            f"Can't read {path}: {cause}. Check that it is there, that its storage is mounted and "
            "that you may read it, and then repeat the command."
        )


def require_few_damaged(messages: Sequence[str], size: int, where: str) -> None:
    """Refuses to skip more than a twentieth of some images, or two if that is more.

    Args:
      messages: why each of the damaged images can't be read.
      size: the number of images, damaged or not.
      where: what those images are, such as the name of their split.
    """
    allowed = max(_SKIPPED_SHARE * size, _SKIPPED_IN_ANY_SPLIT)
    if len(messages) > min(allowed, size - 1):
        raise too_many_damaged(messages, size, where)


def too_many_damaged(messages: Sequence[str], size: int, where: str) -> UserError:
    """Returns the error for more damaged images than may be skipped."""
    return UserError(
        f"{len(messages)} of the {size} images in {where} can't be read, which is too many to "
        f"skip. {messages[-1]} Restore or remove those files, and repeat the command."
    )
