"""Lets a function that jax2onnx converts emit ONNX operators of its own choosing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir
from jax.extend.core import Primitive
from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_primitive
from jaxtyping import Array

# Adds a node, given its operator, its inputs and its attributes. An array becomes a constant.
Node = Callable[..., Any]

_NODES = Primitive("vit_jax_onnx_nodes")
_NODES.def_abstract_eval(lambda *_, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))


@register_primitive(jaxpr_primitive=_NODES.name)
class _Nodes(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        def node(operator: str, *inputs: Any, **attributes: Any) -> Any:
            values = [
                node("Constant", value=onnx_ir.tensor(x)) if isinstance(x, np.ndarray) else x
                for x in inputs
            ]
            add = getattr(ctx.builder, operator)
            return add(*values, _outputs=[ctx.fresh_name(operator)], **attributes)

        result = eqn.params["build"](node, *map(ctx.get_value_for_var, eqn.invars))
        dtype = onnx_ir.DataType.from_numpy(eqn.params["dtype"])
        result = node("Cast", result, to=int(dtype)) if eqn.params["casts"] else result
        shape = [side if isinstance(side, int) else str(side) for side in eqn.params["shape"]]
        result.type, result.shape = onnx_ir.TensorType(dtype), onnx_ir.Shape(shape)
        ctx.bind_value_for_var(eqn.outvars[0], result)


def emit(build: Callable[..., Any], shape: tuple[int, ...], dtype: Any, *inputs: Array) -> Array:
    """Traces to the operators that `build(node, *inputs)` adds, whose result must have `shape`.

    The result is cast to `dtype`. If that is None, the result must already be float32.
    """
    form = {"shape": shape, "dtype": np.dtype(dtype or np.float32), "casts": dtype is not None}
    return jnp.asarray(_NODES.bind(*inputs, build=build, **form))
