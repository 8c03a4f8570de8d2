"""Writes a model as an ONNX graph, if onnxruntime reproduces the model's outputs."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vit_jax.errors import MissingExtraError, UserError
from vit_jax.export import fidelity
from vit_jax.export.onnx import agreement
from vit_jax.models.backbone import is_dense
from vit_jax.models.params.tree import as_variables
from vit_jax.weights.weights import Weights

_MAX_BYTES = 2 * 10**9  # A protocol buffer holds up to 2 GiB.


def write(weights: Weights, path: Path) -> list[str]:
    """Writes the graph, and returns warnings for its users."""
    model, warnings = model_of(weights)
    path.write_bytes(model.SerializeToString())
    return warnings


def model_of(weights: Weights, *, keep_dense: bool = False) -> tuple[Any, list[str]]:
    """Returns a `ModelProto` that takes any number of normalised `images`, and the warnings.

    With `keep_dense`, none of a classifier's dense layers is rewritten as a convolution.
    """
    require_extra()
    if (size := sum(x.nbytes for x in jax.tree.leaves(weights.params))) > _MAX_BYTES:
        raise UserError(f"An ONNX file holds up to 2 GB, and the weights are {size / 1e9:.1f} GB.")

    if is_dense(weights.module):
        from vit_jax.export.onnx import dense

        model, metadata, warnings = dense.convert(weights)
    else:
        model = _convert_classifier(weights, keep_dense)
        metadata, warnings = {"problem": weights.problem}, []
    shared = {"labels": weights.labels, "preprocessing": dataclasses.asdict(weights.preprocessing)}
    for key, value in (shared | metadata).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    return model, fidelity.usage_warnings(weights) + warnings


def require_extra() -> None:
    """Imports the packages of the `onnx` extra, with onnxruntime's telemetry turned off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import jax2onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ModuleNotFoundError as error:
        raise MissingExtraError("An ONNX export", "onnx") from error


def _convert_classifier(weights: Weights, keep_dense: bool) -> Any:
    from vit_jax.export.onnx import graphs

    variables, images = as_variables(weights.params), fidelity.probe_images(weights)
    name, shapes = type(weights.module).__name__, {"images": ("batch", *images.shape[1:])}
    apply = functools.partial(weights.module.apply, train=False)
    try:
        model = graphs.convert(
            lambda x: apply(variables, x), name, shapes, ["logits"], keep_dense=keep_dense
        )
    except UserError:  # A module that calls `len(images)` needs a known batch size.
        model = graphs.convert_per_example(
            lambda image: apply(variables, image[None])[0], name, {"images": images}, ["logits"], {}
        )
    found = graphs.runner(model)(images=images)["logits"]
    agreement.require_close(found, np.asarray(jax.jit(apply)(variables, images)))
    return model
