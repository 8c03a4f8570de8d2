"""Each hand-written kernel and trick, and the plain code that could take its place."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks import ours
from benchmarks.case import Case
from vit_jax.ops import activations, convolution, hardware, matmul, norm
from vit_jax.ops.devices import AXIS


class Trick(NamedTuple):
    """A speed-up: the function to patch, its `plain` form, and the step where it matters most."""

    name: str
    plain: Callable[..., Any]
    model: str
    train: bool = True
    batch: int = 8


def _native_convolve(x: Any, kernel: Any, stride: Any, padding: int, precision: str) -> Any:
    return convolution._xla_convolve(x, kernel, stride, [(padding, padding)] * 2, precision)


def _native_depthwise(x: Any, kernel: Any, bias: Any, precision: str) -> Any:
    return _native_convolve(x, kernel, (1, 1), 1, precision) + bias


def _kernel_gradient(x: Any, cotangent: Any) -> Any:
    inner = cotangent[:, 1:-1, 1:-1].astype(jnp.float32)
    sums = [(shift * inner).sum((0, 1, 2)) for shift in convolution.shifted_maps(x, (3, 3), (1, 1))]
    return jnp.stack(sums).reshape(3, 3, 1, -1)


def _layer_norm(x: Any, scale: Any, bias: Any, eps: float) -> Any:
    return jax.nn.standardize(x, epsilon=eps) * scale + bias


def _pmap_with_copies(_: Any, function: Any, *, donate: bool = False) -> Any:
    return jax.pmap(function, AXIS, donate_argnums=0 if donate else ())


def _path(module: Any, name: str) -> str:
    return f"{module.__name__}.{name}"


TRICKS = {
    "norm_gradient": Trick(_path(norm, "_layer_norm"), _layer_norm, "ViT-S_16"),
    "gelu_gradient": Trick(_path(activations, "_gelu"), activations._gelu_plain, "ViT-S_16"),
    "stored_cotangent": Trick(_path(matmul, "_store_cotangent"), lambda x, _: x, "ViT-S_16"),
    "state_in_place": Trick(
        "vit_jax.devices.sharding._Replicated.on_state", _pmap_with_copies, "ViT-S_16"
    ),
    "turned_gradient": Trick(_path(matmul, "_narrowing_product"), matmul._product, "pvt_v2_b1"),
    "patches_as_matmul": Trick(_path(convolution, "convolve"), _native_convolve, "pvt_v2_b1"),
    "depthwise_gradient": Trick(
        _path(convolution, "_depthwise_kernel_gradient"), _kernel_gradient, "pvt_v2_b1"
    ),
    "depthwise": Trick(_path(convolution, "_depthwise"), _native_depthwise, "pvt_v2_b1", False),
    "chunks": Trick(_path(hardware, "chunk_count"), lambda *_: 1, "pvt_v2_b1", False),
    "model_chunks": Trick(
        "vit_jax.models.inference.map_over_chunks", lambda f, x, _: f(x), "pvt_v2_b1", False, 32
    ),
    "allocator": Trick(_path(hardware, "expect_program"), lambda: None, "pvt_v2_b1"),
    "winograd": Trick(_path(convolution, "_suits_winograd"), lambda *_: False, "resnet18"),
}


def make_step(case: Case, trick: str) -> Callable[[], object]:
    """Returns `ours.make_step(case)`, with one trick patched out for the rest of the process."""
    mock.patch(*TRICKS[trick][:2]).start()
    return ours.make_step(case)
