"""Noticing that a user has edited the code of a model, a task or an optimizer."""

import dis
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from vit_jax.identity import text_of

_LIBRARIES = ("flax", "jax", "jaxlib", "numpy", "optax", "vit_jax")


def code_of(**things: Any) -> dict[str, str]:
    """A digest of the user's own code behind each thing, to which comments are nothing.

    It follows bytecode, so `changed_code` compares only those that one version of Python made.
    """
    found = {name: x for name, x in things.items() if x is not None}
    texts = {name: repr([*_code_facts(x, set())]) for name, x in found.items()}
    digests = {name: hashlib.sha256(x.encode()).hexdigest()[:16] for name, x in texts.items()}
    return digests | {"python": sys.implementation.cache_tag} if digests else {}


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The things whose digests differ."""
    is_comparable = before.get("python") == now.get("python")
    return [name for name in now if is_comparable and before.get(name, now[name]) != now[name]]


def _code_facts(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, bool | int | float | str | bytes | None):
        yield value
    elif not (isinstance(value, type) or inspect.ismodule(value)) and hasattr(value, "__array__"):
        yield text_of(value)
    elif isinstance(value, tuple | list | Mapping | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        for item in sorted(items, key=repr) if isinstance(value, frozenset) else items:
            yield from _code_facts(item, seen)
    elif id(value) not in seen:
        seen.add(id(value))
        yield from _code_facts(_parts(value), seen)


def _parts(value: Any) -> Any:
    """What decides how a function, a class or an object behaves. A library's is only its name."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property | staticmethod | classmethod | types.MethodType):
        return getattr(value, "fget", None), getattr(value, "__func__", None)
    if _is_library(value if callable(value) and hasattr(value, "__name__") else type(value)):
        return getattr(value, "__name__", None)
    if isinstance(value, type):
        skipped = {*getattr(value, "__dataclass_fields__", ()), "scope"}
        members = (x for kind in value.__mro__ if not _is_library(kind) for x in vars(kind).items())
        return [(name, x) for name, x in members if name not in skipped and _is_written(name, x)]
    if not inspect.isfunction(function := inspect.unwrap(value)):
        attributes = getattr(value, "__dict__", {}).items()
        return type(value), [x for x in attributes if x[0][0] != "_" and x[0] != "parent"]
    code, held = function.__code__, inspect.getclosurevars(function).nonlocals
    constants = [x for x in code.co_consts if x is not None and x is not function.__doc__]
    scope = function.__globals__
    used = (*held.items(), *((x, scope[x]) for x in _names(code) if x in scope))
    fixed = sorted((x for x in used if not isinstance(x[1], list | dict)), key=lambda x: x[0])
    defaults = function.__defaults__, function.__kwdefaults__
    return code.co_code, code.co_names, constants, defaults, fixed


def _names(code: types.CodeType) -> set[str]:
    """The globals that it reads, with those of its inner functions and comprehensions."""
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}.union(*inner)


def _is_library(value: Any) -> bool:
    package = (getattr(value, "__module__", None) or "builtins").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _is_written(name: str, member: Any) -> bool:
    """Not one of the members that Python, dataclasses and flax add to a class."""
    if name.startswith("__"):
        return name in ("__call__", "__post_init__")
    return not name.startswith("_") or inspect.isfunction(member)
