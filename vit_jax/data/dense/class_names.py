"""Decides when two spellings are the name of one class."""

import unicodedata
from collections.abc import Mapping

from vit_jax.errors import UserError
from vit_jax.names import fold


def class_key(name: str) -> str:
    """Returns the same text for names that differ only in case, spacing or Unicode form.

    A single letter keeps its case, because `A` and `a` are two classes among characters.
    """
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    return name if len(name) == 1 else fold(name)


def require_distinct(names: Mapping[int, str], where: object) -> None:
    """Refuses two numbered classes that have one name."""
    first: dict[str, int] = {}
    for number, name in names.items():
        if (other := first.setdefault(class_key(name), number)) != number:
            raise UserError(
                f"The classes {other} ({names[other]!r}) and {number} ({name!r}) in {where} have "
                "the same name. Rename one of them, or merge them into one class."
            )
