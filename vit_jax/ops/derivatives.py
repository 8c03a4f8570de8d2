"""Gives a function a hand-written gradient, and keeps `jvp`, `vmap` and second derivatives working.

`jax.custom_vjp` rules out forward mode, and under `jax.custom_jvp` JAX derives the gradient itself,
which is what the fast path must avoid. So the tangent is computed by a primitive of our own, whose
transpose is the hand-written gradient. A gradient's program is then the same as `custom_vjp`'s.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Rule = Callable[..., Any]


def differentiable(
    forward: Rule, tangent: Rule, backward: Rule | None, arrays: int, plain: Rule | None = None
) -> Rule:
    """Builds `function(*inputs, *options)` from its rules, which all get the static `options`.

    Args:
      forward: maps the inputs to the result, and a tuple of arrays to save for the next two rules.
      tangent: maps that tuple and each input's tangent to the result's tangent.
      backward: maps that tuple and the result's cotangent to a tuple of each input's cotangent.
        None reuses `tangent`, which is right for an elementwise function of one array.
      arrays: the number of inputs. Any further arguments are options.
      plain: computes the result when no derivative is wanted. By default, `forward` does.
    """
    plain = plain or (lambda *arguments: forward(*arguments)[0])
    backward = backward or (lambda *arguments: (tangent(*arguments),))

    def function(*arguments: Any) -> Array:
        return with_options(*arguments[arrays:])(*arguments[:arrays])

    @functools.cache
    def with_options(*options: Any) -> Rule:
        result = jax.custom_jvp(lambda *inputs: plain(*inputs, *options))

        def jvp(inputs: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
            y, saved = forward(*inputs, *options)
            types = [(jnp.shape(x), jnp.result_type(x)) for x in inputs]
            nonzero = {n: x for n, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
            indices, num_saved = list(nonzero), len(saved)

            def push(*operands: Array) -> Array:
                given = dict(zip(indices, operands[num_saved:], strict=True))
                filled = (given[n] if n in given else jnp.zeros(*x) for n, x in enumerate(types))
                return tangent(operands[:num_saved], *filled, *options)

            def pull(cotangent: Array, *saved: Array) -> list[Array]:
                cotangents = backward(saved, cotangent, *options)
                return [cotangents[n] for n in indices]

            linear = _Linear(push, pull, num_saved, jax.typeof(y).to_tangent_aval())
            return y, _TANGENT.bind(*saved, *nonzero.values(), linear=linear)

        result.defjvp(jvp, symbolic_zeros=True)
        return result

    return function


def with_derivatives_of(function: Rule, plain: Rule) -> Rule:
    """Returns `function`, except that its equal `plain` runs wherever no derivative is wanted."""

    def jvp(inputs: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        nonzero = {n: x for n, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
        return _jvp_of_some(function, inputs, nonzero)

    result = jax.custom_jvp(lambda *inputs: plain(*inputs))
    result.defjvp(jvp, symbolic_zeros=True)
    return result


def _jvp_of_some(function: Rule, inputs: Sequence[Array], tangents: dict[int, Array]) -> Any:
    """Calls `jax.jvp` with tangents for some of the inputs, by index, and holds the rest fixed."""

    def of_some(changed: dict[int, Array]) -> Array:
        return function(*(changed.get(n, x) for n, x in enumerate(inputs)))

    return jax.jvp(of_some, ({n: inputs[n] for n in tangents},), (tangents,))


class _Linear(NamedTuple):
    """A linear map of tangents, which is the parameter of the primitive `_TANGENT`."""

    push: Rule  # Takes the saved arrays and then the tangents.
    pull: Rule  # Its transpose, which takes the cotangent and then the saved arrays.
    num_saved: int
    result: Any  # The type of what `push` returns.


def _run(*operands: Array, linear: _Linear) -> Array:
    return linear.push(*operands)


def _transpose(cotangent: Any, *operands: Any, linear: _Linear) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    pulled = [None] * linear.num_saved + linear.pull(cotangent, *operands[: linear.num_saved])
    return [y if ad.is_undefined_primal(x) else None for x, y in zip(operands, pulled, strict=True)]


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, linear: _Linear) -> Any:
    """Skips operands with zero tangents: JAX 0.12 can't transpose a barrier that holds zeros."""
    nonzero = {n: x for n, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    return _jvp_of_some(linear.push, operands, nonzero)


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, linear: _Linear) -> tuple[Array, int]:
    push, count = jax.vmap(linear.push, tuple(axes)), linear.num_saved

    def pull(*given: Array) -> list[Array]:
        pairs = zip(jax.vmap(linear.pull, (0, *axes[:count]))(*given), axes[count:], strict=True)
        return [x.sum(axis=0) if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in pairs]

    (result,) = jax.make_jaxpr(push)(*operands).out_avals
    return _TANGENT.bind(*operands, linear=_Linear(push, pull, count, result)), 0


_TANGENT = Primitive("vit_jax_tangent")
_TANGENT.def_impl(_run)
_TANGENT.def_abstract_eval(lambda *_, linear: linear.result)
mlir.register_lowering(_TANGENT, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_TANGENT] = _jvp
ad.primitive_transposes[_TANGENT] = _transpose
batching.primitive_batchers[_TANGENT] = _batch
