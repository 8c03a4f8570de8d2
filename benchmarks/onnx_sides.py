"""Both sides of `benchmarks.onnx_export`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from benchmarks.case import CLASSES, Case


def export_ours(case: Case, path: Path) -> None:
    """With the peer's GELU."""
    import vit_jax

    vit_jax.create(case.model, CLASSES, gelu="exact").export(path, "onnx")


def export_peer(case: Case, path: Path) -> None:
    """By timm's exporter, with its defaults. Its batch is free, like ours."""
    import torch
    from timm.utils.onnx import onnx_export

    from benchmarks.peer import create

    images = torch.from_numpy(dataclasses.replace(case, batch=2).normalised(channels_first=True))
    onnx_export(create(case.model).eval(), str(path), example_input=images, check=False)


def make_step(case: Case, path: Path, runtime: str) -> Callable[[], object]:
    """One call, with the runtime's default settings."""
    images = case.normalised(channels_first=path.stem == "peer")
    if runtime == "openvino":
        from benchmarks.peer_openvino import running

        return running(path, images, "float32")
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {session.get_inputs()[0].name: images})
