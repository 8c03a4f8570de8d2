"""Instance masks as PNGs."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.scenes import instance_folder
from vit_jax.data.datasets import open_source
from vit_jax.data.dense import masks
from vit_jax.data.source import Address
from vit_jax.errors import UserError


def opened(path, wants_masks=True):
    return open_source(Address(str(path), wants_masks=wants_masks), "objects").split("train")


def rewrite(folder, change):
    for path in folder.iterdir():
        change(np.asarray(Image.open(path))).save(path)


@pytest.mark.parametrize(
    "saved",
    [
        Image.fromarray,
        lambda x: Image.fromarray(x.astype(np.uint16) * 1000),
        lambda x: Image.fromarray(np.array([[0, 0, 0], [9, 0, 0], [9, 200, 0]], np.uint8)[x]),
    ],
)
def test_each_value_is_one_object(tmp_path, saved):
    numbers = np.asarray(Image.open(instance_folder(tmp_path, 2) / "PedMasks" / "0_mask.png"))
    rewrite(tmp_path / "PedMasks", saved)
    split = opened(tmp_path, wants_masks=False)
    assert (split.classes, split.class_sizes) == (("object",), (4,))
    for value, found in enumerate(split.scenes[0].objects, 1):
        np.testing.assert_array_equal(masks.decode_mask(found["segmentation"]), numbers == value)
        rows, columns = np.nonzero(numbers == value)
        assert found["bbox"] == [columns.min(), rows.min(), 20, 22]


def test_voc_s_objects_take_their_classes_from_its_label_maps(tmp_path):
    numbers = np.zeros((20, 30), np.uint8)
    numbers[1:9, 1:9], numbers[2:8, 2:8], numbers[10:, 20:] = 255, 1, 2
    classes = np.where(numbers == 1, 2, np.where(numbers == 2, 1, numbers)).astype(np.uint8)
    files = {"JPEGImages": numbers, "SegmentationObject": numbers, "SegmentationClass": classes}
    for name, pixels in files.items():
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "a.png")
    split = opened(tmp_path)
    found = [(split.classes[x["category_id"] - 1], x["bbox"]) for x in split.scenes[0].objects]
    assert found == [("2", [2, 2, 6, 6]), ("1", [20, 10, 10, 10])]


def test_label_maps_are_instances_only_for_a_model_of_masks(tmp_path):
    assert opened(instance_folder(tmp_path, 2, "images", "masks")).class_sizes == (4,)
    with pytest.raises(UserError, match="has no annotations"):
        opened(tmp_path, wants_masks=False)


@pytest.mark.parametrize(
    ("blur", "message"), [(0, "one value for several separate regions"), (1.5, "soft edges")]
)
def test_masks_that_do_not_number_objects_are_refused(tmp_path, blur, message):
    def binary(x):
        return Image.fromarray(np.uint8(255) * (x > 0)).filter(ImageFilter.GaussianBlur(blur))

    rewrite(instance_folder(tmp_path, 2) / "PedMasks", binary)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)
