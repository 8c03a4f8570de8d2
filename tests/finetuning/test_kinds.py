"""Recognising the kind of task from the data."""

import pytest

from tests.samples import tiny_vit
from tests.scenes import as_voc, as_yolo, coco_folder, instance_folder, label_folder, open_objects
from vit_jax import models
from vit_jax.data.source import Address
from vit_jax.errors import UserError
from vit_jax.finetuning.kinds import recognise


def kind_of(path, head=None):
    module = models.with_head(tiny_vit(), head) if head else tiny_vit()
    return recognise(Address(str(path)), None, module)


def test_each_layout_has_its_kind(colours, tmp_path):
    coco = coco_folder(tmp_path / "coco")
    split = open_objects(str(coco), None, None, None).split("train")
    as_yolo(split, tmp_path / "yolo", "train")
    (tmp_path / "yolo" / "data.yaml").write_text("train: images/train\nnames: [a, b, c]")
    as_voc(split, tmp_path / "voc", "train")
    assert kind_of(colours) == kind_of("digits") == "classification"
    assert kind_of(label_folder(tmp_path / "maps")) == "segmentation"
    assert kind_of(tmp_path / "yolo") == kind_of(tmp_path / "voc") == "detection"
    assert kind_of(coco) == kind_of(instance_folder(tmp_path / "penn", 3)) == "instances"
    assert kind_of(coco, "detr") == "detection"


def test_classes_that_are_named_like_masks_are_still_classes(tmp_path):
    instance_folder(tmp_path / "train", 3, "bare", "masked")
    (tmp_path / "train" / "notes.json").write_text("{}")
    assert kind_of(tmp_path) == "classification"


def test_damaged_annotations_are_not_taken_for_classes(tmp_path):
    for path in (coco_folder(tmp_path) / "annotations").iterdir():
        path.write_text("{")
    with pytest.raises(UserError, match="instances_"):
        kind_of(tmp_path)


def test_data_with_several_kinds_of_annotation_needs_a_choice(tmp_path):
    split = open_objects(str(coco_folder(tmp_path / "coco")), None, None, None).split("train")
    as_voc(split, tmp_path / "voc", "train")
    (tmp_path / "voc" / "SegmentationClass").mkdir()
    with pytest.raises(UserError, match="--kind=segmentation or --kind=detection"):
        kind_of(tmp_path / "voc")
