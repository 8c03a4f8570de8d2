"""Predicting in overlapping tiles, and a detector's crops in training."""

import cv2
import numpy as np
import pytest

from tests.scenes import coco_folder, open_objects
from vit_jax.config.settings import ImageSettings
from vit_jax.data.dense import tiles
from vit_jax.data.dense.objects import Objects


@pytest.mark.parametrize("shape", [(20, 30), (64, 65), (150, 333)])
def test_every_pixel_gets_the_label_from_its_own_place(shape):
    pixels = np.random.default_rng(0).integers(200, size=(*shape, 3))
    np.testing.assert_array_equal(tiles.label_map(lambda x: x[..., 0], pixels, 64), pixels[..., 0])


def test_each_object_is_found_once_whatever_its_size():
    def detect(pixels):  # Like a model, it misses what is too small a part of its image.
        boxes = cv2.connectedComponentsWithStats(pixels[..., 0].copy())[2][1:, :4].astype("f")
        boxes = boxes[boxes[:, 2] > pixels.shape[1] / 20]
        boxes[:, 2:] += boxes[:, :2]
        return {"boxes": boxes, "scores": np.ones(len(boxes)), "labels": np.zeros(len(boxes), int)}

    pixels = np.zeros((300, 400, 3), np.uint8)
    wanted = [[x, 3 * x // 8, x + 12, 3 * x // 8 + 12] for x in range(0, 389, 19)]
    wanted += [[20, 170, 250, 290], [300, 200, 340, 240]]
    for left, top, right, bottom in wanted:
        pixels[top:bottom, left:right] = 1
    assert sorted(tiles.detections(detect, pixels, 100)["boxes"].tolist()) == sorted(wanted)


def test_boxes_and_masks_follow_a_training_crop(tmp_path):
    split = open_objects(str(coco_folder(tmp_path)), None, None, None).split("train")
    examples, pp = Objects((64, 96), split.category_ids, 2, True), ImageSettings(max_scale=3.0)
    (pixels, scene), counts = split.read(1), set()
    for seed in range(20):
        example = examples.draw(scene, pixels, (64, 96), pp, np.random.default_rng(seed))
        counts.add(count := int((example["labels"] >= 0).sum()))
        for box, packed in zip(example["boxes"][:count], example["masks"], strict=False):
            rows, columns = np.nonzero(np.unpackbits(packed, axis=-1))
            edges = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert box.tolist() == pytest.approx(edges, abs=1)
            assert np.mean((example["image"][rows, columns] != 128).any(axis=-1)) > 0.95
    assert counts >= {1, 2}
