"""Counts the work in a step: its matmuls' operations, and its kernels and what they write."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.extend

# These instructions of XLA's only name or pass on buffers, or run other computations.
_NOT_KERNELS = re.compile(
    r"parameter|constant|bitcast|tuple|get-tuple-element|after-all|partition-id|replica-id|"
    r"add-dependency|opt-barrier|while|call|conditional|async-.*|.*-done"
)
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%?[\w.-]+ = (?P<shape>.*?) (?P<op>[a-z][a-z-]*)\((?P<rest>.*)"
)
_CALLED = re.compile(r"(?:body|calls|to_apply|true_computation|branch_computations)=\{?%?([\w.-]+)")
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")


class Kernel(NamedTuple):
    """An instruction that runs on the device, so many `times` in a step, and its result's size."""

    instruction: str
    times: int
    bytes_written: int


def kernels_of(program_text: str) -> list[Kernel]:
    """Returns the kernels of a compiled program, given its `as_text()`.

    A loop of unknown length counts once, and a conditional counts by its first branch.
    """
    computations = {
        name: lines.splitlines()
        for name, lines in re.findall(r"^(ENTRY|%[\w.-]+).*\{\n((?:  .*\n)*)\}", program_text, re.M)
    }

    def within(name: str, times: int) -> Iterator[Kernel]:
        for found in filter(None, map(_INSTRUCTION.match, computations[name])):
            if not _NOT_KERNELS.fullmatch(found["op"]):
                yield Kernel(found[0].strip(), times, _bytes_of(found["shape"]))
            elif not found["op"].endswith("done") and (called := _CALLED.search(found["rest"])):
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', found["rest"])
                yield from within(f"%{called[1]}", times * int(trips[1] if trips else 1))

    return [*within("ENTRY", 1)]


def _bytes_of(shape: str) -> int:
    """Returns the size of a shape such as `(bf16[8,64]{1,0}, s8[1024]{0})`.

    The bytes of type `s8` are left out, since they are a library's workspace and not a result.
    """
    return sum(
        math.prod(map(int, filter(None, sizes.split(",")))) * int(bits or 8) // 8
        for kind, bits, sizes in _ARRAY.findall(shape)
        if kind != "s8"
    )


def multiplies_in(jaxpr: Any) -> int:
    """Returns the multiply-accumulates of a jaxpr's matmuls and convolutions, on one device."""
    total = 0
    for step in jaxpr.eqns:
        options = step.params
        if step.primitive.name == "dot_general":
            (axes, _), _ = options["dimension_numbers"]
            summed = math.prod(step.invars[0].aval.shape[axis] for axis in axes)
            total += step.outvars[0].aval.size * summed
        elif step.primitive.name == "conv_general_dilated":
            kernel, outputs_axis = step.invars[1].aval, options["dimension_numbers"].rhs_spec[0]
            # A strided convolution's gradient is dilated with zeros, which cost nothing.
            zeros = math.prod(options["lhs_dilation"])
            total += step.outvars[0].aval.size * kernel.size // kernel.shape[outputs_axis] // zeros
        inner = jax.extend.core.jaxprs_in_params(options)
        total += options.get("length", 1) * sum(map(multiplies_in, inner))
    return total
