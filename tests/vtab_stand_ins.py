"""Small TFDS sets that the real builders write, with the real features and random values."""

import io

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

SIZES = {"train": 20, "validation": 6, "test": 8}


def replace_downloads(monkeypatch, names):
    """Makes preparing these sets generate examples, in place of downloading them."""

    def split_generators(builder, _):
        rng, features = np.random.default_rng(0), builder.info.features
        return {
            split: [(index, _value(features, rng)) for index in range(size)]
            for split, size in SIZES.items()
        }

    for name in names:
        builder = tfds.builder_cls(name.partition(":")[0].partition("/")[0])
        monkeypatch.setattr(builder, "_split_generators", split_generators)


def _value(feature, rng):
    kinds = tfds.features
    if isinstance(feature, kinds.FeaturesDict):
        return {name: _value(part, rng) for name, part in feature.items()}
    if isinstance(feature, kinds.Sequence):
        # CLEVR's scenes have 3 to 10 objects. One of KITTI's may have none.
        fewest, most = (0, 2) if "location" in feature.feature.keys() else (3, 10)  # noqa: SIM118
        return [_value(feature.feature, rng) for _ in range(rng.integers(fewest, most + 1))]
    if isinstance(feature, kinds.Image):
        return _png([side or 20 for side in feature.shape], rng)
    if isinstance(feature, kinds.ClassLabel):
        return int(rng.integers(feature.num_classes))
    if isinstance(feature, kinds.Text):
        return "text"
    if isinstance(feature, kinds.BBoxFeature):
        return kinds.BBox(0.1, 0.1, 0.5, 0.5)
    return rng.uniform(5, 25, feature.shape).astype(feature.np_dtype)


def _png(shape, rng):
    levels = 2 if shape == [64, 64, 1] else 256  # dSprites.
    pixels = rng.integers(levels, size=(4, 4, shape[2]), dtype=np.uint8).squeeze()
    stream = io.BytesIO()
    Image.fromarray(pixels).resize(shape[1::-1], Image.Resampling.NEAREST).save(stream, "PNG")
    return stream.getvalue()
