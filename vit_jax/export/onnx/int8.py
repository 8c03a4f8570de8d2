"""An ONNX classifier in int8, by onnxruntime's static quantiser. It needs the extra."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from vit_jax.errors import UserError
from vit_jax.export.onnx.graphs import quietly, refused


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"images": images} for images in self._batches), None)


def quantised(model: Any, batches: Iterable[np.ndarray]) -> Any:
    """The dense layers get int8 weights, and inputs whose ranges suit some normalised images.

    The first layer and the head stay in float32, and so do attention's own products. Weights use
    7 bits, since with 8 the products saturate on CPUs that lack VNNI.
    """
    if [node.op_type for node in model.graph.node] == ["Scan"]:
        raise UserError(
            "This model's graph takes one image at a time, in a loop that can't be quantised. "
            "A module avoids that by asking for x.shape[0], and not for len(x)."
        )
    if not (layers := _layers(model.graph)):
        raise UserError("The model's graph has no inner dense layer that could be put in int8.")
    with tempfile.TemporaryDirectory() as folder, quietly(""), refused("onnxruntime's quantiser"):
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


def _layers(graph: Any) -> list[str]:
    """The names of the products with a stored matrix, and of the dense convolutions."""
    stored = {x.name for x in graph.initializer}
    return [
        node.name
        for node in graph.node
        if node.op_type in ("MatMul", "Conv")
        and node.input[1] in stored
        and all(x.i == 1 for x in node.attribute if x.name == "group")
    ][1:-1]
