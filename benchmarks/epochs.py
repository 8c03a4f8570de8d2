"""The two sides of the loader benchmark. Each reads a whole epoch, so neither can work ahead."""

import functools
import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import ImageSettings
from vit_jax.data.augment import crops

_BATCH = 64


def our_epoch(folder: Path, resize_filter: str) -> Callable[[], object]:
    """Inception crops and flips at 224 px, with no image kept in memory."""
    from vit_jax.data.layouts.class_folders.folders import FolderDataset
    from vit_jax.data.pipeline.loader import Loader

    split = FolderDataset(folder).split("train")
    loader, steps = Loader(split, Preprocessing(filter=resize_filter)), range(split.size // _BATCH)
    return lambda: sum(1 for _ in loader.training(_BATCH, ImageSettings(), 0, steps))


def torchvision_epoch(folder: Path, resize_filter: str, form: str) -> Callable[[], object]:
    """The same crops, as uint8, from images that are `pillow`'s or `tensors`."""
    import torch
    import torchvision
    from torchvision.transforms import v2

    decode = functools.partial(torchvision.io.decode_image, mode="RGB")
    transform = v2.Compose(
        [functools.partial(_crop, resize_filter), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    )
    images = torchvision.datasets.ImageFolder(
        folder / "train", transform, **({"loader": decode} if form == "tensors" else {})
    )
    loader = torch.utils.data.DataLoader(
        images,
        _BATCH,
        shuffle=True,
        num_workers=os.cpu_count(),
        persistent_workers=True,
        multiprocessing_context=multiprocessing.get_context("fork"),
    )
    return lambda: sum(1 for _ in loader)


def _crop(resize_filter: str, image: Any) -> Any:
    """`RandomResizedCrop`, with boxes drawn as ours are: its own are larger, and so slower."""
    from torchvision.transforms.v2 import functional

    shape_only = np.empty((*functional.get_size(image), 0), np.uint8)
    view = crops.training_view(shape_only, Preprocessing(), ImageSettings(flip=False), _rng())
    x1, y1, x2, y2 = view.box
    name, aliased, _ = resize_filter.partition("_aliased")
    mode = functional.InterpolationMode(name)
    antialias = not aliased or isinstance(image, Image.Image)  # Pillow has no other way.
    return functional.resized_crop(image, y1, x1, y2 - y1, x2 - x1, [224, 224], mode, antialias)


@functools.cache
def _rng() -> np.random.Generator:
    return np.random.default_rng(os.getpid())
