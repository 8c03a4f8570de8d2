"""Augments a batch of cropped images.

The order is RandAugment, colour jitter, the user's own, random erasing, and mixup or CutMix.
The host draws a few numbers for each image, and the device does the work. So the result does not
depend on how a batch is divided among hosts, devices and micro-batches.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings
from vit_jax.data.augment import custom, on_device, randaugment
from vit_jax.ops import hardware
from vit_jax.ops.pixels import brightness, color, contrast, in_boxes

Size = tuple[int, int]
Images = Float[Array, "batch rows columns 3"]
Targets = Float[Array, "batch classes"]

_ERASING_TRIES = 10


def draw(
    aug: AugmentSettings, images: int, size: Size, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Returns the random choices for a whole batch, with a row for each image."""
    drawn = {} if aug.randaugment == "none" else randaugment.draw(aug, images, rng)
    if aug.erase:
        drawn["erased"] = _erased_boxes(aug.erase, images, size, rng)
        drawn["noise_seed"] = rng.integers(2**32, size=images, dtype=np.uint32)
    if aug.mixes:
        blend, pasted = _mixture(aug, size, rng)
        drawn["blend"] = np.full(images, blend, np.float32)
        drawn["pasted"] = np.tile(np.array(pasted, np.int32), (images, 1))
    if aug.color_jitter:
        factors = 1 + aug.color_jitter * rng.uniform(-1, 1, (images, 3))
        drawn["jitter"] = factors.astype(np.float32)
    if aug.custom:
        drawn["custom_seed"] = rng.integers(2**32, size=images, dtype=np.uint32)
    return drawn


def apply(
    batch: Mapping[str, Array], targets: Targets, aug: AugmentSettings, preprocessing: Preprocessing
) -> tuple[Images, Targets]:
    """Returns the model's inputs and their targets, from a batch that has what `draw` returned."""
    images = on_device.enlarge(batch["image"], batch.get("box"), preprocessing)
    if aug.randaugment != "none":
        drawn = (batch[name] for name in ("operations", "strengths", "centres"))
        images = randaugment.apply_to_batch(aug.randaugment, preprocessing, images, *drawn)
    if aug.color_jitter:
        images = jax.vmap(_jitter)(images, batch["jitter"])
    if aug.custom:
        images = custom.apply(aug.custom, images, batch["custom_seed"])
    images = on_device.normalise(images, preprocessing)
    if aug.erase:
        images = hardware.map_examples(_erase, images, batch["erased"], batch["noise_seed"])
    return _mix(images, targets, batch) if aug.mixes else (images, targets)


def _jitter(image: Array, factors: Float[Array, "3"]) -> Array:
    """Scales an image's brightness, contrast and saturation, in that order, as Pillow does."""
    return color(contrast(brightness(image, factors[0]), factors[1]), factors[2])


def _erased_boxes(chance: float, images: int, size: Size, rng: np.random.Generator) -> np.ndarray:
    """Draws the boxes of random erasing (Zhong et al., 2020), with timm's ranges.

    An empty box erases nothing.
    """
    tries = (images, _ERASING_TRIES)
    area = rng.uniform(0.02, 1 / 3, tries) * math.prod(size)
    aspect, limits = 0.3 ** rng.uniform(-1, 1, tries), np.array(size[::-1])
    sides = np.sqrt(np.stack([area / aspect, area * aspect], axis=-1)).round().astype(np.int32)
    fits = (sides < limits).all(axis=-1)
    erased = np.any(fits, axis=1) & (rng.random(images) < chance)
    sides = sides[np.arange(images), fits.argmax(axis=1)] * erased[:, None]
    corners = rng.integers(limits - sides + 1, dtype=np.int32)
    return np.concatenate([corners, corners + sides], axis=1)


def _erase(image: Array, box: Array, seed: Array) -> Array:
    def erased() -> Array:
        noise = jax.random.normal(jax.random.key(seed), image.shape)
        return jnp.where(in_boxes(box, image.shape[:2]), noise, image)

    return jax.lax.cond(box[2] > box[0], erased, lambda: image)


def _mixture(aug: AugmentSettings, size: Size, rng: np.random.Generator) -> tuple[float, list[int]]:
    """Draws the partner's weight in a mixup (Zhang, 2018), or its box in a CutMix (Yun, 2019)."""
    if not aug.cutmix or (aug.mixup and rng.random() < 0.5):
        weight = rng.beta(aug.mixup, aug.mixup)
        return min(weight, 1 - weight), [0, 0, 0, 0]
    limits = np.array(size[::-1])
    half = (limits * math.sqrt(rng.beta(aug.cutmix, aug.cutmix))).astype(int) // 2
    centre = rng.integers(limits)
    return 0.0, [*np.maximum(centre - half, 0), *np.minimum(centre + half, limits)]


def _mix(images: Images, targets: Targets, batch: Mapping[str, Array]) -> tuple[Images, Targets]:
    """Mixes row 0 with row 1, row 2 with row 3, and so on. A masked row contributes nothing."""

    def partners(x: Array) -> Array:
        return x.reshape(-1, 2, *x.shape[1:])[:, ::-1].reshape(x.shape)

    pasted = in_boxes(batch["pasted"], images.shape[1:3])
    weights = jnp.where(pasted, 1, batch["blend"][:, None, None, None])
    weights *= partners(batch["mask"])[:, None, None, None]
    share = weights.mean((1, 2))
    return (
        (1 - weights) * images + weights * partners(images),
        (1 - share) * targets + share * partners(targets),
    )
