"""Converts all of a `Weights` but its arrays to and from the JSON of checkpoints and exports."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import NOT_IMPORTED, UserError
from vit_jax.identity import text_of
from vit_jax.io.storage import Location
from vit_jax.models.backbone import backbone_of, has_precision, is_dense
from vit_jax.models.fields import is_built_in, is_plain, make_hashable, objects_of
from vit_jax.models.methods.mae import MaskedAutoencoder, autoencoder_of, encoder_of
from vit_jax.weights.weights import Weights

FORMAT_VERSION = 5

_FAMILIES: dict[str, Any] = {
    "vit": models.VisionTransformer,
    "pvt": models.PyramidVisionTransformer,
    "resnet": models.ResNet,
    "tnt": models.TransformerInTransformer,
    "t2t": models.TokensToTokenViT,
    "mixer": models.MlpMixer,
}
_REGISTERED, _MAE = "registered", "mae"
_OF_THE_RUN = ("remat", "scan_layers")  # These fields don't change a model, and are not stored.


def weights_to_json(weights: Weights) -> dict[str, Any]:
    """Returns the architecture, its numerics, the preprocessing and the class names as JSON."""
    return {
        "format_version": FORMAT_VERSION,
        **module_to_json(weights.module),
        "preprocessing": dataclasses.asdict(weights.preprocessing),
        "labels": weights.labels,
        "problem": weights.problem,
    }


def weights_from_json(
    description: Mapping[str, Any],
) -> tuple[Any, Preprocessing, tuple[str, ...] | None]:
    """Returns the module, the preprocessing and the class names in a description."""
    preprocessing, labels = Preprocessing(**description["preprocessing"]), description["labels"]
    return module_from_json(description), preprocessing, labels and tuple(labels)


def problem_of(description: Mapping[str, Any]) -> str:
    """Returns the `problem` in a description. Formats 1 and 2 had only `single_label`."""
    return str(description.get("problem", "single_label"))


def require_known_format(description: Mapping[str, Any], path: Location) -> None:
    """Refuses what a later release wrote."""
    if description["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {description['format_version']}, and this release reads "
            f"up to {FORMAT_VERSION}; upgrade vit_jax."
        )


def module_to_json(module: Any) -> dict[str, Any]:
    """Returns a module's exact type and fields as JSON.

    What JSON can't hold, which is a user's class and any `objects` in its fields, is known by the
    `names` that it is registered under.
    """
    kind = type(module)
    every = {name: make_hashable(value) for name, value in models.fields_of(module).items()}
    fields = {name: x for name, x in every.items() if is_plain(x) and name not in _OF_THE_RUN}
    if "precision" in fields and has_precision(module):
        fields["precision"] = "float32"
    if kind is MaskedAutoencoder:
        own = {x: fields[x] for x in fields if x not in models.fields_of(encoder_of(module))}
        return {"family": _MAE, "module": {"backbone": module_to_json(encoder_of(module)), **own}}
    if is_dense(module):
        family = next((name for name, head in models.HEADS.items() if head is kind), None)
        if family is None or objects_of(module).keys() - {"backbone"}:
            raise UserError(f"To be saved, {kind.__name__} must be registered, with plain fields.")
        return {"family": family, "module": {"backbone": module_to_json(module.backbone), **fields}}
    if is_built_in(module):
        return {"family": next(x for x in _FAMILIES if _FAMILIES[x] is kind), "module": fields}
    identity = _identity(module)
    alike = {name: x for name, x in models.VARIANTS.items() if _matches(x, identity)}
    names = [name for name, variant in alike.items() if _has_parts(variant, module)]
    if not names and len(alike) == 1:  # Its file has been run again since the module was made.
        names = [*alike]
    if not names:
        raise UserError(
            f"This {_named(identity)} could not be opened again, since none like it is registered; "
            "call vit_jax.register(NAME, module) first."
        )
    return {"family": _REGISTERED, **identity, "names": names, "module": fields}


def module_from_json(description: Mapping[str, Any]) -> Any:
    """Builds a module from its JSON, and imports nothing. A newer field gets its default."""
    family = description["family"]
    fields = {name: make_hashable(value) for name, value in description["module"].items()}
    if family in _FAMILIES:
        return _FAMILIES[family](**fields)
    if family == _MAE:
        return autoencoder_of(module_from_json(fields.pop("backbone")), **fields)
    if family in models.HEADS:
        return models.HEADS[family](**fields | {"backbone": module_from_json(fields["backbone"])})
    if family != _REGISTERED:
        raise UserError(f"its head, {family}, is not registered. {NOT_IMPORTED}")
    found = [models.VARIANTS[name] for name in description["names"] if name in models.VARIANTS]
    like = next((module for module in found if _matches(module, description)), None)
    if like is None:
        now = f"which now names a {describe_type(found[0])}" if found else "which is unknown"
        raise UserError(
            f"its model is a {_named(description)}, registered as "
            f"{' and '.join(description['names'])}, {now}. {NOT_IMPORTED}"
        )
    taken = {*description["objects"], *_OF_THE_RUN}
    fields |= {name: x for name, x in models.fields_of(like).items() if name in taken}
    try:
        return type(like)(**fields)
    except TypeError as error:
        raise UserError(f"its {description['type']} had other fields ({error}).") from error


def user_code(module: Any) -> Any:
    """Returns a user's own class and objects in a backbone, or None if it has none."""
    return (
        None
        if is_built_in(module)
        else (type(backbone_of(module)), objects_of(backbone_of(module)))
    )


def describe_type(module: Any) -> str:
    """Returns a module's class and the objects in its fields, in words."""
    return _named(_identity(module))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Returns a phrase for each way that two backbones differ, but for classes and image size."""
    if _type(before) != _type(now):
        return [f"the model was a {_named(before)} and is now a {_named(now)}"]
    old, new = (x["module"] | x.get("objects", {}) for x in (before, now))
    if added := new.keys() - old.keys():
        old = _defaults(now, added) | old
    return [
        f"the model's {name} was {old.get(name, 'unset')!r} and is now {new.get(name, 'unset')!r}"
        for name in old | new
        if name not in ("num_classes", "image_size")
        and make_hashable(old.get(name)) != new.get(name)
    ]


def _defaults(description: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    fields = (x for x in dataclasses.fields(module_from_json(description)) if x.name in names)
    return {x.name: x.default if is_plain(x.default) else text_of(x.default) for x in fields}


def _identity(module: Any) -> dict[str, Any]:
    objects = {name: text_of(x) for name, x in objects_of(module).items()}
    return {"type": type(module).__qualname__, "objects": objects}


def _matches(module: Any, description: Mapping[str, Any]) -> bool:
    """Returns whether a module has a description's type, and at least its objects."""
    kind, objects = _identity(module).values()
    return bool(kind == description["type"] and objects.items() >= description["objects"].items())


def _has_parts(variant: Any, module: Any) -> bool:
    """Returns whether a variant has a module's very class and objects, and not only their names."""
    objects = objects_of(module).items()
    return type(variant) is type(module) and all(getattr(variant, x) == y for x, y in objects)


def _named(description: Mapping[str, Any]) -> str:
    objects = ", ".join(f"{name}={x}" for name, x in description.get("objects", {}).items())
    return f"{_type(description)} with {objects}" if objects else _type(description)


def _type(description: Mapping[str, Any]) -> str:
    return str(description.get("type") or _FAMILIES[description["family"]].__name__)
