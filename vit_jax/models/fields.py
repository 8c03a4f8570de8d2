"""Reading and replacing the fields of any linen module."""

import collections.abc
import dataclasses
import numbers
import types
import typing
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import flax.linen as nn

from vit_jax.errors import UserError, suggestion
from vit_jax.models.backbone import body_of, has_precision, is_dense, is_ours
from vit_jax.ops import hardware

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_SEQUENCES = (tuple, list, collections.abc.Sequence)


def fields_of(module: nn.Module) -> dict[str, Any]:
    """The arguments that rebuild a module."""
    names = (field.name for field in dataclasses.fields(module) if field.init)
    return {name: getattr(module, name) for name in names if name not in ("parent", "name")}


def with_fields(module: ModuleT, /, **fields: Any) -> ModuleT:
    """A copy of a module with some fields replaced. One number may stand for a square size.

    A dense model takes its backbone's fields too.
    """
    known, family = fields_of(module), type(module).__name__
    inner = fields_of(body_of(module)) if is_dense(module) else {}
    if passed_on := {x: fields.pop(x) for x in [*fields] if x in inner and x not in known}:
        known["backbone"] = with_fields(known["backbone"], **passed_on)
    kinds, misfit = {field.name: field.type for field in dataclasses.fields(module)}, None
    for name, value in fields.items():
        if name not in known:
            raise UserError(f"{family} has no setting {name!r}.{suggestion(name, known | inner)}")
        kind, value = _kind(kinds[name], known[name]), frozen(value)
        if name in ("image_size", "patch_size") and not _fits(value, kind):
            value = (value, value) if isinstance(value, int) else value
        if value != known[name] and not _fits(value, kind):
            wanted = kind.__name__ if type(kind) is type else kind
            misfit = UserError(f"{family}'s {name} is of type {wanted}, and {value!r} is not.")
        known[name] = value
    rebuild: Any = type(module)
    try:
        rebuilt: ModuleT = rebuild(**known)  # Its own checks say more, so they come first.
    except TypeError as error:
        raise misfit or error from None
    if misfit:
        raise misfit
    return rebuilt


def with_execution(module: ModuleT, precision: str, **switches: bool) -> ModuleT:
    """Sets how it runs: its precision, `remat` and `scan_layers`. It needs the fields asked for."""
    known, resolved = fields_of(body_of(module)), hardware.resolve_precision(precision)
    fields: dict[str, Any] = {x: on for x, on in switches.items() if x in known}
    lacking = [x for x, on in switches.items() if on and x not in known]
    if has_precision(module) and "precision" in known:
        fields["precision"] = resolved
    elif precision == "bfloat16":
        lacking.append("precision")
    if lacking:
        raise UserError(
            f"Nothing would read {lacking[0]}: {type(body_of(module)).__name__} has no field of "
            "that name to take it."
        )
    return with_fields(module, **fields)


def size_fields(module: nn.Module, size: Any) -> dict[str, Any]:
    """What to set for images of one side, or of a height and a width, if it has such a field."""
    fields = fields_of(body_of(module))
    if "image_size" not in fields:
        return {}
    is_one_side = isinstance(fields["image_size"], int) and not isinstance(size, int)
    return {"image_size": size[0] if is_one_side and size[0] == size[1] else size}


def plainly_run(module: ModuleT) -> ModuleT:
    """With no loop or recomputation to hide its layers from a trace."""
    switches = {"remat", "scan_layers"}.intersection(fields_of(body_of(module)))
    return with_fields(module, **dict.fromkeys(switches, False))


def objects_of(module: nn.Module) -> dict[str, Any]:
    """The fields that hold a class, a function or the like, other than this package's defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(module)}
    ours = {
        x: y for x, y in defaults.items() if getattr(y, "__module__", "").startswith("vit_jax.")
    }
    fields = fields_of(module).items()
    return {name: x for name, x in fields if not is_plain(frozen(x)) and x is not ours.get(name)}


def is_stock(module: nn.Module) -> bool:
    """Whether a backbone is all this package's code, so that plain fields say what it computes."""
    return is_ours(module) and not objects_of(body_of(module))


def is_plain(value: Any) -> bool:
    """Whether JSON holds a field's value, and a flag can set it."""
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def frozen(value: Any) -> Any:
    """With tuples for lists, so that `jit` can hash it, and Python's numbers for NumPy's."""
    if type(value) in (list, tuple):
        return tuple(map(frozen, value))
    return value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value


def _kind(annotation: Any, value: Any) -> Any:
    """A field with no usable annotation is of its value's type."""
    if isinstance(annotation, str):  # Under `from __future__ import annotations`.
        holder = types.SimpleNamespace(__annotations__={"field": annotation})
        try:
            annotation = typing.get_type_hints(holder, vars(typing))["field"]
        except NameError:
            annotation = Any
    if annotation is Any and value is not None and is_plain(value):
        return (float if type(value) is int else type(value)) | None
    return annotation


def _fits(value: Any, kind: Any) -> bool:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin in _SEQUENCES:
        if not isinstance(value, tuple):
            return False
        each = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        return not parts or (len(each) == len(value) and all(map(_fits, value, each)))
    if origin in (type, collections.abc.Callable):
        return callable(value)
    if origin is bool:
        return value in (False, True)
    if origin in (int, float):
        return type(value) in (int, origin)
    return isinstance(value, origin) if origin in (str, types.NoneType) else True
