"""An ONNX graph of normalised `images`, which is written only if it gives the model's outputs."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

import jax

from vit_jax.errors import MissingExtraError, UserError
from vit_jax.export import fidelity
from vit_jax.export.onnx import agreement
from vit_jax.models.backbone import is_dense
from vit_jax.models.params.tree import as_variables
from vit_jax.weights.weights import Weights

_LARGEST_BYTES = 2 * 10**9  # Protocol buffers end at 2 GiB.


def write(weights: Weights, path: Path) -> list[str]:
    """The batch size is free. What the inputs and the outputs mean is the graph's metadata."""
    graph, differences = model_of(weights)
    path.write_bytes(graph.SerializeToString())
    return differences


def model_of(weights: Weights, *, keep_dense: bool = False) -> tuple[Any, list[str]]:
    """The `ModelProto` that `write` stores, and what it leaves to its reader.

    With `keep_dense`, none of a classifier's dense layers becomes a convolution.
    """
    require_extra()
    if (size := sum(x.nbytes for x in jax.tree.leaves(weights.params))) > _LARGEST_BYTES:
        raise UserError(f"An ONNX file holds up to 2 GB, and the weights are {size / 1e9:.1f} GB.")

    differences = fidelity.left_to_the_reader(weights)
    if is_dense(weights.module):
        from vit_jax.export.onnx import dense

        graph, metadata = dense.graph(weights), dense.metadata(weights)
        differences += dense.differences(weights)
    else:
        graph, metadata = _classifier(weights, keep_dense), {"problem": weights.problem}
    shared = {"labels": weights.labels, "preprocessing": dataclasses.asdict(weights.preprocessing)}
    for key, value in (shared | metadata).items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    return graph, differences


def require_extra() -> None:
    """Imports it. Unless told otherwise first, onnxruntime reports its use to its makers."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import jax2onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ModuleNotFoundError as error:
        raise MissingExtraError("An ONNX export", "onnx") from error


def _classifier(weights: Weights, keep_dense: bool) -> Any:
    from vit_jax.export.onnx import graphs

    variables, images = as_variables(weights.params), fidelity.probe_images(weights, 2)
    name, shape = type(weights.module).__name__, ("batch", *images.shape[1:])
    apply = functools.partial(weights.module.apply, variables, train=False)
    try:
        graph = graphs.converted(
            lambda x: apply(x), name, {"images": shape}, ["logits"], keep_dense=keep_dense
        )
    except UserError:  # A module that asks for `len(images)` needs a known batch.
        graph = graphs.for_each(
            lambda image: apply(image[None])[0], name, {"images": images}, ["logits"], {}
        )
    found = graphs.run(graph, images=images)
    agreement.require_close(found["logits"], fidelity.outputs(weights, images))
    return graph
