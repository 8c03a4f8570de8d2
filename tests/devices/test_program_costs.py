"""Counting a program's kernels and its multiplications."""

import jax
import jax.numpy as jnp

from vit_jax.devices.program_costs import kernels_of, multiplies_in

LAYOUT = ("NHWC", "HWIO", "NHWC")
PROGRAM = """\
%inside_a_fusion (a: f32[8]) -> f32[8] {
  %a = f32[8]{0} parameter(0)
  ROOT %b = f32[8]{0} negate(%a)
}

%body (state: f32[8]) -> f32[8] {
  %state = f32[8]{0} parameter(0)
  ROOT %step = f32[8]{0} fusion(%state), kind=kLoop, calls=%inside_a_fusion
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  %gemm = (bf16[4,16]{1,0}, s8[1024]{0}) custom-call(%x), custom_call_target="__cublas$gemm"
  %result = bf16[4,16]{1,0} get-tuple-element(%gemm), index=0
  ROOT %loop = f32[8]{0} while(%x), condition=%c, body=%body, config={"known_trip_count":{"n":"3"}}
}
"""


def test_kernels_count_once_for_each_time_that_they_run():
    assert [(x.times, x.bytes_written) for x in kernels_of(PROGRAM)] == [(1, 128), (3, 32)]


def test_a_gradient_costs_two_more_passes():
    def loss(x, kernel, weights):
        maps = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, LAYOUT)
        return jnp.square(maps @ weights).sum()

    arrays = jnp.ones((2, 6, 6, 3)), jnp.ones((3, 3, 3, 5)), jnp.ones((5, 7))
    forward = 2 * 36 * (27 * 5 + 5 * 7)
    assert multiplies_in(jax.make_jaxpr(loss)(*arrays).jaxpr) == forward
    assert multiplies_in(jax.make_jaxpr(jax.grad(loss, (0, 1, 2)))(*arrays).jaxpr) == 3 * forward
