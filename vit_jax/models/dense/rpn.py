"""The region proposal network of Faster R-CNN (Ren et al., arXiv 1506.01497), on P2 to P6."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from vit_jax.models.dense.base import Sizes, Targets, Terms, box_errors
from vit_jax.models.layers import PaddedConv
from vit_jax.models.shapes import Map
from vit_jax.ops import hardware
from vit_jax.ops.activations import relu
from vit_jax.ops.detection import boxes
from vit_jax.ops.detection.anchors import Anchors
from vit_jax.ops.detection.assignment import BACKGROUND, sample
from vit_jax.ops.detection.nms import nms

Places = Int[Array, "batch count"]  # Counted over all the levels.

STRIDES = (4, 8, 16, 32, 64)
_SCALES = (8,)
_ANCHORS = 3
_NMS_IOU = 0.7


class RpnHead(nn.Module):
    """Predicts each anchor's objectness logit and box deltas. All the levels share it."""

    channels: int
    precision: str

    @nn.compact
    def __call__(self, x: Map) -> tuple[Map, Map]:
        conv = functools.partial(PaddedConv, kernel_init=nn.initializers.normal(0.01))
        x = relu(conv(self.channels, 3, self.precision, name="conv")(x))
        logits = conv(_ANCHORS, 1, "float32", name="objectness")(x)
        return logits, conv(4 * _ANCHORS, 1, "float32", name="boxes")(x)


def propose(
    maps: Sequence[Map], delta_maps: Sequence[Map], sizes: Sizes, per_level: int, count: int
) -> tuple[Float[Array, "batch count 4"], Float[Array, "batch count"], Array]:
    """Returns the best boxes, their scores and whether they exist. NMS runs level by level."""
    anchors = Anchors.on(maps, STRIDES, _SCALES).levels
    width = min(per_level, len(anchors[0]))

    def of_level(anchors: Array, logits: Array, deltas: Array, size: Array) -> tuple[Array, Array]:
        logits, best = jax.lax.top_k(logits.ravel(), min(width, logits.size))
        found = boxes.decode(anchors[best], deltas.reshape(-1, 4)[best], size)
        logits = jnp.where(boxes.area(found) > 0, logits, -jnp.inf)
        spare = (0, width - len(best))
        return jnp.pad(found, (spare, (0, 0))), jnp.pad(logits, spare, constant_values=-jnp.inf)

    def of_image(size: Array, logits: list[Array], deltas: list[Array]) -> tuple[Array, ...]:
        levels = [of_level(*level, size) for level in zip(anchors, logits, deltas, strict=True)]
        found, scores = map(jnp.stack, zip(*levels, strict=True))
        return nms(found, scores, _NMS_IOU, count)

    outputs = jax.lax.stop_gradient((list(maps), list(delta_maps)))
    found, logits, levels = hardware.map_examples(of_image, sizes, *outputs)
    return found, nn.sigmoid(logits), levels >= 0


def assignments(maps: Sequence[Map], targets: Targets) -> Int[Array, "batch anchors"]:
    """Assigns anchors to objects at an IoU of 0.7, and to the background under 0.3."""
    return targets.assigned_to(Anchors.on(maps, STRIDES, _SCALES), low=0.3, high=0.7, least=0.3)


def losses(
    maps: Sequence[Map], delta_maps: Sequence[Map], targets: Targets, key: Array, samples: int
) -> Terms:
    """Returns `sampled_losses` for a head whose outputs are given as whole maps."""

    def at(places: Places, levels: Sequence[Map], width: int) -> Array:
        rows = jnp.concatenate([x.reshape(len(x), -1, width) for x in levels], axis=1)
        return jnp.take_along_axis(rows, places[..., None], axis=1)

    return sampled_losses(
        lambda x: (at(x, maps, 1), at(x, delta_maps, 4)), maps, targets, key, samples
    )


def sampled_losses(
    outputs_at: Callable[[Places], tuple[Array, ...]],
    maps: Sequence[Map],
    targets: Targets,
    key: Array,
    samples: int,
) -> Terms:
    """Returns the cross-entropy and L1 losses of sampled anchors, up to half of them objects."""
    draw = functools.partial(sample, count=samples, positives=samples // 2)
    keys = jax.random.split(key, len(targets.sizes))
    places, assigned = jax.vmap(draw)(keys, assignments(maps, targets))
    (labels, objects), (logits, deltas) = targets.at(assigned), outputs_at(places)

    entropy = optax.sigmoid_binary_cross_entropy(logits[..., 0], labels >= 0)
    ideal = boxes.encode(Anchors.on(maps, STRIDES, _SCALES).boxes[places], objects)
    kinds = (assigned >= 0, assigned == BACKGROUND)
    count = targets.normaliser(sum(jnp.maximum(kind.sum(axis=1), 1) for kind in kinds))
    return {
        "objectness": jnp.where(assigned >= BACKGROUND, entropy, 0).sum(axis=1) / count,
        "proposals": box_errors(deltas, ideal, labels) / count,
    }


def outputs_at(
    head: Callable[..., Any], pyramid: Sequence[Map], places: Places
) -> tuple[Array, ...]:
    """Returns some anchors' logits and deltas, from their 3x3 windows alone.

    The gradient then needs no whole map.
    """
    which = places[..., None, None] % _ANCHORS
    centres = (x[:, 1, 1] for x in head(_around(pyramid, places // _ANCHORS)))
    by_anchor = (x.reshape(*places.shape, _ANCHORS, -1) for x in centres)
    return tuple(jnp.take_along_axis(x, which, axis=2)[:, :, 0] for x in by_anchor)


def _around(pyramid: Sequence[Map], pixels: Places) -> Map:
    """Returns the 3x3 window, padded with zeros, at each of some pixels."""
    images, steps = jnp.arange(len(pixels))[:, None, None, None], jnp.arange(-1, 2)
    pixels, windows = pixels[..., None, None], []
    for x in pyramid:
        height, width = x.shape[1:3]
        rows, columns = pixels // width + steps[:, None], pixels % width + steps
        inside = (pixels >= 0) & (pixels < height * width)
        inside &= (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        window = x[images, rows.clip(0, height - 1), columns.clip(0, width - 1)]
        windows.append(jnp.where(inside[..., None], window, 0))
        pixels -= height * width
    return jax.lax.collapse(sum(windows[1:], windows[0]), 0, 2)
