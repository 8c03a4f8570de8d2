"""YOLO, Pascal VOC and labelling tools' COCO all give the objects that were drawn."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.samples import COLOURS
from tests.scenes import MIXED, as_voc, as_yolo, boxes_of, coco_folder, edit_json, voc_xml
from vit_jax.data.datasets import open_source
from vit_jax.data.dense import headers, masks, objects
from vit_jax.data.dense.digests import digest
from vit_jax.data.layouts.coco.coco import CocoFiles
from vit_jax.data.source import Address
from vit_jax.errors import UserError
from vit_jax.metrics.average_precision import AveragePrecision

NAMES = f"names: [{', '.join(COLOURS)}]\n"


def opened(path, **keys):
    return open_source(Address(str(path), **keys), "objects")


@pytest.fixture
def coco(tmp_path):
    return coco_folder(tmp_path / "coco", MIXED)


@pytest.fixture
def truth(coco):
    return CocoFiles(coco).split("val")


@pytest.fixture
def yolo(truth, tmp_path):
    root = as_yolo(truth, tmp_path / "yolo", "val")
    (root / "data.yaml").write_text(f"val: images/val\n{NAMES}")
    return root


@pytest.fixture
def voc(truth, tmp_path):
    return as_voc(truth, tmp_path / "VOCdevkit/VOC2007", "val")


def move(root, moves):
    for old, new in moves.items():
        (root / new).mkdir(parents=True, exist_ok=True)
        for path in (root / old).iterdir():
            path.rename(root / new / path.name)
        (root / old).rmdir()
        if (above := (root / old).parent) != root and not any(above.iterdir()):
            above.rmdir()


def turned(path):
    """Stores an image on its side, with the EXIF tag that sets it upright."""
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.open(path).rotate(90, expand=True).save(path, exif=tags)


APART = {"images/val": "valid/images", "labels/val": "valid/labels"}
BESIDE = {"images/val": "obj_valid_data", "labels/val": "obj_valid_data"}
LINES = "\r\n".join(COLOURS)


def listed(prefix):
    return "".join(f"{prefix}{n}.png\r\n\r\n" for n in range(6))


@pytest.mark.parametrize(
    ("moves", "files"),
    [
        (
            {},
            {
                "coco8.yml": "path: ../datasets/x\nval: [images/val]\ntest:\ndownload: exit()\n"
                "names:\n  2: red\n  0: blue\n  1: green\n"
            },
        ),
        (
            APART,
            {"data.yaml": f"\ufefftrain: ../train/images\nval: ../valid/images\nnc: 3\n{NAMES}"},
        ),
        (APART, {"data.yaml": f"val: C:\\sets\\mine\\valid\\images\n{NAMES}"}),
        (APART, {"data.yaml": f"val: valid\n{NAMES}"}),
        ({"labels/val": "Labels/val"}, {"Data.YAML": NAMES}),
        ({}, {"data.yaml": f"Validation: v.txt\n{NAMES}", "v.txt": listed("data/images/val/")}),
        ({}, {"labels/val/classes.txt": LINES, "labels/val/._0.txt": "\0"}),
        (APART, {"classes.txt": LINES}),
        (
            BESIDE,
            {
                "obj.data": "classes = 3\nValid = data/valid.txt\nnames = data/obj.names",
                "obj.names": LINES,
                "valid.txt": listed("data/obj_valid_data/"),
            },
        ),
        ({"images/val": "valid", "labels/val": "valid"}, {"valid/_darknet.labels": LINES}),
    ],
)
def test_yolo_in_its_usual_forms(yolo, truth, moves, files):
    (yolo / "data.yaml").unlink()
    move(yolo, moves)
    for name, text in files.items():
        (yolo / name).write_text(text, "utf-8")
    dataset = opened(yolo)
    split = dataset.split(dataset.evaluation_split())
    assert (dataset.layout, split.classes) == ("YOLO", tuple(COLOURS))
    assert boxes_of(split) == boxes_of(truth) and split.class_sizes == truth.class_sizes
    assert sum(split.class_sizes) == 8 and not split.scenes[4].objects


def test_yolo_with_no_splits_and_names_that_yaml_would_convert(yolo, truth):
    (yolo / "data.yaml").write_text("val: images/val\nnames: [no, 007, null]")
    assert opened(yolo / "data.yaml").split("val").classes == ("no", "007", "null")
    (yolo / "data.yaml").unlink()
    move(yolo, {"images/val": "images", "labels/val": "labels"})
    (yolo / "classes.txt").write_text(LINES)
    (yolo / "notes.json").write_text("{}")
    assert boxes_of(opened(yolo).split("train")) == boxes_of(truth)
    assert opened(yolo).only_file == "all"


def test_yolos_polygons_are_cocos_masks(truth, tmp_path):
    root = as_yolo(truth, tmp_path / "polygons", "val", polygons=True)
    (root / "data.yaml").write_text(NAMES)
    split = opened(root).split("val")
    assert boxes_of(split) == boxes_of(truth)
    for ours, theirs in zip(split.scenes, truth.scenes, strict=True):
        for a, b in zip(ours.objects, theirs.objects, strict=True):
            assert masks.rle_of(a, ours) == masks.rle_of(b, theirs)
            assert a["area"] == pytest.approx(b["area"])


def test_oriented_boxes_and_poses(yolo):
    def first(row, keys=""):
        (yolo / "data.yaml").write_text(NAMES + keys)
        for path in (yolo / "labels/val").iterdir():
            path.write_text(row)
        return boxes_of(opened(yolo).split("val"))[0]

    assert first("1 0.5 -0.2 0.9 0.4 0.5 1 0.1 0.4") == [("green", [6, 0, 48, 45])]
    pose = "1 0.5 0.6 0.4 0.2 0.4 0.55 0.6 0.65"
    assert first(pose, "kpt_shape: [2, 2]") == [("green", [18, 22.5, 24, 9])]
    assert first(pose, "task: segment") == [("green", [24, 9, 12, 20.25])]
    for row in (pose, "1 0.5 0.6 0.4 0.2 0.4 0.55 2 0.6 0.65 2", "1 .5 .6 .4 .2 .4 .55 1 0 0 0"):
        with pytest.raises(UserError, match="kpt_shape"):
            first(row)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels/val/5.txt", "\n3 .5 .5 .2 .2", r"Line 2 of .*5\.txt .* class is 3"),
        ("labels/val/5.txt", "0 30 20 10 10", "30 is not a fraction"),
        ("labels/val/5.txt", "0 .5 .5 .2 nan", "nan is not a fraction"),
        ("labels/val/5.txt", "0 .5 .5 .2 .2 .9", "it has 5 numbers"),
        ("labels/val/5.txt", "0 0,5 0,5 0,2 0,2", "is not numbers"),
        ("data.yaml", f"val: gone/images\n{NAMES}", "names gone/images, which is not in"),
        ("data.yaml", f"nc: 2\n{NAMES}", "nc is 2, and there are 3 names"),
        ("data.yaml", "names: {1: a, 2: b}", "numbered from 0"),
        ("data.yaml", "names: !!python/object/apply:list [[a]]", "names must be text"),
        ("data.yaml", "names: [a", "not YOLO's data.yaml"),
        ("data.yaml", "names: " + "[" * 900, "not YOLO's data.yaml"),
    ],
    ids=lambda x: x[:24],
)
def test_wrong_yolo_is_named(yolo, name, text, message):
    (yolo / name).write_text(text)
    with pytest.raises(UserError, match=message):
        opened(yolo).split("val")


def test_yolos_lost_labels_are_not_taken_for_backgrounds_in_silence(yolo):
    (yolo / "labels/val/0.txt").rename(yolo / "labels/val/zero.txt")
    with pytest.raises(UserError, match=r"labels in .*zero\.txt, and no label file for .*0\.png"):
        opened(yolo).split("val")
    (yolo / "labels").rename(yolo / "texts")
    with pytest.raises(UserError, match="No image of val has a label file"):
        opened(yolo).split("val")


def test_a_lost_split_is_not_found_in_anothers_files(yolo):
    move(yolo, {"images/val": "images", "labels/val": "labels"})
    (yolo / "data.yaml").write_text(f"val: val.txt\n{NAMES}")
    (yolo / "val.txt").write_text(listed("./val/images/"))
    with pytest.raises(UserError, match="lists images that are not there"):
        opened(yolo).split("val")


def test_a_label_file_goes_to_the_image_with_its_exact_name_first(yolo, truth):
    for old, new in {"0": "A", "4": "a", "5": "b"}.items():
        (yolo / f"images/val/{old}.png").rename(yolo / f"images/val/{new}.png")
    for old, new in {"0": "A.txt", "5": "B.TXT"}.items():
        (yolo / f"labels/val/{old}.txt").rename(yolo / f"labels/val/{new}")
    if len([*(yolo / "images/val").iterdir()]) < 6:
        pytest.skip("this file system ignores letter case")
    split = opened(yolo).split("val")
    assert boxes_of(split) == boxes_of(truth.subset("", [1, 2, 3, 0, 4, 5]))


def test_yolos_fractions_are_of_the_upright_image(yolo, truth):
    turned(yolo / "images/val/5.png")
    assert boxes_of(opened(yolo).split("val")) == boxes_of(truth)


@pytest.mark.parametrize("ending", ["jpg", "png", "webp", "tif"])
def test_a_header_gives_the_upright_size(tmp_path, ending):
    Image.new("RGB", (30, 20)).save(path := tmp_path / f"x.{ending}")
    assert headers.upright_size(path) == (20, 30)
    turned(path)
    assert headers.upright_size(path) == (20, 30)
    path.write_bytes(b"no image")
    assert headers.upright_size(path) is None


def test_voc_in_its_own_folders_and_beside_the_images(voc, truth, tmp_path):
    (voc / "ImageSets/Main/red_val.txt").write_text("val0 -1\nval1  1\n")
    (voc / "Annotations/._val0.xml").write_bytes(b"\0")
    (voc / "classes.txt").write_text(LINES)
    for path in (voc, voc.parent):
        dataset = opened(path)
        assert (dataset.layout, [*dataset.split_names]) == ("Pascal VOC", ["val"])
        assert boxes_of(dataset.split("val")) == boxes_of(truth)
    shutil.copytree(voc, voc.with_name("VOC2012"))
    with pytest.raises(UserError, match=r"VOC2007, .*VOC2012 are separate data sets"):
        opened(voc.parent)
    shutil.rmtree(voc / "ImageSets")
    assert boxes_of(opened(voc).split("train")) == boxes_of(truth)
    move(voc, {"Annotations": "valid", "JPEGImages": "valid"})
    assert boxes_of(opened(voc).split("val")) == boxes_of(truth)


def ap_of(split, detections):
    """`detections` has a class name, a box and a score for each, by the end of an image's stem."""
    scorer = AveragePrecision(split, split.category_ids, with_masks=False)
    for index, scene in enumerate(split.scenes):
        found = detections.get(Path(scene.name).stem.removeprefix("val"), [])
        found = [x for x in found if x[0] in split.classes]
        outputs = {
            "labels": np.array([split.classes.index(x[0]) for x in found], int),
            "boxes": np.reshape([[x, y, x + w, y + h] for _, (x, y, w, h), _ in found], (-1, 4)),
            "scores": np.array([x[2] for x in found]),
        }
        batch = {"index": [index], "size": [scene.size]}
        scorer.add(batch, {name: x[None] for name, x in outputs.items()}, [0])
    return scorer.metrics([scorer.totals()], split.size)


def test_a_difficult_object_is_neither_learned_nor_scored(voc):
    (voc / "ImageSets/Main/val.txt").write_text("val0")
    text = voc_xml((45, 60), [("red", (1, 1, 10, 10), False), ("red", (21, 1, 60, 40), True)])
    part = "<part><name>head</name><bndbox><xmin>2</xmin></bndbox></part>"
    (voc / "Annotations/val0.xml").write_text(text.replace("</object>", f"{part}</object>"))
    split = opened(voc).split("val")
    assert [x["bbox"] for x in objects.training_objects(split.scenes[0])] == [[0, 0, 10, 10]]
    assert dict(zip(split.classes, split.class_sizes, strict=True))["red"] == 1
    easy, hard, inside = [0, 0, 10, 10], [20, 0, 40, 40], [25, 5, 5, 5]
    for other, expected in {(): 1, (*hard,): 1, (*inside,): 0.5}.items():
        found = [("red", easy, 0.5), *[("red", other, 0.9)] * bool(other)]
        assert ap_of(split, {"0": found})["box_ap"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "it has a DOCTYPE"),
        ("<annotation><object>", "no element found"),
        ("<annotation><object><name>a</name></object></annotation>", "1 has no bndbox/xmin"),
        (voc_xml((90, 120), [("red", (9, 1, 5, 5), 0)]), "object 1 has the corners"),
        (voc_xml((120, 90), [("red", (1, 1, 5, 5), 0)]), "annotations are for 90x120"),
    ],
    ids=lambda x: x[:16],
)
def test_wrong_voc_is_named(voc, text, message):
    (voc / "Annotations/val5.xml").write_text(text)
    with pytest.raises(UserError, match=rf"val5\..*{message}"):
        opened(voc).split("val").check()


def test_coco_yolo_and_voc_give_one_ap(real_data, tmp_path):
    coco = opened(real_data("coco")).split("val")
    scenes = [
        dataclasses.replace(x, objects=[y for y in x.objects if not y["iscrowd"]])
        for x in coco.scenes
    ]
    coco, rng, detections = dataclasses.replace(coco, scenes=scenes), np.random.default_rng(0), {}
    for scene, found in zip(scenes, boxes_of(coco), strict=True):
        detections[Path(scene.name).stem] = [
            (name, box + rng.normal(0, 0.07, 4) * np.tile(box[2:], 2), rng.random())
            for name, box in found * 2
            if rng.random() < 0.7
        ]
    yolo = as_yolo(coco, tmp_path / "yolo", "val")
    (yolo / "classes.txt").write_text("\n".join(coco.classes))
    expected = ap_of(coco, detections)
    assert 0.2 < expected["box_ap"] < 0.6
    for root in (yolo, as_voc(coco, tmp_path / "voc", "val")):
        metrics = ap_of(opened(root).split("val"), detections)
        for name in ("box_ap", "box_ap50", "box_ap75"):  # COCO's ranges go by the masks' areas.
            assert metrics[name] == pytest.approx(expected[name], abs=1e-9)


def as_brush(annotation, image):
    x, y, w, h = annotation["bbox"]
    bitmap = np.zeros((image["height"], image["width"]), bool)
    bitmap[y : y + h, x : x + w] = True
    annotation.update(iscrowd=1, segmentation=masks.encode_mask(bitmap))


def test_cvats_masks_are_objects_and_cocos_crowds_are_crowds(coco):
    edit_json(coco, lambda x: as_brush(x["annotations"][0], x["images"][0]))
    assert sum(opened(coco).split("train").class_sizes) == 7
    edit_json(coco, lambda x: x["annotations"][0].update(attributes={"occluded": False}))
    split = opened(coco).split("train")
    assert sum(split.class_sizes) == 8 and len(objects.training_objects(split.scenes[0])) == 1


def test_roboflows_placeholder_is_a_class_only_for_a_model_that_has_it(coco, truth):
    def add(contents):
        for category in contents["categories"]:
            category["supercategory"] = "red"
        contents["categories"].append({"id": 0, "name": "red", "supercategory": "none"})

    edit_json(coco, add, "val2017")
    split = opened(coco).split("val")
    assert (split.classes, split.fingerprint) == (truth.classes, truth.fingerprint)
    assert split.known_as(split.classes) is split
    assert split.known_as(("red", *COLOURS)).category_ids == (0, 2, 5, 9)
    edit_json(coco, lambda x: x["annotations"][0].update(category_id=0), "val2017")
    edit_json(coco, add, "train2017")
    assert opened(coco).split("train").classes == ("red", *COLOURS)
    with pytest.raises(UserError, match=r"classes 0 \('red'\) and 9 \('red'\)"):
        opened(coco).split("val")


def test_empty_annotations_are_left_out_and_counted(coco, truth, caplog):
    def add(contents):
        for box, shape in (([0, 0, 0, 0], []), ([4, 4, 0, 9], [[]])):
            empty = {"image_id": 0, "category_id": 2, "bbox": box, "segmentation": shape}
            contents["annotations"].append(empty)

    contents = json.loads(edit_json(coco, add, "val2017").read_text())
    boxes = [(x["image_id"], x["category_id"], x["bbox"]) for x in contents["annotations"]]
    facts = [
        (n, [(label, [*map(float, box)]) for image, label, box in boxes if image == n])
        for n in range(0, 60, 10)
    ]
    assert opened(coco).split("val").fingerprint == digest(facts)  # So that a run resumes.
    assert "2 empty annotation(s)" in caplog.text
    edit_json(coco, lambda x: [x["annotations"][n].update(bbox=[]) for n in (0, -1)], "val2017")
    edit_json(coco, lambda x: x["annotations"].extend([{}, {"category_id": None}]), "val2017")
    split = opened(coco).split("val")
    assert "4 empty annotation(s)" in caplog.text
    masks.require_masks(split)
    assert boxes_of(split) == boxes_of(truth)


@pytest.mark.parametrize(
    ("file", "images", "prefix", "split"),
    [
        ("val/labels.json", "val/data", "", "val"),
        ("labels.json", "data", "", "train"),
        ("val/labels.json", "val/data", "/gone/fiftyone/data/", "val"),
        ("val/boxes.json", "val", "C:\\gone\\", "val"),
        ("annotations/instances_default.json", "images/default", "", "train"),
        ("annotations/instances_Validation.json", "images/Validation", "", "val"),
        ("result.json", "images", "images\\", "train"),
        ("result.json", "images", "../../label-studio/media/upload/1/", "train"),
    ],
)
def test_exports_of_fiftyone_cvat_and_label_studio(
    coco, truth, tmp_path, file, images, prefix, split
):
    contents = json.loads((coco / "annotations/instances_val2017.json").read_text())
    for image in contents["images"]:
        image["file_name"] = prefix + image["file_name"]
    contents["images"][4].update(width=None, height=None)
    root = tmp_path / "export"
    shutil.copytree(coco / "val2017", root / images)
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text(json.dumps(contents))
    found = opened(root).split(split)
    found.check()
    assert boxes_of(found) == boxes_of(truth) and found.scenes[4].size == MIXED[4]


def test_a_stored_size_is_refused_at_the_start_wherever_it_is(tmp_path):
    coco = coco_folder(tmp_path, ((45, 60),) * 12, (1,) * 12)
    turned(coco / "val2017/11.png")
    opened(coco).split("val").check()
    edit_json(coco, lambda x: x["images"][11].update(width=45, height=60), "val2017")
    with pytest.raises(UserError, match=r"11\.png is 60x45 pixels once its EXIF rotation"):
        opened(coco).split("val").check()


def test_a_folder_in_no_layout_is_told_the_layouts(tmp_path):
    with pytest.raises(UserError, match=r"instances_SPLIT\.json, no YOLO .* no VOC"):
        opened(tmp_path)
