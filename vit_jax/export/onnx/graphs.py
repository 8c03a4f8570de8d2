"""Converting a function to ONNX with jax2onnx, and running the result. It needs the extra."""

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
from vit_jax.export.onnx import layers
from vit_jax.export.onnx.tidying import tidied
from vit_jax.ops import hardware

_OPSET = 21


def converted(
    function: Callable[..., Any],
    name: str,
    inputs: Mapping[str, Any],
    outputs: Sequence[str],
    stand_ins: Sequence[Callable[..., Any]] = (),
    *,
    keep_dense: bool = False,
) -> Any:
    """A `ModelProto`. `inputs` has each one's shape."""
    stand_ins = (*layers.STAND_INS, *stand_ins)
    # The converter swaps JAX's functions for its own, which must stay out of `jit`'s caches.
    with hardware.portable(stand_ins), jax.disable_jit(), quietly("onnx_ir"), refused("jax2onnx"):
        model = jax2onnx.to_onnx(
            function,
            [*inputs.values()],
            model_name=name,
            opset=_OPSET,
            input_names=[*inputs],
            output_names=outputs,
        )
        return tidied(model, keep_dense=keep_dense)


def for_each(
    function: Callable[..., Any],
    name: str,
    batches: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    shared: Mapping[str, np.ndarray],
    stand_ins: Sequence[Callable[..., Any]] = (),
) -> Any:
    """As `converted`, for a function of one example and of `shared`, which a `Scan` repeats."""

    def batched(value: Any, name: str) -> Any:
        tensor = value.type.tensor_type
        shape = ["batch", *(side.dim_value for side in tensor.shape.dim)]
        return onnx.helper.make_tensor_value_info(name, tensor.elem_type, shape)

    examples = {f"one_of_{key}": x[0] for key, x in batches.items()} | dict(shared)
    shapes = {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in examples.items()}
    model = converted(function, name, shapes, [f"one_of_{key}" for key in outputs], stand_ins)
    body, count = model.graph, len(batches)
    inputs = [*map(batched, body.input, batches), *body.input[count:]]
    del body.input[count:]
    used = {*_read_in(body)}
    for index in reversed(range(len(body.initializer))):
        if body.initializer[index].name not in used:  # onnxruntime would warn of it at each load.
            del body.initializer[index]
    scan = onnx.helper.make_node("Scan", [*batches], outputs, body=body, num_scan_inputs=count)
    body.CopyFrom(
        onnx.helper.make_graph([scan], name, inputs, [*map(batched, body.output, outputs)])
    )
    return model


def _read_in(graph: Any) -> Iterator[str]:
    yield from (value.name for value in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _read_in(attribute.g)


def run(model: Any, **inputs: np.ndarray) -> dict[str, np.ndarray]:
    """Its outputs in onnxruntime."""
    return runner(model)(**inputs)


def runner(model: Any) -> Callable[..., dict[str, np.ndarray]]:
    """`run`, for many calls."""
    contents = model.SerializeToString()
    with refused("onnxruntime"):
        session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_outputs()]

    @refused("onnxruntime")
    def outputs(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, inputs), strict=True))

    return outputs


@contextlib.contextmanager
def refused(by: str) -> Iterator[None]:
    """Another library's failure becomes a message for the user."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A user's module may hold anything.
        cause = str(error).partition("\n")[0][:300]
        raise UserError(f"{by} can't take this model ({type(error).__name__}: {cause}).") from error


@contextlib.contextmanager
def quietly(name: str) -> Iterator[None]:
    """The converter and the quantiser warn, on the logger of that name, of their own workings."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            yield
    finally:
        logger.setLevel(level)
