"""`--import`: running a user's own code, so that it can register what it defines."""

import contextlib
import importlib
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from vit_jax.errors import UserError

HELP = "a Python file or module that calls vit_jax.register; it may be given several times."


def run_all(arguments: Sequence[str]) -> None:
    """Imports what each `--import` among some arguments names, in turn."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before == "--import":
            _import(argument)
        elif argument.startswith("--import="):
            _import(argument.removeprefix("--import="))


def _import(name: str) -> None:
    path = Path(name).expanduser()
    is_module = all(part.isidentifier() for part in name.split(".")) and path.suffix != ".py"
    if not (path.is_file() or is_module):
        raise UserError(f"There is no file {name!r} to --import.")
    try:
        with _searching(path.parent if path.is_file() else Path()):
            if path.is_file():
                runpy.run_path(str(path), run_name=path.stem)
            else:
                importlib.import_module(name)
    except UserError:
        raise
    except Exception as error:  # It is a program, and may fail in any way.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {x.lineno}," for x in frames if x.filename == str(path)]
        place = "".join(lines[-1:])
        raise UserError(
            f"--import={name}{place} failed: {type(error).__name__}: {error}"
        ) from error


@contextlib.contextmanager
def _searching(folder: Path) -> Iterator[None]:
    """As for a script, the modules beside it can be imported."""
    sys.path.insert(0, entry := str(folder.resolve()))
    try:
        yield
    finally:
        sys.path.remove(entry)
