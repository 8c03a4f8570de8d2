"""OpenVINO's side of the benchmarks, on a CPU, with its default settings but for the precision."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.case import Case


def make_step(case: Case) -> Callable[[], object]:
    """Inference of the peer's model, as OpenVINO's own converter reads it from torch."""
    import torch

    from benchmarks.peer import create

    images = case.normalised(channels_first=True)
    model = _openvino().convert_model(
        create(case.model).eval(), example_input=torch.from_numpy(images), input=images.shape
    )
    return running(model, images, case.precision)


def running(model: Any, images: np.ndarray, precision: str) -> Callable[[], object]:
    """`model` is OpenVINO's, or the path of an ONNX file."""
    hint = {"INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision]}
    request = _openvino().Core().compile_model(model, "CPU", hint).create_infer_request()
    return lambda: request.infer(images, share_inputs=True)


def _openvino() -> Any:
    """Without the package through which it would report each use to its makers."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino
