"""Hashes the source of a user's model, task or optimizer, so that a workdir can notice an edit.

The hash covers the object's class or function, and the user's other classes, functions and
constants that it names. The rest of the file is left out, so a script may gain more experiments.
"""

import ast
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from vit_jax.identity import text_of

_LIBRARIES = {"flax", "jax", "jaxlib", "numpy", "optax", "vit_jax", *sys.stdlib_module_names}
# Says how digests were made. Those of earlier releases, of bytecode, have the cache tag alone.
_METHOD = {"python": f"{sys.implementation.cache_tag} source"}


def code_of(**objects: Any) -> dict[str, str]:
    """Returns a digest of the user's code behind each object that is not None, by its keyword."""
    texts = {name: "\n".join(_sources(x, set())) for name, x in objects.items() if x is not None}
    digests = {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}
    return digests | _METHOD if digests else {}


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the names whose digests differ, or none if the two were made in different ways."""
    is_comparable = before.get("python") == now.get("python")
    return [name for name in now if is_comparable and name in before and before[name] != now[name]]


def _sources(value: Any, seen: set[int]) -> Iterator[str]:
    """Yields the source of the user's code behind a value. Other values yield a description."""
    if isinstance(value, tuple | list | Mapping):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _sources(item, seen)
    elif isinstance(value, functools.partial):
        yield from _sources((value.func, value.args, value.keywords), seen)
    elif not _is_users(value):
        yield text_of(value, depth=1)
    elif id(value) not in seen:
        seen.add(id(value))
        if inspect.isfunction(function := inspect.unwrap(getattr(value, "__func__", value))):
            source, names = _read_definition(function)
            scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
            # A list or a dict may be one that the run fills, such as a history of losses.
            used = [scope[x] for x in names if x in scope and not isinstance(scope[x], list | dict)]
            yield source
            yield from _sources(used, seen)
        elif isinstance(value, type):
            # `inspect` can't find a class's source in a notebook, but its methods lead to it.
            fields = getattr(value, "__dataclass_fields__", ())  # A workdir compares these itself.
            for base in filter(_is_users, value.__mro__):
                for name, member in vars(base).items():
                    if inspect.isfunction(member) or not (name[0] == "_" or name in fields):
                        yield from _sources(member, seen)
        else:
            attributes = getattr(value, "__dict__", {})
            public = {x: attributes[x] for x in attributes if x[0] != "_" and x != "parent"}
            yield from _sources((type(value), public), seen)


@functools.cache  # The file may be edited while the run goes on.
def _read_definition(function: FunctionType) -> tuple[str, list[str]]:
    """Returns the source of a function or of a method's class, and the outer names that it uses.

    Comments and docstrings are dropped. Both are empty if there is no source, as in a REPL.
    """
    code = function.__code__
    linecache.checkcache(code.co_filename)
    try:
        file = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return "", []
    spanning = [x for x in ast.walk(file) if _defines_line(x, code.co_firstlineno)]
    if not spanning:
        return "", []
    statement = next((x for x in spanning if isinstance(x, ast.ClassDef)), spanning[-1])
    nodes = list(ast.walk(statement))
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return ast.dump(statement), sorted({name.id for name in names} - local | {*code.co_freevars})


def _defines_line(node: ast.AST, line: int) -> bool:
    """Returns whether a node is a class or a function that has this line, decorators included."""
    if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Lambda):
        return False
    first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
    return first <= line <= (node.end_lineno or 0)


def _is_users(value: Any) -> bool:
    """Returns whether a class, a function or an object's class is from none of the libraries."""
    owner = value if callable(value) and hasattr(value, "__name__") else type(value)
    return (getattr(owner, "__module__", None) or "builtins").partition(".")[0] not in _LIBRARIES
