"""All of a `Weights` but its arrays, as JSON. Checkpoints and exports carry it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vit_jax import models
from vit_jax.checkpoints.weights import Weights
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError

FORMAT_VERSION = 2

_FAMILIES: dict[str, Any] = {
    "vit": models.VisionTransformer,
    "pvt": models.PyramidVisionTransformer,
    "resnet": models.ResNet,
    **models.HEADS,
}


def describe(weights: Weights) -> dict[str, Any]:
    """The architecture with its numerics, the preprocessing and the class names."""
    return {
        "format_version": FORMAT_VERSION,
        **_described(weights.module),
        "preprocessing": dataclasses.asdict(weights.preprocessing),
        "labels": weights.labels,
    }


def rebuild(description: Mapping[str, Any]) -> tuple[Any, Preprocessing, tuple[str, ...] | None]:
    """The module, the preprocessing and the class names that `describe` was given."""
    preprocessing, labels = Preprocessing(**description["preprocessing"]), description["labels"]
    return _rebuilt(description), preprocessing, labels and tuple(labels)


def require_known_format(description: Mapping[str, Any], path: Path) -> None:
    """Refuses what a later release wrote."""
    if description["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {description['format_version']}, and this release reads "
            f"up to {FORMAT_VERSION}; upgrade vit_jax."
        )


def _described(module: models.Network) -> dict[str, Any]:
    fields = models.fields_of(module)
    if isinstance(module, models.DenseModel):
        fields["backbone"] = _described(module.backbone)
    else:  # These belong to the run, not to the weights.
        fields["precision"] = "float32"
        del fields["remat"], fields["scan_layers"]
    family = next(name for name, kind in _FAMILIES.items() if isinstance(module, kind))
    return {"family": family, "module": fields}


def _rebuilt(description: Mapping[str, Any]) -> Any:
    stored = description["module"]
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
    if "backbone" in stored:
        fields["backbone"] = _rebuilt(stored["backbone"])
    return _FAMILIES[description["family"]](**fields)
