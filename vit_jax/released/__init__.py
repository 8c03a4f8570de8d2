"""The import paths of earlier releases. Nothing in the package uses them.

`released/PACKAGE/NAME.py` is imported as `vit_jax.PACKAGE.NAME`.
"""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def former_modules(package: str) -> str:
    """The folder that a package adds to its `__path__`."""
    return str(Path(__file__).parent.joinpath(*package.split(".")[1:]))


def alias(former: str, present: str) -> None:
    """Makes the module that is being imported the very one that took its place."""
    sys.modules[former] = importlib.import_module(present)


def moved(**homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for names that are now in a module that it may not import."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"The module has no attribute {name!r}.")
        return getattr(importlib.import_module(homes[name]), name)

    return find
