import dataclasses

import numpy as np
import pytest
from PIL import Image

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data.augment import crops
from vit_jax.data.layouts.class_folders.folders import FolderDataset
from vit_jax.data.pipeline.image_cache import CachedReader
from vit_jax.data.pipeline.loader import Loader
from vit_jax.data.source import Split

SMALL = Preprocessing(size=(8, 8))


def noise(index):
    return np.random.default_rng(index).integers(256, size=(20, 30, 3), dtype=np.uint8), index % 3


def arrays(batches):
    return [batch.arrays for batch in batches]


@pytest.mark.parametrize("augment", ["inception", "shift"])
def test_batches_depend_only_on_the_seed_and_the_step(augment):
    split, pp = Split("train", 23, noise, ""), ImageSettings(augment=augment)
    whole = arrays(Loader(split, SMALL).training(7, pp, 1, range(12)))
    cached = arrays(Loader(split, SMALL, cache_mb=1).training(7, pp, 1, range(3, 12)))
    assert len(whole) == 12
    np.testing.assert_equal(cached, whole[3:])


def test_hosts_read_disjoint_shares_of_one_hosts_batches():
    aug, reads = AugmentSettings("timm", erase=0.5, mixup=1.0), [[], []]

    def loader(host):
        split = Split("train", 48, lambda i: reads[host].append(i) or noise(i), "")
        return Loader(split, SMALL, host=host, hosts=2, workers=1 + host, resize_on_host=True)

    whole = Loader(Split("train", 48, noise, ""), SMALL)
    for batches in (
        lambda x: x.training(8, ImageSettings(), 1, range(6), aug),
        lambda x: x.evaluation(10),
    ):
        shares = zip(*(arrays(batches(loader(host))) for host in (0, 1)), strict=True)
        joined = [{name: np.concatenate([a[name], b[name]]) for name in a} for a, b in shares]
        np.testing.assert_equal(joined, arrays(batches(whole)))
        assert sorted(reads[0] + reads[1]) == list(range(48))
        reads = [[], []]


def test_repeated_augmentation_crops_each_copy_anew():
    split = Split("train", 20, lambda i: (noise(i)[0], i), "")
    aug = AugmentSettings(repeats=3)
    batches = arrays(Loader(split, SMALL).training(12, ImageSettings(), 0, range(5), aug))
    labels = np.stack([batch["label"].reshape(3, 4) for batch in batches])
    assert (labels == labels[:, :1]).all()
    assert sorted(labels[:, 0].ravel()) == list(range(20))
    assert len({image.tobytes() for image in batches[0]["image"]}) == 12


def test_the_cache_keeps_no_more_than_its_size():
    reads = []

    def read(index):
        reads.append(index)
        return np.zeros((100, 1000, 3), np.uint8), index

    cached = CachedReader(read, max_bytes=10**6)
    assert [cached(index % 5)[1] for index in range(10)] == [0, 1, 2, 3, 4] * 2
    assert reads == [0, 1, 2, 3, 4, 3, 4]


def test_only_training_decodes_at_a_reduced_size(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (400, 320)).save(tmp_path / "a" / "0.jpg")
    loader = Loader(FolderDataset(tmp_path).split("all"), SMALL)
    render, seen = crops.render, []
    monkeypatch.setattr(crops, "render", lambda *a: seen.append(a[0].pixels.shape) or render(*a))

    pp = ImageSettings()
    list(loader.training(1, pp, 0, range(1)))
    list(loader.training(1, dataclasses.replace(pp, full_decode=True), 0, range(1)))
    list(loader.evaluation(1))
    assert seen == [(80, 100, 3), (320, 400, 3), (320, 400, 3)]


@pytest.mark.parametrize("min_area", [0.05, 0.7])
def test_no_crop_of_a_reduced_image_has_to_be_enlarged(min_area):
    preprocessing, pp = Preprocessing(size=(32, 32)), ImageSettings(min_area=min_area)
    side, rng = crops.needed_side(preprocessing, pp), np.random.default_rng(0)
    pixels = np.zeros((side, side, 3), np.uint8)
    boxes = np.array([crops.training_view(pixels, preprocessing, pp, rng).box for _ in range(2000)])
    assert 32 <= (boxes[:, 2:] - boxes[:, :2]).min() <= 34
