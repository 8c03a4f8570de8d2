"""Reads and replaces the fields of any linen module, and checks the new values' types."""

import collections.abc
import dataclasses
import numbers
import types
import typing
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import flax.linen as nn

from vit_jax.errors import UserError, suggestion
from vit_jax.models.backbone import backbone_of, has_built_in_class, has_precision, is_dense
from vit_jax.ops import hardware

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_SEQUENCES = (tuple, list, collections.abc.Sequence)


def fields_of(module: nn.Module) -> dict[str, Any]:
    """Returns the constructor arguments that rebuild a module."""
    names = (field.name for field in dataclasses.fields(module) if field.init)
    return {name: getattr(module, name) for name in names if name not in ("parent", "name")}


def with_fields(module: ModuleT, /, **fields: Any) -> ModuleT:
    """Returns a copy of a module with some fields replaced, as in `with_fields(vit, num_heads=4)`.

    Args:
      module: any linen module. A dense model accepts its backbone's fields too.
      **fields: the new values. For `image_size` and `patch_size`, one number means a square.
    """
    values, class_name = fields_of(module), type(module).__name__
    inherited = fields_of(backbone_of(module)) if is_dense(module) else {}
    for_backbone = [name for name in fields if name in inherited and name not in values]
    if for_backbone:
        changes = {name: fields.pop(name) for name in for_backbone}
        values["backbone"] = with_fields(values["backbone"], **changes)
    annotations = {field.name: field.type for field in dataclasses.fields(module)}
    type_error = None
    for name, value in fields.items():
        if name not in values:
            hint = suggestion(name, values | inherited)
            raise UserError(f"{class_name} has no setting {name!r}.{hint}")
        kind, value = _field_type(annotations[name], values[name]), make_hashable(value)
        if name in ("image_size", "patch_size") and not _has_type(value, kind):
            value = (value, value) if isinstance(value, int) else value
        if value != values[name] and not _has_type(value, kind):
            wanted = kind.__name__ if type(kind) is type else kind
            type_error = UserError(
                f"{class_name}'s {name} is of type {wanted}, and {value!r} is not."
            )
        values[name] = value
    try:
        copy = type(module)(**values)  # The module's own checks say more, so they come first.
    except TypeError as error:
        raise type_error or error from None
    if type_error:
        raise type_error
    return copy


def with_execution(module: ModuleT, precision: str, **switches: bool) -> ModuleT:
    """Sets `precision` and switches such as `remat`, or raises an error if the model lacks one."""
    known, resolved = fields_of(backbone_of(module)), hardware.resolve_precision(precision)
    fields: dict[str, Any] = {name: on for name, on in switches.items() if name in known}
    lacking = [name for name, on in switches.items() if on and name not in known]
    if has_precision(module) and "precision" in known:
        fields["precision"] = resolved
    elif precision == "bfloat16":
        lacking.append("precision")
    if lacking:
        raise UserError(
            f"{lacking[0]} would have no effect, because {type(backbone_of(module)).__name__} has "
            "no field of that name. Leave it out, or add the field."
        )
    return with_fields(module, **fields)


def size_fields(module: nn.Module, size: Any) -> dict[str, Any]:
    """Returns the field that sets a module's image size, in the module's form, or {} if none."""
    fields = fields_of(backbone_of(module))
    if "image_size" not in fields:
        return {}
    is_one_side = isinstance(fields["image_size"], int) and not isinstance(size, int)
    return {"image_size": size[0] if is_one_side and size[0] == size[1] else size}


def without_scan_or_remat(module: ModuleT) -> ModuleT:
    """Turns off `remat` and `scan_layers`, which would hide layers from `nn.intercept_methods`."""
    switches = {"remat", "scan_layers"}.intersection(fields_of(backbone_of(module)))
    return with_fields(module, **dict.fromkeys(switches, False))


def objects_of(module: nn.Module) -> dict[str, Any]:
    """Returns the fields that hold a class or other object, except for this package's defaults."""
    built_in = {
        field.name: field.default
        for field in dataclasses.fields(module)
        if getattr(field.default, "__module__", "").startswith("vit_jax.")
    }
    return {
        name: value
        for name, value in fields_of(module).items()
        if not is_plain(make_hashable(value)) and value is not built_in.get(name)
    }


def is_built_in(module: nn.Module) -> bool:
    """Returns whether a backbone runs only this package's code: no user's class or layer."""
    return has_built_in_class(module) and not objects_of(backbone_of(module))


def is_plain(value: Any) -> bool:
    """Returns whether a value is None, a number, a string or a tuple of those, as JSON holds."""
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def make_hashable(value: Any) -> Any:
    """Turns lists into tuples, so that `jit` can hash them, and NumPy's numbers into Python's."""
    if type(value) in (list, tuple):
        return tuple(map(make_hashable, value))
    return value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value


def _field_type(annotation: Any, value: Any) -> Any:
    """Returns a field's annotated type or, if that is unusable, the type of its current value."""
    if isinstance(annotation, str):  # Under `from __future__ import annotations`.
        holder = types.SimpleNamespace(__annotations__={"field": annotation})
        try:
            annotation = typing.get_type_hints(holder, vars(typing))["field"]
        except NameError:
            annotation = Any
    if annotation is Any and value is not None and is_plain(value):
        return (float if type(value) is int else type(value)) | None
    return annotation


def _has_type(value: Any, kind: Any) -> bool:
    """Returns whether a value matches a type annotation. Annotations not handled here match all."""
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, types.UnionType):
        return any(_has_type(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin in _SEQUENCES:
        if not isinstance(value, tuple):
            return False
        each = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        return not parts or (len(each) == len(value) and all(map(_has_type, value, each)))
    if origin in (type, collections.abc.Callable):
        return callable(value)
    if origin is bool:
        return value in (False, True)
    if origin in (int, float):
        return type(value) in (int, origin)
    return isinstance(value, origin) if origin in (str, types.NoneType) else True
