"""Describes a user's class, function or object in text that is the same in every process.

Workdirs store this text, so it must not change. It leaves out the module's name, which depends on
whether the user's file was run or imported.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

_MAX_DEPTH = 6


def text_of(value: Any, depth: int = 0) -> str:
    """Returns a value's name with its arguments, such as `Focal(gamma=2.0)`.

    Lists and dicts count only as a dataclass's fields, since elsewhere a run may fill them.
    """

    def as_call(name: str, kwargs: Mapping[Any, Any], args: Sequence[Any] = ()) -> str:
        parts = [text_of(x, depth + 1) for x in args]
        parts += sorted(f"{key}={text_of(x, depth + 1)}" for key, x in kwargs.items())
        return f"{name}({', '.join(parts)})"

    kind = type(value).__qualname__
    if value is None or isinstance(value, bool | int | float | str | enum.Enum | np.dtype):
        return repr(value)
    if isinstance(value, type):
        return value.__qualname__
    if depth > _MAX_DEPTH:
        return kind
    if hasattr(value, "__array__"):
        return f"array({hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:12]})"
    if isinstance(value, tuple):
        return as_call("", {}, value)
    if isinstance(value, Mapping) and isinstance(value, Hashable):
        return as_call("", value)
    if isinstance(value, functools.partial):
        return as_call(text_of(value.func, depth + 1), value.keywords, value.args)
    if inspect.isfunction(value) and "<" in value.__qualname__:  # A lambda, or made by a function.
        captured, code = inspect.getclosurevars(value).nonlocals, value.__code__
        if value.__name__ != "<lambda>":
            return as_call(value.__qualname__, captured)
        numbers = (x for x in code.co_consts if isinstance(x, int | float))
        return as_call("lambda", captured, (*code.co_names, *numbers))
    if dataclasses.is_dataclass(value):
        names = {field.name for field in dataclasses.fields(value)} - {"parent"}
        return as_call(kind, {name: _as_tuple(getattr(value, name)) for name in names})
    if depth == 0 and not hasattr(value, "__name__") and hasattr(value, "__dict__"):
        return as_call(kind, {name: x for name, x in vars(value).items() if name[:1] != "_"})
    return getattr(value, "__name__", kind)


def _as_tuple(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple(value.items())
    return tuple(value) if isinstance(value, list) else value
