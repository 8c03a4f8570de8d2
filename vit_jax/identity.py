"""Text that tells a user's class, function or object from another, and is the same in any process.

It leaves out the module's name, which depends on whether the file was run or imported.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

_DEEPEST = 6


def text_of(value: Any, depth: int = 0) -> str:
    """Its name and what it was given. Lists and dicts count only as a dataclass's fields, since
    elsewhere they may be what a run fills.
    """

    def call(name: str, named: Mapping[Any, Any], given: Sequence[Any] = ()) -> str:
        parts = [text_of(x, depth + 1) for x in given]
        parts += sorted(f"{key}={text_of(x, depth + 1)}" for key, x in named.items())
        return f"{name}({', '.join(parts)})"

    kind = type(value).__qualname__
    if value is None or isinstance(value, bool | int | float | str | enum.Enum | np.dtype):
        return repr(value)
    if isinstance(value, type):
        return value.__qualname__
    if depth > _DEEPEST:
        return kind
    if hasattr(value, "__array__"):
        return f"array({hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:12]})"
    if isinstance(value, tuple):
        return call("", {}, value)
    if isinstance(value, Mapping) and isinstance(value, Hashable):
        return call("", value)
    if isinstance(value, functools.partial):
        return call(text_of(value.func, depth + 1), value.keywords, value.args)
    if inspect.isfunction(value) and "<" in value.__qualname__:  # A lambda, or made by a function.
        held, code = inspect.getclosurevars(value).nonlocals, value.__code__
        if value.__name__ != "<lambda>":
            return call(value.__qualname__, held)
        numbers = (x for x in code.co_consts if isinstance(x, int | float))
        return call("lambda", held, (*code.co_names, *numbers))
    if dataclasses.is_dataclass(value):
        names = {field.name for field in dataclasses.fields(value)} - {"parent"}
        return call(kind, {name: _fixed(getattr(value, name)) for name in names})
    if depth == 0 and not hasattr(value, "__name__") and hasattr(value, "__dict__"):
        return call(kind, {name: x for name, x in vars(value).items() if not name.startswith("_")})
    return getattr(value, "__name__", kind)


def _fixed(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple(value.items())
    return tuple(value) if isinstance(value, list) else value
