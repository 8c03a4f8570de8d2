"""Quantises an ONNX classifier to int8, with onnxruntime's static quantiser."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from vit_jax.errors import UserError
from vit_jax.export.onnx.graphs import quiet, user_errors


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"images": images} for images in self._batches), None)


def quantise(model: Any, batches: Iterable[np.ndarray]) -> Any:
    """Returns the model with int8 dense layers, calibrated on `batches` of normalised images.

    The first layer, the head and attention's own products stay in float32. Weights use 7 bits,
    because with 8 the products saturate on CPUs that lack VNNI.
    """
    if [node.op_type for node in model.graph.node] == ["Scan"]:
        raise UserError(
            "This model's graph takes one image at a time, in a loop that can't be quantised. "
            "A module avoids that by asking for x.shape[0], and not for len(x)."
        )
    if not (layers := _inner_layers(model.graph)):
        raise UserError("The model's graph has no inner dense layer that could be put in int8.")
    with tempfile.TemporaryDirectory() as folder, quiet(""), user_errors("onnxruntime's quantiser"):
        source, target = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            _Reader(batches),
            op_types_to_quantize=["MatMul", "Conv"],
            nodes_to_quantize=layers,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={
                "OpTypesToExcludeOutputQuantization": ["MatMul"],
                "CalibMovingAverage": True,
            },
        )
        return onnx.load(target)


def _inner_layers(graph: Any) -> list[str]:
    """Returns the names of the dense layers and full convolutions, except the first and last."""
    stored = {x.name for x in graph.initializer}
    return [
        node.name
        for node in graph.node
        if node.op_type in ("MatMul", "Conv")
        and node.input[1] in stored
        and all(x.i == 1 for x in node.attribute if x.name == "group")
    ][1:-1]
