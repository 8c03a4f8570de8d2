"""Converts JAX functions to ONNX with jax2onnx, and runs the results in onnxruntime."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax2onnx
import numpy as np
import onnx
import onnxruntime

from vit_jax.errors import UserError
from vit_jax.export.onnx import operators, rewrites
from vit_jax.ops import hardware

_OPSET = 21


def convert(
    function: Callable[..., Any],
    name: str,
    inputs: Mapping[str, Any],
    outputs: Sequence[str],
    stand_ins: Sequence[Callable[..., Any]] = (),
    *,
    keep_dense: bool = False,
) -> Any:
    """Converts a function to a `ModelProto`, given its inputs' shapes and its outputs' names.

    Each of `stand_ins` is traced in place of the `hardware.replaceable` function of its name.
    """
    stand_ins = (*operators.LAYERS, *stand_ins)
    # The converter swaps JAX's functions for its own, which must stay out of `jit`'s caches.
    with hardware.portable(stand_ins), jax.disable_jit(), quiet("onnx_ir"), user_errors("jax2onnx"):
        model = jax2onnx.to_onnx(
            function,
            [*inputs.values()],
            model_name=name,
            opset=_OPSET,
            input_names=[*inputs],
            output_names=outputs,
        )
        return rewrites.optimise(model, keep_dense=keep_dense)


def convert_per_example(
    function: Callable[..., Any],
    name: str,
    batches: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    shared: Mapping[str, np.ndarray],
    stand_ins: Sequence[Callable[..., Any]] = (),
) -> Any:
    """Converts a function of one example, and wraps it in a `Scan` over the batch.

    The function takes one row of each of `batches`, and then all of each of `shared`.
    """

    def batched(value: Any, name: str) -> Any:
        tensor = value.type.tensor_type
        shape = ["batch", *(side.dim_value for side in tensor.shape.dim)]
        return onnx.helper.make_tensor_value_info(name, tensor.elem_type, shape)

    examples = {f"one_of_{key}": x[0] for key, x in batches.items()} | dict(shared)
    shapes = {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in examples.items()}
    model = convert(function, name, shapes, [f"one_of_{key}" for key in outputs], stand_ins)
    body, count = model.graph, len(batches)
    inputs = [*map(batched, body.input, batches), *body.input[count:]]
    del body.input[count:]  # The body now reads the shared inputs from the outer graph.
    used = set(_names_read(body))
    for index in reversed(range(len(body.initializer))):
        if body.initializer[index].name not in used:  # onnxruntime would warn of it at each load.
            del body.initializer[index]
    scan = onnx.helper.make_node("Scan", [*batches], outputs, body=body, num_scan_inputs=count)
    body.CopyFrom(
        onnx.helper.make_graph([scan], name, inputs, [*map(batched, body.output, outputs)])
    )
    return model


def _names_read(graph: Any) -> Iterator[str]:
    yield from (value.name for value in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _names_read(attribute.g)


def runner(model: Any) -> Callable[..., dict[str, np.ndarray]]:
    """Returns a function that runs a `ModelProto` in onnxruntime, from and to named arrays."""
    contents = model.SerializeToString()
    with user_errors("onnxruntime"):
        session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_outputs()]

    @user_errors("onnxruntime")
    def outputs(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, inputs), strict=True))

    return outputs


@contextlib.contextmanager
def user_errors(library: str) -> Iterator[None]:
    """Turns any failure of a library into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A user's module may hold anything.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
        raise UserError(f"{library} can't take this model ({cause}).") from error


@contextlib.contextmanager
def quiet(name: str) -> Iterator[None]:
    """Hides the warnings that the converter or the quantiser gives, on the logger of that name."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            yield
    finally:
        logger.setLevel(level)
