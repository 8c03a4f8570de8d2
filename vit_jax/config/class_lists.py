"""Reads the list of class names that `--classes` or `distillation.classes` gives."""

import os
from pathlib import Path

from vit_jax.errors import UserError


def class_names(text: str) -> list[str]:
    """Returns the names in a text with commas between, or in the lines of a `.txt` file."""
    if not text.lower().endswith(".txt"):
        # `Path.is_file` would raise an error for a list that is too long to be a file's name.
        if os.path.isfile(text) and Path(text).suffix:  # noqa: PTH113
            raise UserError(f"A list of classes must be a .txt file, and {text} is not.")
        return [name.strip() for name in text.split(",") if name.strip()]
    try:
        lines = Path(text).expanduser().read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise UserError(f"The list of classes {text} can't be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"The list of classes {text} is not UTF-8; save it as that.") from error
    return [line.strip() for line in lines if line.strip()]
