"""PVTv2's MLP as three convolutions, so that a runtime changes the layout only of narrow maps."""

from typing import Any

import numpy as np
import onnx_ir

_BEFORE = ("MatMul", "Add", "Reshape", "Transpose")
_AFTER = ("Transpose", "Reshape", "Gelu", "MatMul", "Add")


def as_convolutions(graph: Any) -> None:
    """Rewrites each depthwise convolution that lies between two dense layers and nothing else."""
    for conv in [node for node in graph if node.op_type == "Conv"]:
        before, after = _chain(conv, _producer, _BEFORE[::-1])[::-1], _chain(conv, _user, _AFTER)
        if before and after and _is_mlp(before, after):
            _rewrite(graph, before, conv, after)


def _rewrite(graph: Any, before: list[Any], conv: Any, after: list[Any]) -> None:
    tape, last = onnx_ir.tape.Tape(), after[-1]

    def stored(array: np.ndarray) -> Any:
        name = f"{last.outputs[0].name}_{len(tape.initializers)}"
        return tape.initializer(onnx_ir.tensor(np.ascontiguousarray(array), name=name))

    def again(node: Any, x: Any) -> Any:
        return tape.op(node.op_type, [x, *node.inputs[1:]], dict(node.attributes))

    def dense(x: Any, product: Any, total: Any) -> Any:
        kernel, bias = (node.inputs[1].const_value.numpy() for node in (product, total))
        return tape.op("Conv", [x, stored(kernel.T[..., None, None]), stored(bias)])

    def reshaped(x: Any, *sides: int) -> Any:
        return tape.op("Reshape", [x, stored(np.array([-1, *sides], np.int64))])

    tokens, (rows, columns) = before[0].inputs[0], before[2].outputs[0].shape[1:3]
    x = again(before[3], reshaped(tokens, rows, columns, tokens.shape[-1]))
    x = dense(again(after[2], again(conv, dense(x, *before[:2]))), *after[3:])
    x = reshaped(again(after[0], x), *last.outputs[0].shape[1:])
    x.shape, x.type = last.outputs[0].shape, last.outputs[0].type
    graph.insert_before(last, tape.nodes)
    for value in tape.initializers:
        graph.register_initializer(value)
    last.outputs[0].replace_all_uses_with(x)


def _chain(node: Any, step: Any, operators: tuple[str, ...]) -> list[Any]:
    """The next nodes in one direction, if they are those operators."""
    found = []
    for operator in operators:
        if (node := step(node)) is None or node.op_type != operator:
            return []
        found.append(node)
    return found


def _user(node: Any) -> Any:
    result = node.outputs[0]
    return None if len(result.uses()) != 1 or result.is_graph_output() else result.consumers()[0]


def _producer(node: Any) -> Any:
    return node.inputs[0].producer()


def _is_mlp(before: list[Any], after: list[Any]) -> bool:
    """Whether stored layers act on each pixel's channels, and the rest only lays the pixels out."""
    operands = [node.inputs[1].const_value for node in (*before[:2], *after[-2:])]
    orders = [[*node.attributes.get_ints("perm", ())] for node in (before[3], after[0])]
    reshaped = [(node.inputs[0].shape, node.outputs[0].shape) for node in (before[2], after[1])]
    result = after[-1].outputs[0]
    shapes = [before[0].inputs[0].shape, result.shape, *reshaped[0], *reshaped[1]]
    return (
        [None if x is None else len(x.shape) for x in operands] == [2, 1, 2, 1]
        and orders == [[0, 3, 1, 2], [0, 2, 3, 1]]
        and all(x is not None and all(isinstance(n, int) for n in x[1:]) for x in shapes)
        and all(given[-1] == made[-1] for given, made in reshaped)
        and not result.is_graph_output()
    )
