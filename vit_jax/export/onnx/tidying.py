"""Taking out of a converted graph what would come between the operators that a runtime fuses."""

from typing import Any

import numpy as np
import onnx_ir
from onnx_ir.passes import common

from vit_jax.export.onnx.conv_mlp import as_convolutions


def tidied(proto: Any, *, keep_dense: bool) -> Any:
    """With no idle dropout, and no arithmetic on shapes where the batch is all that is unknown."""
    model = onnx_ir.from_proto(proto)
    graph = model.graph
    for node in [*graph]:
        result = node.outputs[0]
        if node.op_type == "Dropout" and not result.is_graph_output():
            result.replace_all_uses_with(node.inputs[0])
        elif node.op_type == "Reshape" and result.shape is not None:
            sides = [side if isinstance(side, int) else -1 for side in result.shape]
            if sides.count(-1) == 1 and 0 not in sides:
                constant = onnx_ir.tensor(np.array(sides, np.int64))
                shape = onnx_ir.val(f"{result.name}_shape", const_value=constant)
                graph.register_initializer(shape)
                node.replace_input_with(1, shape)
    common.RemoveUnusedNodesPass()(model)
    if not keep_dense:
        as_convolutions(graph)
        common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    return onnx_ir.to_proto(model)
