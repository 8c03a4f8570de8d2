"""A dense split's `label_fingerprint` follows its annotations, and nothing else."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

from tests.scenes import coco_folder, edit_json, label_folder
from vit_jax.data.dense import masks
from vit_jax.data.dense.source import Scene, Scenes
from vit_jax.data.layouts.coco.coco import CocoFiles
from vit_jax.data.layouts.label_maps.label_maps import LabelMaps


def of_maps(root, spec="train"):
    return LabelMaps(root, 4, 255).split(spec).label_fingerprint


def test_one_changed_pixel_changes_the_splits_that_hold_it(tmp_path):
    root = label_folder(tmp_path / "maps")
    split, specs = LabelMaps(root, 4, 255).split("train"), ("train", "train[:3]", "train[3:]")
    before = [of_maps(root, spec) for spec in specs]
    assert split.subset("part", [3, 4, 5]).label_fingerprint == before[2]
    labels = np.array(Image.open(path := root / "annotations/training/1.png"))
    labels[-1, -1] = 0
    Image.fromarray(labels).save(path)
    assert [of_maps(root, spec) in before for spec in specs] == [False, False, True]
    assert LabelMaps(root, 4, 255).split("train").fingerprint == split.fingerprint


def test_moving_maps_or_saving_them_in_another_form_changes_nothing(tmp_path):
    before = of_maps(label_folder(tmp_path / "maps"))
    root = (tmp_path / "maps").rename(tmp_path / "moved")
    for number, mode in enumerate(("RGB", "I;16", "P", "LA")):
        path = root / f"annotations/training/{number}.png"
        Image.open(path).convert(mode).save(path, compress_level=1)
    assert of_maps(root) == before


def test_maps_that_a_user_supplies_are_read_for_it(tmp_path):
    split = LabelMaps(label_folder(tmp_path), 4, 255).split("train")
    scenes = [Scene("x", x.size, bytes, read_labels=x.read_labels) for x in split.scenes]
    own = Scenes("own", scenes, split.classes, "constant")
    assert own.label_fingerprint == split.label_fingerprint
    swapped = Scene("x", scenes[0].size, bytes, read_labels=lambda: 3 - scenes[0].read_labels())
    for change in ({"scenes": [swapped, *scenes[1:]]}, {"classes": tuple("abcd")}):
        assert dataclasses.replace(own, **change).label_fingerprint != own.label_fingerprint


@pytest.mark.parametrize(
    "change",
    [
        {"iscrowd": 1},
        {"category_id": 2},
        {"bbox": [1, 1, 40, 22]},
        {"segmentation": [[1, 1, 9, 1, 9, 9]]},
        {"segmentation": {"size": [45, 60], "counts": [100, 50, 2550]}},
        {"segmentation": "malformed"},
    ],
)
def test_every_field_of_an_object_counts(tmp_path, change):
    before = CocoFiles(coco_folder(tmp_path / "coco")).split("train").label_fingerprint
    root = (tmp_path / "coco").rename(tmp_path / "moved")
    assert CocoFiles(root).split("train").label_fingerprint == before
    edit_json(root, lambda x: x["annotations"][0].update(change))
    assert CocoFiles(root).split("train").label_fingerprint != before


def test_run_lengths_as_numbers_and_as_text_are_one_mask():
    def digest(shape, **fields):
        found = {"category_id": 1, "bbox": [0, 0, 1, 2], "iscrowd": 0, "segmentation": shape}
        return Scene("x", (2, 2), bytes, objects=[found | fields]).label_digest()

    as_text = masks.encode_mask(np.array([[0, 1], [0, 1]]))
    assert digest(as_text) == digest({"size": [2, 2], "counts": [2, 2]})
    assert digest(as_text) != digest({"size": [2, 2], "counts": [1, 3]})
    assert digest(as_text) != digest(as_text, difficult=True)
