"""Parses the config that OpenMMLab's runners store in a checkpoint, without running it."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from vit_jax.errors import UserError
from vit_jax.weights.reader import Config


def parse_config(meta: Config) -> Config:
    """Returns the variables that the stored config assigns, or nothing if there is no config.

    mmcv stores Python source under `config`, and mmengine under `cfg`. A value that is not made of
    literals, `dict(...)` and earlier variables is returned as its source text.
    """
    stored = meta.get("cfg") or meta.get("config")
    if isinstance(stored, Mapping):
        return stored
    if not isinstance(stored, str) or "=" not in stored:
        return {}
    variables: dict[str, Any] = {}
    try:
        for statement in ast.parse(stored).body:
            match statement:
                case ast.Assign(targets=[ast.Name(name)], value=value) if name != "_base_":
                    variables[name] = _evaluate(value, variables)
                case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()):
                    pass
                case _:
                    raise ValueError(f"line {statement.lineno} is not a plain setting")
    except (SyntaxError, ValueError, TypeError, RecursionError) as error:
        raise UserError(
            f"the config in its meta can't be read without running it ({error}); to assume the "
            "published settings, end the source with #ignore=config."
        ) from error
    return variables


def settings_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting with its dotted path. Dictionaries in a list share its path."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from settings_in(inner, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list | tuple) and any(isinstance(x, Mapping) for x in value):
        for inner in value:
            yield from settings_in(inner, path)
    else:
        yield path, [*value] if isinstance(value, tuple) else value


def lookup(config: Any, path: str) -> Any:
    """Returns the value at a dotted path, or None if the config lacks it."""
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def _evaluate(node: ast.expr, variables: Config) -> Any:
    """Returns an expression's value if it is plain data, and otherwise its source text."""
    match node:
        case ast.Name(name) if name in variables:
            return variables[name]
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate(item, variables) for item in items]
        case ast.Call(ast.Name("dict"), [], keywords):
            pairs = [(keyword.arg, keyword.value) for keyword in keywords]
        case ast.Dict(keys, values):
            names = [str(_evaluate(key, variables)) if key else None for key in keys]
            pairs = [*zip(names, values, strict=True)]
        case _:
            try:
                return ast.literal_eval(node)
            except ValueError:
                return ast.unparse(node)
    result: dict[str, Any] = {}
    for key, value in pairs:  # `**other` has no key.
        result.update({key: _evaluate(value, variables)} if key else _evaluate(value, variables))
    return result
