"""Every field that changes what COCO, YOLO or VOC annotations mean is honoured or refused."""

import json
import logging
import shutil
import unicodedata

import numpy as np
import pytest

from tests.scenes import MIXED, as_voc, as_yolo, boxes_of, coco_folder, edit_json, voc_xml
from vit_jax.data.datasets import open_source
from vit_jax.data.dense import masks, objects
from vit_jax.data.dense.source import Scene, Scenes
from vit_jax.data.source import Address
from vit_jax.errors import UserError
from vit_jax.metrics.average_precision import AveragePrecision
from vit_jax.tasks.start import Data
from vit_jax.training.logging import data_summary


def val_of(path):
    return open_source(Address(str(path)), "objects").split("val")


def edit(coco, change):
    return edit_json(coco, change, "val2017")


def first_object(coco, **fields):
    """Changes the one object of the first image, which is 60x45, and reads it."""
    edit(coco, lambda x: x["annotations"][0].update(fields))
    return val_of(coco).scenes[0].objects[0]


@pytest.fixture
def coco(tmp_path):
    return coco_folder(tmp_path / "coco", MIXED)


@pytest.fixture
def truth(coco):
    return val_of(coco)


@pytest.fixture
def yolo(truth, tmp_path):
    root = as_yolo(truth, tmp_path / "yolo", "val")
    (root / "data.yaml").write_text(f"val: images/val\nnames: [{', '.join(truth.classes)}]\n")
    return root


@pytest.fixture
def voc(truth, tmp_path):
    return as_voc(truth, tmp_path / "voc", "val")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"attributes": {"rotation": 90.0}}, [25, 10, 10, 20]),
        ({"attributes": {"rotation": "-270"}}, [25, 10, 10, 20]),
        ({"attributes": {"rotation": 0}}, [20, 15, 20, 10]),
        ({"rotation": 30}, [18.84, 10.67, 22.32, 18.66]),
        ({"rotation": 90, "bbox": [0, 0, 20, 10]}, [5, 0, 10, 15]),
        ({"rotation": 90, "segmentation": [[25, 10, 35, 10, 35, 30, 25, 30]]}, [25, 10, 10, 20]),
    ],
)
def test_a_rotated_box_becomes_the_box_around_it(coco, fields, expected):
    found = first_object(coco, **{"bbox": [20, 15, 20, 10], "segmentation": []} | fields)
    assert found["bbox"] == pytest.approx(expected, abs=0.01)


def test_the_outline_of_a_rotated_box_turns_clockwise_with_it(coco):
    outline = [[20, 15, 40, 15, 40, 25, 20, 25]]
    found = first_object(coco, bbox=[20, 15, 20, 10], segmentation=outline, rotation=90)
    assert found["segmentation"] == [[35, 10, 35, 30, 25, 30, 25, 10]]


FORMS = {
    "corners": lambda x, y, w, h: [x, y, x + w, y + h],
    "rows first": lambda x, y, w, h: [y, x, y + h, x + w],
    "centres": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h],
    "fractions": lambda *box: [n / 120 for n in box],
}


@pytest.mark.parametrize(
    ("form", "dropped", "message"),
    [
        ("corners", ["segmentation"], "area shows that it holds two corners"),
        ("corners", ["area"], "mask shows that it holds two corners"),
        ("corners", ["area", "segmentation"], "would fit as two corners"),
        ("rows first", ["segmentation"], "two corners"),
        ("rows first", ["area"], "masks lie outside their boxes"),
        ("centres", [], "mask shows that it holds a centre"),
        ("centres", ["segmentation"], "would fit as a centre"),
        ("fractions", ["area", "segmentation"], "fractions"),
    ],
)
def test_other_forms_of_box_are_refused(coco, form, dropped, message):
    def change(contents):
        for annotation in contents["annotations"]:
            annotation["bbox"] = FORMS[form](*annotation["bbox"])
            for key in dropped:
                del annotation[key]

    edit(coco, change)
    with pytest.raises(UserError, match=message):
        val_of(coco)


def test_a_box_may_cross_the_edge_of_its_image(coco):
    edit(coco, lambda x: [y.pop("segmentation") for y in x["annotations"]])
    assert first_object(coco, bbox=[50, 30, 30, 30], area=900)["bbox"] == [50, 30, 30, 30]


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("categories", {"name": None}, "category 2 has the name None"),
        ("categories", {"name": " "}, "category 2 has the name ' '"),
        ("categories", {"name": float("nan")}, "category 2 has the name nan"),
        ("categories", {"name": "RED"}, "have the same name"),
        ("images", {"file_name": "./1.png"}, r"lists 1\.png twice, with the ids 0 and 10"),
        ("images", {"not_exhaustive_category_ids": [2]}, "LVIS"),
        ("annotations", {"bbox_mode": 0}, "bbox_mode 0"),
        ("annotations", {"rotation": "left"}, "rotation 'left'"),
        ("annotations", {"bbox": [], "segmentation": [], "keypoints": [3, 3, 2]}, "keypoints"),
    ],
)
def test_what_coco_leaves_unclear_is_refused(coco, kind, fields, message):
    edit(coco, lambda x: x[kind][0].update(fields))
    with pytest.raises(UserError, match=message):
        val_of(coco)


def test_cocos_flags_and_areas(coco):
    assert first_object(coco, area=-1, ignore=0, bbox_mode=1)["area"] == 40 * 22
    assert first_object(coco, ignore=1)["difficult"]
    assert not objects.training_objects(val_of(coco).scenes[0])
    assert first_object(coco, ignore=0, attributes={"is_crowd": "true"})["iscrowd"]
    first_object(coco, segmentation=[[0.1, 0.1, 0.9, 0.1, 0.9, 0.9]])
    with pytest.raises(UserError, match="polygons are in fractions"):
        masks.require_masks(val_of(coco))


def test_an_image_with_no_objects_may_be_listed_twice(coco, truth):
    edit(coco, lambda x: x["images"].append(x["images"][4] | {"id": 99}))
    assert boxes_of(val_of(coco)) == [*boxes_of(truth), []]


def test_unused_categories_may_share_a_name(coco, truth):
    edit(coco, lambda x: x["categories"].extend({"id": n, "name": "N/A"} for n in (20, 21)))
    assert boxes_of(val_of(coco)) == boxes_of(truth)


@pytest.mark.parametrize("name", ["labels_val2017.json", "labels_val.json", "val2017.json"])
def test_other_json_files_beside_cocos_are_passed_over(coco, truth, name):
    for folder in (coco, coco / "annotations"):
        (folder / name).write_text('{"0.png": "red"}')
    assert boxes_of(val_of(coco)) == boxes_of(truth)


def test_two_coco_files_with_equal_claims_to_a_split_are_refused(coco):
    shutil.copy(coco / "annotations/instances_val2017.json", coco / "val2017.json")
    with pytest.raises(UserError, match="could be the split val2017"):
        val_of(coco)


def test_the_table_of_classes_goes_by_name(coco, truth, caplog):
    def renumber(contents):
        for entry in contents["categories"]:
            entry["id"] %= 5
        for entry in contents["annotations"]:
            entry["category_id"] %= 5

    edit(coco, renumber)
    assert val_of(coco).class_sizes != truth.class_sizes
    with caplog.at_level(logging.INFO, "vit_jax"):
        data_summary.log_data("x", Data.of(None, truth.classes, truth, val_of(coco)))
    rows = [line.split() for line in caplog.text.splitlines()]
    for name, count in zip(truth.classes, truth.class_sizes, strict=True):
        assert [name, str(count), str(count)] in rows


def test_repeated_objects_are_left_out_and_counted(coco, yolo, voc, truth, caplog):
    edit(coco, lambda x: x["annotations"].extend(json.loads(json.dumps(x["annotations"]))))
    for path in (yolo / "labels/val").iterdir():
        path.write_text(path.read_text() * 2)
    for path in (voc / "Annotations").iterdir():
        text = path.read_text()
        path.write_text(text.removesuffix("</annotation>") + text.partition("</size>")[2])
    for root in (coco, yolo, voc):
        caplog.clear()
        assert boxes_of(val_of(root)) == boxes_of(truth)
        assert "8 repeated annotation(s)" in caplog.text


def test_yolo_labels_under_whole_names_and_beside_images(yolo, truth):
    labels = yolo / "labels/val"
    (labels / "0.txt").rename(labels / "0.png.txt")
    (labels / "1.txt").rename(labels / "1.PNG.TXT")
    (labels / "2.txt").rename(yolo / "images/val/2.txt")
    (labels / "notes.txt").write_text("Checked twice.")
    assert boxes_of(val_of(yolo)) == boxes_of(truth)
    (labels / "0.txt").touch()
    with pytest.raises(UserError, match=r"are both for .*0\.png"):
        val_of(yolo)


def test_a_yolo_label_without_an_image_matters_only_if_an_image_lacks_one(yolo, truth):
    (yolo / "labels/val/more").mkdir()
    shutil.copy(yolo / "labels/val/0.txt", yolo / "labels/val/more/4.txt")
    with pytest.raises(UserError, match=r"no image for the labels in .*more/4\.txt"):
        val_of(yolo)
    (yolo / "labels/val/4.txt").touch()
    assert boxes_of(val_of(yolo)) == boxes_of(truth)


def test_a_yolo_list_may_have_comments_and_take_part_of_a_folder(yolo, truth):
    (yolo / "data.yaml").write_text(f"val: v.txt\nchannels: 1\nnames: {list(truth.classes)}")
    (yolo / "v.txt").write_text("# Two images\n./images/val/0.png\n./images/val/4.png")
    assert boxes_of(val_of(yolo)) == boxes_of(truth.subset("", [0, 4]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.yaml": "channels: 10\nnames: [a, b, c]"}, "10 bands"),
        ({"data.yaml": "names: [nut, bolt, Nut]"}, "have the same name"),
        ({"obj.data": "classes = 3\nnames = a.names", "a.names": "x\na\nb\nc"}, "names 4"),
    ],
)
def test_what_yolo_leaves_unclear_is_refused(yolo, files, message):
    (yolo / "data.yaml").unlink()
    for name, text in files.items():
        (yolo / name).write_text(text)
    with pytest.raises(UserError, match=message):
        val_of(yolo)


def test_vocs_spellings_of_a_name_are_one_class(voc):
    names = ["red nut", "Red Nut", "red nut", "red  nut", "écrou", "écrou", "A", "a"]
    names.append(unicodedata.normalize("NFD", "écrou"))
    text = voc_xml((45, 60), [(name, (n + 1, 1, 30, 30), 0) for n, name in enumerate(names)])
    (voc / "Annotations/val0.xml").write_text(text, "utf-8")
    sizes = dict(zip(val_of(voc).classes, val_of(voc).class_sizes, strict=True))
    assert sizes.keys() == {"red nut", "écrou", "A", "a", "red", "green", "blue"}
    assert (sizes["red nut"], sizes["écrou"]) == (4, 3)


def rewrite(voc, *replacements):
    text = voc_xml((45, 60), [("red", (21, 16, 40, 25), 0)])
    for old, new in replacements:
        text = text.replace(old, new)
    (voc / "Annotations/val0.xml").write_text(text)
    return val_of(voc).scenes[0].objects


def test_vocs_objects_at_any_depth_and_with_cvats_attributes(voc):
    def attribute(name, value):
        inner = f"<attribute><name>{name}</name><value>{value}</value></attribute>"
        return "</object>", f"<attributes>{inner}</attributes></object>"

    for replacements in (
        [("<object>", "<objects><object>"), ("</object>", "</object></objects>")],
        [("object>", "Object>"), ("<annotation>", '<annotation xmlns="urn:voc">')],
        [attribute("rotation", "0.0")],
    ):
        assert [x["bbox"] for x in rewrite(voc, *replacements)] == [[20, 15, 20, 10]]
    assert rewrite(voc, attribute("rotation", "90.0"))[0]["bbox"] == [25, 10, 10, 20]
    assert rewrite(voc, attribute("is_crowd", "True"))[0]["iscrowd"]


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ([("object>", "item>")], "in an <object> of its own"),
        ([("</bndbox>", "</bndbox><bndbox/>")], "in an <object> of its own"),
        ([(f">{n}<", f">0.{n}<") for n in (21, 16, 40, 25)], "must be in pixels"),
    ],
)
def test_voc_boxes_that_would_be_lost_are_refused(voc, replacements, message):
    with pytest.raises(UserError, match=message):
        rewrite(voc, *replacements)


def test_a_voc_list_may_have_comments(voc, truth):
    for folder, ending in (("Annotations", "xml"), ("JPEGImages", "png")):
        (voc / folder / f"val2.{ending}").rename(voc / folder / f"#2.{ending}")
    lines = "# Made by hand, v1.2\nval0\n#val3\nval1.png  # Blurred.\n#2\nval0.png\n"
    (voc / "ImageSets/Main/val.txt").write_text(lines)
    (voc / "ImageSets/Main/val_red.txt").write_text("# Flags\nval0 1\n")
    assert boxes_of(val_of(voc)) == boxes_of(truth)[:3]
    assert [*open_source(Address(str(voc)), "objects").split_names] == ["val"]


def test_a_perfect_model_scores_one_on_more_than_100_objects_of_a_class():
    corners = np.array([[4 * n, 0, 4 * n + 3, 3] for n in range(150)], float)
    found = [{"category_id": 1, "bbox": [x[0], 0, 3, 3], "area": 9, "iscrowd": 0} for x in corners]
    split = Scenes("x", [Scene("x", (8, 600), bytes, objects=found)], ("nut",), "", (1,))
    scorer = AveragePrecision(split, [1], with_masks=False)
    outputs = {"boxes": corners, "labels": np.zeros(150, int), "scores": np.ones(150)}
    scorer.add({"index": [0], "size": [(8, 600)]}, {k: x[None] for k, x in outputs.items()}, [0])
    assert scorer.metrics([scorer.totals()], 1)["box_ap"] == pytest.approx(1)


def test_the_six_figures_are_pycocotools(coco, tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    path = edit(coco, lambda x: [y.update(id=y["id"] + 1) for y in x["annotations"]])
    split, rng = val_of(coco), np.random.default_rng(0)
    scorer = AveragePrecision(split, split.category_ids, with_masks=False, folder=tmp_path)
    for index, scene in enumerate(split.scenes):
        found = [*scene.objects] * 2
        corners = np.reshape([FORMS["corners"](*x["bbox"]) for x in found], (-1, 4))
        outputs = {"boxes": corners + rng.normal(0, 3, corners.shape)}
        outputs["labels"] = np.array([split.category_ids.index(x["category_id"]) for x in found])
        outputs["scores"] = rng.random(len(found))
        batch = {"index": [index], "size": [scene.size]}
        scorer.add(batch, {name: x[None] for name, x in outputs.items()}, [0])
    ours = scorer.metrics([scorer.totals()], split.size)
    theirs = COCOeval(COCO(path), COCO(path).loadRes(str(tmp_path / "coco_boxes.json")), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert [*ours.values()] == pytest.approx([x for x in theirs.stats[:6] if x >= 0], abs=1e-12)
    assert len({*ours.values()}) == 5
