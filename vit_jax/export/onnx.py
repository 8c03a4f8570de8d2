"""An ONNX graph from normalised `images` to `logits`, made by jax2onnx and run as a check."""

import contextlib
import dataclasses
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from vit_jax.checkpoints.weights import Weights
from vit_jax.errors import MissingExtraError, UserError
from vit_jax.export import fidelity
from vit_jax.models.params import as_variables
from vit_jax.ops import hardware

_OPSET = 21
_LARGEST_BYTES = 2 * 10**9  # Protocol buffers end at 2 GiB.
_TOLERANCE = 1e-4  # Of the largest output, or of 1 if that is less.


def write(weights: Weights, path: Path) -> list[str]:
    """The batch size is free. The class names and the preprocessing are the graph's metadata."""
    try:
        import jax2onnx
        import onnxruntime
    except ModuleNotFoundError as error:
        raise MissingExtraError("An ONNX export", "onnx") from error
    variables = as_variables(weights.params)
    if (size := sum(x.nbytes for x in jax.tree.leaves(variables))) > _LARGEST_BYTES:
        raise UserError(f"An ONNX file holds up to 2 GB, and the weights are {size / 1e9:.1f} GB.")

    # The converter swaps JAX's functions for its own, which must stay out of `jit`'s caches.
    with hardware.portable(), jax.disable_jit(), _quietly():
        graph = jax2onnx.to_onnx(
            lambda images: weights.module.apply(variables, images, train=False),
            [("batch", *weights.preprocessing.size, 3)],
            model_name=type(weights.module).__name__,
            opset=_OPSET,
            input_names=["images"],
            output_names=["logits"],
        )
    metadata = {
        "labels": weights.labels,
        "preprocessing": dataclasses.asdict(weights.preprocessing),
    }
    for key, value in metadata.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))

    contents, images = graph.SerializeToString(), fidelity.probe_images(weights, 2)
    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    expected = fidelity.outputs(weights, images)
    gap = np.abs(session.run(None, {"images": images})[0] - expected).max()
    if not gap <= _TOLERANCE * max(np.abs(expected).max(), 1):
        raise UserError(
            f"The converted graph's outputs are {gap:.1e} from the model's, so it is not written."
        )
    path.write_bytes(contents)
    return []


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The converter warns of its own intermediate values."""
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            yield
    finally:
        logger.setLevel(level)
