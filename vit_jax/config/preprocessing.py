"""Describes how images are resized and normalised for a set of weights."""

import dataclasses
import math
import statistics
from typing import NamedTuple, Self

from vit_jax.errors import UserError

PILLOW_FILTERS = ("bilinear", "bicubic")  # timm and transformers resize only with these.
FILTERS = (*PILLOW_FILTERS, "bilinear_aliased", "area")
BACKGROUNDS = {"white": 255, "grey": 128, "black": 0, "none": None}


class PixelOptions(NamedTuple):
    """The two fields of `Preprocessing` that apply as an image is decoded."""

    background: int | None = None
    levels: tuple[float, float] | None = None


class ExactSize(NamedTuple):
    """In place of a dense model's limits, the one size that all its images are resized to."""

    height: int
    width: int


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The evaluation resize and the pixel normalisation. The defaults are those of Google's ViT.

    For example, `Preprocessing(size=(384, 384), squash=False, crop_fraction=0.875)`.

    Attributes:
      size: the height and width that the model is given. A dense model sees whole images, and
        these are the most that the short side and the long side are resized to.
      squash: resize to the shape of `size`, rather than keep the aspect ratio and crop.
      crop_fraction: the image is resized to `size / crop_fraction`, and its centre is cut out.
      filter: one of `FILTERS`; `ops.resize` defines them.
      mean: subtracted from pixels that were scaled to [0, 1]. A grey model has one number.
      std: divides the pixels, once `mean` has been subtracted.
      background: the grey level that transparent images are laid on. With None, alpha is dropped.
      levels: the values that are black and white in an image of over 8 bits. With None, they are
        0 and 65,535, or 0 and 1 for floats.
      round_down: as transformers does, round down a centre crop's offset and a dense model's long
        side. Otherwise they go to the nearest pixel.
      exact_size: a dense model's images are squashed to `size`, which is then a height and a width.
    """

    size: tuple[int, int] = (224, 224)
    squash: bool = True
    crop_fraction: float = 1.0
    filter: str = "bilinear_aliased"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    background: int | None = None
    levels: tuple[float, float] | None = None
    round_down: bool = False
    exact_size: bool = False

    def __post_init__(self) -> None:
        channels = max(len(self.mean), len(self.std), 1)
        for name, length in (("size", 2), ("mean", channels), ("std", channels)):
            value = tuple(getattr(self, name))  # JSON gives lists.
            if name != "size" and len(value) == 1:
                value *= channels
            object.__setattr__(self, name, value)
            if len(value) != length:
                raise UserError(f"The preprocessing's {name} needs {length} numbers, not {value}.")
        if min(self.size) < 1 or min(self.std) <= 0:
            raise UserError(f"The image size {self.size} and std {self.std} must be positive.")
        if self.filter not in FILTERS:
            raise UserError(f"The resize filter {self.filter!r} is not {' or '.join(FILTERS)}.")
        if not 0 < self.crop_fraction <= 1:
            raise UserError(f"The crop fraction must be in (0, 1], not {self.crop_fraction}.")
        if self.levels is not None:
            object.__setattr__(self, "levels", tuple(self.levels))
            if len(self.levels) != 2 or not self.levels[0] < self.levels[1]:
                raise UserError(f"The levels must be a low and a high value, not {self.levels}.")
        if self.background not in (None, *range(256)):
            raise UserError(f"The background must be from 0 to 255, not {self.background!r}.")

    @property
    def pixel_options(self) -> PixelOptions:
        """The background and the levels, which decoding applies."""
        return PixelOptions(self.background, self.levels)

    def side_before_crop(self, side: int) -> int:
        """Returns the length that an image is resized to, so that its centre crop has this side."""
        return math.floor(side / self.crop_fraction + 1e-6)

    @property
    def limits(self) -> tuple[int, int]:
        """A dense model's `size`, in the form that `data.dense.canvas` takes."""
        return ExactSize(*self.size) if self.exact_size else self.size

    @property
    def channels(self) -> int:
        """The number of channels in the model's input: 3 for RGB, and 1 for grey."""
        return len(self.mean)

    def with_channels(self, channels: int) -> Self:
        """Returns a copy for another number of channels, each with the average mean and std."""
        if channels == self.channels:
            return self
        if self.channels not in (1, 3):
            raise UserError(
                f"The preprocessing's mean and std have {self.channels} numbers, and the model "
                f"has {channels} input channel(s)."
            )
        mean, std = ((statistics.mean(x),) * channels for x in (self.mean, self.std))
        return dataclasses.replace(self, mean=mean, std=std)

    def require_rgb_or_grey(self) -> None:
        """Refuses a model whose input no image file gives."""
        if self.channels not in (1, 3):
            raise UserError(
                f"Images are read as RGB or as grey, and this model's in_channels is "
                f"{self.channels}; it runs only on normalised arrays, as in model(images)."
            )

    def for_whole_images(self, limits: tuple[int, int]) -> Self:
        """Returns a copy for a dense model, which resizes images to fit `limits` as mmcv does."""
        return dataclasses.replace(
            self,
            size=(min(limits), max(limits)),
            squash=False,
            crop_fraction=1.0,
            filter="bilinear_aliased",
            round_down=False,
            exact_size=False,
        )


GOOGLE_VIT = Preprocessing()
FROM_SCRATCH = Preprocessing(filter="bilinear")
BIG_VISION = Preprocessing(squash=False, crop_fraction=0.875, filter="area")
PVT_AUTHORS = Preprocessing(
    squash=False,
    crop_fraction=0.875,
    filter="bicubic",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
)
