"""Compares each optimised operation with a plain form of it, in its outputs and its gradients."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings
from vit_jax.data.augment import randaugment
from vit_jax.doctor.check import FailedError
from vit_jax.ops import activations, convolution, matmul, norm
from vit_jax.ops.attention import Shape, kernel_name
from vit_jax.ops.comparison import attention_errors, describe_fault, relative_errors
from vit_jax.ops.detection import roi_align

# The numbers of queries and keys, and the size of a head, in each case.
ATTENTION = {
    "ViT/16 at 224 px": (197, 197, 64),
    "its last block": (1, 197, 64),
    "ViT/16 with no class token": (196, 196, 64),
    "ViT/16 at 384 px": (577, 577, 64),
    "ViT/32 at 224 px": (50, 50, 64),
    "ViT/32 at 384 px": (145, 145, 64),
    "ViT-B/8": (785, 785, 64),
    "ViT-H/14": (257, 257, 80),
    "ViT-Mini": (64, 64, 32),
    "PVT at 224 px": (3136, 49, 64),
    "PVT at 256 px": (4096, 64, 64),
    "PVT at 512 px": (16384, 256, 64),
}
_TOKENS = (2, 197, 768)


def check_attention(precision: str) -> str:
    """Checks the attention kernel that a run would use, at the shipped models' shapes."""
    shapes = {name: Shape(2, *sizes[:2], 2, sizes[2]) for name, sizes in ATTENTION.items()}
    cases = {f"{name} ({x})": attention_errors(x, precision) for name, x in shapes.items()}
    return f"{kernel_name(64, precision)}, {_report(cases, precision)}"


def check_matmul(precision: str) -> str:
    """Checks a dense layer. Heads always use float32, so that is checked too, not to be TF32."""

    def plain(x: Array, kernel: Array, bias: Array) -> Array:
        return jnp.matmul(x, kernel, precision="highest") + bias

    def verdict(precision: str) -> str:
        fast = functools.partial(matmul.affine, precision=precision)
        shapes = {"input": _TOKENS, "kernel": (768, 3072), "offset": (3072,)}
        return _report({"ViT-B's MLP": relative_errors(fast, plain, shapes, precision)}, precision)

    return "; ".join(map(verdict, sorted({precision, "float32"})))


def check_layer_norm() -> str:
    """Checks layer normalisation, which is always in float32."""

    def plain(x: Array, scale: Array, bias: Array) -> Array:
        deviation = jnp.sqrt(x.var(axis=-1, keepdims=True) + 1e-6)
        return (x - x.mean(axis=-1, keepdims=True)) / deviation * scale + bias

    fast = functools.partial(norm.layer_norm, eps=1e-6)
    shapes = {"input": _TOKENS, "gain": (768,), "offset": (768,)}
    return _report({"ViT-B's norm": relative_errors(fast, plain, shapes, "float32")}, "float32")


def check_gelu(precision: str) -> str:
    """Checks each form of GELU."""
    forms: dict[str, Any] = {
        "exact": functools.partial(jax.nn.gelu, approximate=False),
        "tanh": jax.nn.gelu,
        "quick": lambda x: x * jax.nn.sigmoid(1.702 * x),
    }
    cases = {}
    for form, plain in forms.items():
        fast = functools.partial(activations.gelu, form=form, precision=precision)
        cases[f"the {form} form"] = relative_errors(fast, plain, {"input": _TOKENS}, precision)
    return _report(cases, precision)


def check_convolution(precision: str) -> str:
    """Checks each kind of convolution, on small maps since the plain form is slow on CPU."""

    def compare(
        fast: Any, image: tuple[int, int], kernel: tuple[int, int, int], stride: int, margin: int
    ) -> dict[str, float]:
        (side, channels), (window, inputs, outputs) = image, kernel
        plain = functools.partial(
            jax.lax.conv_general_dilated,
            window_strides=(stride, stride),
            padding=[(margin, margin)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=channels // inputs,
            precision="highest",
        )
        shapes = {"input": (2, side, side, channels), "kernel": (window, window, inputs, outputs)}
        return relative_errors(
            functools.partial(fast, precision=precision), plain, shapes, precision
        )

    patches = functools.partial(convolution.convolve, stride=(16, 16), padding=0)
    overlapping = functools.partial(convolution.convolve, stride=(4, 4), padding=3)
    padded = functools.partial(convolution.convolve_padded, stride=1)
    cases = {
        "ViT's patches": compare(patches, (32, 3), (16, 3, 64), 16, 0),
        "PVTv2's patches": compare(overlapping, (56, 3), (7, 3, 64), 4, 3),
        "PVTv2's depthwise 3x3": compare(convolution.depthwise_3x3, (14, 64), (3, 1, 64), 1, 1),
        "ResNet's 3x3": compare(padded, (24, 64), (3, 64, 64), 1, 1),
        "ResNeXt's grouped 3x3": compare(padded, (14, 128), (3, 4, 128), 1, 1),
    }
    return _report(cases, precision)


def check_roi_align() -> str:
    """Checks RoIAlign on boxes of 8 to 14 cells, with 7 x 7 bins of 2 x 2 samples."""
    rng = np.random.default_rng(0)
    corners, sides = rng.uniform(1, 24, (64, 2)), rng.uniform(8, 14, (64, 2))
    boxes = jnp.asarray(4 * np.concatenate([corners, corners + sides], axis=1))[None]
    x, y = (corners[..., None] + sides[..., None] * (np.arange(14) + 0.5) / 14 - 0.5).swapaxes(0, 1)
    places = np.broadcast_arrays(y[:, :, None], x[:, None, :])

    def plain(maps: Array) -> Array:
        samples = jax.vmap(lambda plane: map_coordinates(plane, places, 1), -1, -1)(maps[0])
        return samples.reshape(1, 64, 7, 2, 7, 2, -1).mean(axis=(3, 5))

    def fast(maps: Array) -> Array:
        return roi_align.roi_align([maps], [4], boxes, 7)

    found = relative_errors(fast, plain, {"map": (1, 40, 40, 32)}, "float32")
    return _report({"64 boxes": found}, "float32")


def check_randaugment() -> str:
    """Checks batched RandAugment against the per-image form. Rounding may move a few pixels."""
    rng, form = np.random.default_rng(0), ("big_vision", Preprocessing())
    images = rng.integers(20, 220, (64, 32, 32, 3)).astype(np.float32)
    drawn = randaugment.draw(AugmentSettings("big_vision", magnitude=7), 64, rng).values()
    ours = jax.jit(functools.partial(randaugment.apply_to_batch, *form))(images, *drawn)
    plain = jax.jit(jax.vmap(functools.partial(randaugment.apply, *form)))(images, *drawn)
    if not np.isfinite(ours).all():
        raise FailedError("The images are not finite.")
    differing = np.mean(abs(np.asarray(ours) - np.asarray(plain)) > 1)
    found = f"{differing:.2%} of the values differ by more than a level"
    if differing > 0.001:
        raise FailedError(f"{found}.")
    return found


def _report(cases: Mapping[str, Mapping[str, float]], precision: str) -> str:
    """Returns a summary of each case's errors, or raises if any is too large."""
    faults = {name: describe_fault(found, precision) for name, found in cases.items()}
    if any(faults.values()):
        raise FailedError("\n".join(f"In {name}, {x}." for name, x in faults.items() if x))
    worst = max(error for found in cases.values() for error in found.values())
    return f"{precision}: {len(cases)} case(s), with errors up to {worst:.1e}"
