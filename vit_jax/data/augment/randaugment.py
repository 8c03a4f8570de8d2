"""RandAugment (Cubuk et al., 2020, arXiv 1909.13719), in big_vision's form and in timm's.

An operation has a strength: its magnitude over 10, with a random sign. The forms differ in what
a strength means, and in how operations are drawn.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings
from vit_jax.ops import hardware, pixels
from vit_jax.ops.pixels import Image
from vit_jax.ops.switch import switch_in_groups

_WARPS = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
OPERATIONS = (
    *_WARPS,
    *("AutoContrast", "Equalize", "Invert", "Posterize", "Solarize", "SolarizeAdd"),
    *("Color", "Contrast", "Brightness", "Sharpness"),
    "Cutout",  # timm's form lacks it.
    "Identity",
)


def draw(aug: AugmentSettings, images: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draws each image's operations and their strengths, and the centres for Cutout."""
    shape = (images, aug.layers)
    if aug.randaugment == "timm":
        chosen = rng.integers(OPERATIONS.index("Cutout"), size=shape)
        chosen[rng.random(shape) < 0.5] = OPERATIONS.index("Identity")
        magnitudes = np.clip(rng.normal(aug.magnitude, 0.5, shape), 0, 10)
    else:
        chosen = rng.integers(OPERATIONS.index("Identity"), size=shape)
        magnitudes = np.full(shape, aug.magnitude)
    return {
        "operations": chosen.astype(np.int32),
        "strengths": (rng.choice([-1, 1], shape) * magnitudes / 10).astype(np.float32),
        "centres": rng.random((*shape, 2), np.float32),
    }


def apply(
    form: str,
    preprocessing: Preprocessing,
    image: Image,
    operations: Int[Array, " layers"],
    strengths: Float[Array, " layers"],
    centres: Float[Array, "layers 2"],
) -> Image:
    """Applies one image's operations in turn."""

    def layer(x: Image, drawn: tuple[Array, Array, Array]) -> tuple[Image, None]:
        return jax.lax.switch(_branch_of(drawn[0]), _branches(form, preprocessing, x, *drawn)), None

    return jax.lax.scan(layer, image, (operations, strengths, centres))[0]


def apply_to_batch(
    form: str,
    preprocessing: Preprocessing,
    images: Float[Array, "batch height width 3"],
    *drawn: Array,
) -> Float[Array, "batch height width 3"]:
    """Applies each image's operations. On an accelerator, images that drew one go together."""
    if hardware.platform() == "cpu":
        return hardware.map_examples(functools.partial(apply, form, preprocessing), images, *drawn)

    # The pixels are whole numbers, so bytes carry them between operations with less traffic.
    def branch(number: int, image: Array, *rest: Array) -> Array:
        operations = _branches(form, preprocessing, image.astype(jnp.float32), *rest)
        return operations[number]().astype(jnp.uint8)

    def layer(x: Array, drawn: list[Array]) -> tuple[Array, None]:
        return switch_in_groups(_branch_of(drawn[0]), branches, x, *drawn), None

    # Identity is the last, and needs none.
    branches = [functools.partial(branch, n) for n in range(len(OPERATIONS) - len(_WARPS))]
    layers = [x.swapaxes(0, 1) for x in drawn]
    return jax.lax.scan(layer, images.astype(jnp.uint8), layers)[0].astype(jnp.float32)


def _branch_of(operation: Array) -> Array:
    """Returns an operation's index in `_branches`, where all the warps share the first."""
    return jnp.maximum(operation - len(_WARPS) + 1, 0)


def _branches(
    form: str,
    preprocessing: Preprocessing,
    x: Image,
    operation: Array,
    strength: Array,
    centre: Array,
) -> list[Callable[[], Image]]:
    """Returns a function for each operation, which applies it to the image `x`."""
    timm, size = form == "timm", x.shape[:2]
    fill = np.round(np.array(preprocessing.mean, np.float32) * 255) if timm else np.float32(128)

    def level(most: int) -> Array:
        return jnp.floor(most * abs(strength) + 1e-4)

    # timm's grow stronger with the magnitude. In big_vision's, some grow weaker.
    bits = 4 - level(4) if timm else jnp.clip(level(4), 1, 8)
    threshold = 256 - level(256) if timm else level(256)
    factor = 1 + 0.9 * strength if timm else 0.1 + 1.8 * abs(strength)
    # big_vision's 100 and 40 are pixels at 224 px, and here scale with the image.
    shift, half_side = 0.45 if timm else 100 / 224, level(40) * min(size) // 224

    return [
        lambda: pixels.warp(x, _matrices(strength, shift, size)[operation], fill, bicubic=timm),
        lambda: pixels.autocontrast(x),
        lambda: pixels.equalize(x),
        lambda: 255 - x,
        lambda: pixels.posterize(x, bits),
        lambda: pixels.solarize(x, threshold),
        lambda: pixels.solarize_add(x, level(110)),
        lambda: pixels.color(x, factor),
        lambda: pixels.contrast(x, factor),
        lambda: pixels.brightness(x, factor),
        lambda: pixels.sharpness(x, factor),
        lambda: jnp.where(_square(centre, half_side, size), fill, x),
        lambda: x,
    ]


def _matrices(strength: Array, shift: float, size: tuple[int, ...]) -> Float[Array, "5 2 3"]:
    """Returns a matrix for each of `_WARPS`, from an output pixel's (x, y, 1) to the input's.

    A rotation is about the centre, and a shear about the top left corner.
    """
    (height, width), angle = size, jnp.radians(30 * strength)
    cos, sin, x, y = jnp.cos(angle), jnp.sin(angle), width / 2, height / 2
    return jnp.array(
        [
            [[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]],
            [[1, 0.3 * strength, 0], [0, 1, 0]],
            [[1, 0, 0], [0.3 * strength, 1, 0]],
            [[1, 0, shift * strength * width], [0, 1, 0]],
            [[1, 0, 0], [0, 1, shift * strength * height]],
        ]
    )


def _square(centre: Float[Array, " 2"], half_side: Array, size: tuple[int, ...]) -> Array:
    corner = jnp.floor(centre * np.array(size[::-1]))
    return pixels.in_boxes(jnp.concatenate([corner - half_side, corner + half_side]), size)
