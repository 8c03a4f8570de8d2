"""Rewrites a converted graph into the forms that onnxruntime and OpenVINO run fastest."""

from typing import Any

import numpy as np
import onnx_ir
from onnx_ir.passes import common

# The operators of PVTv2's MLP, before and after its depthwise convolution.
_BEFORE = ("MatMul", "Add", "Reshape", "Transpose")
_AFTER = ("Transpose", "Reshape", "Gelu", "MatMul", "Add")


def optimise(proto: Any, *, keep_dense: bool) -> Any:
    """Removes dropout and arithmetic on shapes, which keep a runtime from fusing operators.

    Unless `keep_dense`, PVTv2's MLP becomes three convolutions, so its wide map keeps one layout.
    """
    model = onnx_ir.from_proto(proto)
    for node in list(model.graph):
        result = node.outputs[0]
        if node.op_type == "Dropout" and not result.is_graph_output():
            result.replace_all_uses_with(node.inputs[0])
        elif node.op_type == "Reshape" and result.shape is not None:
            sides = [side if isinstance(side, int) else -1 for side in result.shape]
            if sides.count(-1) == 1 and 0 not in sides:
                constant = onnx_ir.tensor(np.array(sides, np.int64))
                shape = onnx_ir.val(f"{result.name}_shape", const_value=constant)
                model.graph.register_initializer(shape)
                node.replace_input_with(1, shape)
    common.RemoveUnusedNodesPass()(model)
    if not keep_dense:
        for conv in [node for node in model.graph if node.op_type == "Conv"]:
            before = _chain(conv, lambda node: node.inputs[0].producer(), _BEFORE[::-1])[::-1]
            after = _chain(conv, _only_consumer, _AFTER)
            if before and after and _is_mlp(before, after):
                _mlp_to_convolutions(model.graph, before, conv, after)
        common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    return onnx_ir.to_proto(model)


def _mlp_to_convolutions(graph: Any, before: list[Any], conv: Any, after: list[Any]) -> None:
    tape, last = onnx_ir.tape.Tape(), after[-1]

    def constant(array: np.ndarray) -> Any:
        name = f"{last.outputs[0].name}_{len(tape.initializers)}"
        return tape.initializer(onnx_ir.tensor(np.ascontiguousarray(array), name=name))

    def repeat(node: Any, x: Any) -> Any:
        return tape.op(node.op_type, [x, *node.inputs[1:]], dict(node.attributes))

    def conv_1x1(x: Any, matmul: Any, add: Any) -> Any:
        kernel, bias = (node.inputs[1].const_value.numpy() for node in (matmul, add))
        return tape.op("Conv", [x, constant(kernel.T[..., None, None]), constant(bias)])

    def reshape(x: Any, *sides: int) -> Any:
        return tape.op("Reshape", [x, constant(np.array([-1, *sides], np.int64))])

    tokens, (rows, columns) = before[0].inputs[0], before[2].outputs[0].shape[1:3]
    x = repeat(before[3], reshape(tokens, rows, columns, tokens.shape[-1]))
    x = repeat(conv, conv_1x1(x, *before[:2]))
    x = conv_1x1(repeat(after[2], x), *after[3:])
    x = reshape(repeat(after[0], x), *last.outputs[0].shape[1:])
    x.shape, x.type = last.outputs[0].shape, last.outputs[0].type
    graph.insert_before(last, tape.nodes)
    for value in tape.initializers:
        graph.register_initializer(value)
    last.outputs[0].replace_all_uses_with(x)


def _chain(node: Any, step: Any, operators: tuple[str, ...]) -> list[Any]:
    """Returns the nodes that `step` reaches in turn if they are those operators, or else none."""
    found = []
    for operator in operators:
        if (node := step(node)) is None or node.op_type != operator:
            return []
        found.append(node)
    return found


def _only_consumer(node: Any) -> Any:
    result = node.outputs[0]
    return None if len(result.uses()) != 1 or result.is_graph_output() else result.consumers()[0]


def _is_mlp(before: list[Any], after: list[Any]) -> bool:
    """Returns whether the products are dense layers on channels, and the rest only moves pixels."""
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
