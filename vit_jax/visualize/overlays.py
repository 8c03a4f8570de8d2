"""Draws a dense model's predictions over their image."""

import colorsys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from vit_jax.config.preprocessing import PixelOptions
from vit_jax.data.decode import Pixels
from vit_jax.data.dense import masks
from vit_jax.data.image_files import AnyImage
from vit_jax.data.images import pixels_of
from vit_jax.errors import UserError
from vit_jax.visualize.sheets import drawable, font

_OPACITY = 0.5
_LEGEND_ROWS = 12


def draw_result(
    result: Mapping[str, Any],
    first_label: int = 0,
    pixel_options: PixelOptions | None = None,
    image: AnyImage | None = None,
) -> dict[str, Image.Image]:
    """Returns the pictures of one result of `Model.predict`, by the endings of their file names.

    `first_label` is the value of the first class in a label map, and `pixel_options` come from the
    model's preprocessing. A result that has no file needs its `image`.
    """
    if image is None and result["file"] is None:
        raise UserError("This result is not of a file; pass its image as image=.")
    pixels = pixels_of(
        result["file"] if image is None else image, "the result", pixel_options=pixel_options
    )
    if "detections" in result:
        return {".png": draw_detections(pixels, result["detections"])}
    return {
        ".png": draw_label_map(pixels, result["label_map"], result["classes"]),
        ".labels.png": _as_label_image(result["label_map"], first_label),
    }


def draw_detections(pixels: Pixels, detections: Sequence[Mapping[str, Any]]) -> Image.Image:
    """Draws each object's mask, box and caption, with the highest scores on top."""
    pixels = pixels.copy()
    for found in reversed(detections):
        if "mask" in found:
            inside = masks.decode_mask(found["mask"]) > 0
            pixels[inside] = _blend(pixels[inside], np.array(_colour(found["index"])))
    picture = Image.fromarray(pixels)
    for found in reversed(detections):
        line = max(max(picture.size) // 300, 1)
        ImageDraw.Draw(picture).rectangle(found["box"], outline=_colour(found["index"]), width=line)
        caption = f"{found['label']} {found['score']:.2f}"
        _draw_caption(picture, found["box"][:2], caption, found["index"])
    return picture


def draw_label_map(
    pixels: Pixels, labels: np.ndarray, classes: Sequence[Mapping[str, Any]]
) -> Image.Image:
    """Tints each pixel by its class, and lists the largest classes."""
    colours = np.array([_colour(index) for index in range(labels.max() + 1)], np.uint8)
    picture, top = Image.fromarray(_blend(pixels, colours[labels])), 0.0
    for found in classes[:_LEGEND_ROWS]:
        top = _draw_caption(picture, (0, top), found["label"], found["index"])
    return picture


def _as_label_image(labels: np.ndarray, first: int) -> Image.Image:
    """Returns a label map numbered from `first`, with a palette if its values fit in a byte."""
    if labels.max() + first > 255:
        return Image.fromarray((labels + first).astype(np.uint16))
    picture = Image.fromarray((labels + first).astype(np.uint8))
    picture.putpalette([level for value in range(256) for level in _colour(value - first)])
    return picture


def _draw_caption(picture: Image.Image, corner: Sequence[float], text: str, index: int) -> float:
    """Draws text on the colour of the class `index`, and returns the y just below it."""
    draw, face = ImageDraw.Draw(picture), font(max(max(picture.size) // 55, 10))
    _, _, right, bottom = draw.textbbox((corner[0] + 2, corner[1]), text := drawable(text), face)
    draw.rectangle((corner[0], corner[1], right + 2, bottom + 2), fill=_colour(index))
    draw.text((corner[0] + 2, corner[1]), text, "black", face)
    return bottom + 3


def _blend(pixels: np.ndarray, colours: np.ndarray) -> np.ndarray:
    return (pixels * np.float32(1 - _OPACITY) + colours * np.float32(_OPACITY)).astype(np.uint8)


def _colour(index: int) -> tuple[int, ...]:
    """Returns a class's colour. Steps of the golden ratio keep neighbouring hues apart."""
    levels = colorsys.hsv_to_rgb(index * 0.618 % 1, (0.9, 0.5)[index // 5 % 2], 1)
    return tuple(round(255 * level) for level in levels)
