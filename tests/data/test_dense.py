"""COCO's JSON, canvases, the loader and AP, with no model."""

import collections
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.samples import COLOURS
from tests.scenes import CATEGORIES, MIXED, checked_split, coco_folder, edit_json, open_objects
from vit_jax.config.settings import ImageSettings
from vit_jax.data.dense import canvas, masks, objects
from vit_jax.data.dense.loader import DenseLoader
from vit_jax.data.dense.source import Scene, evaluation_split
from vit_jax.data.layouts.coco.coco import CocoFiles
from vit_jax.errors import UserError
from vit_jax.metrics.average_precision import AveragePrecision

LIMITS = (96, 160)
PLAIN = ImageSettings(flip=False)


@pytest.fixture
def coco(tmp_path):
    return coco_folder(tmp_path / "coco", MIXED)


def object_loader(split, limits=LIMITS, **fields):
    slots = objects.slots_for(split, 100, "")
    examples = objects.Objects(limits, split.category_ids, slots, with_masks=True)
    return DenseLoader(split, limits, stretch=False, examples=examples, **fields)


@given(
    st.integers(1, 5000),
    st.integers(1, 5000),
    st.sampled_from([(800, 1333), (512, 2048), (50, 50)]),
)
def test_every_image_fits_its_canvas(height, width, limits):
    size = canvas.fit_size((height, width), limits)
    shape = canvas.canvas_for((height, width), limits)
    assert min(size) <= limits[0] and max(size) <= limits[1]
    assert all(canvas.round_up(n) <= m and m % 32 == 0 for n, m in zip(size, shape, strict=True))


def test_the_canvases_are_few_and_common_shapes_get_the_authors():
    sizes = [(height, width) for height in range(50, 900, 7) for width in range(50, 900, 11)]
    assert len(canvas.group_by_canvas(sizes, (800, 1333))) == 7
    shapes = [canvas.canvas_for(size, (800, 1333)) for size in ((480, 640), (640, 427), (612, 612))]
    assert shapes == [(800, 1088), (1216, 800), (800, 800)]


def test_boxes_and_masks_follow_their_pixels_through_the_augmentation(coco):
    split, pp = CocoFiles(coco).split("train"), ImageSettings(min_scale=0.6)
    assert (split.classes, split.category_ids) == (tuple(COLOURS), tuple(CATEGORIES))
    sizes, seen = set(), 0
    for batch in object_loader(split).training(2, pp, 0, range(12)):
        for row, slot in np.argwhere(batch.arrays["labels"] >= 0):
            image, box, label, packed, size = (
                batch.arrays[x][row] for x in ("image", "boxes", "labels", "masks", "size")
            )
            mask = np.unpackbits(packed[slot], axis=-1).astype(bool)
            ys, xs = mask.nonzero()
            np.testing.assert_allclose(
                [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], box[slot], atol=0.51
            )
            assert np.median(image[mask], axis=0).tolist() == list([*COLOURS.values()][label[slot]])
            sizes.add(min(size))
            seen += 1
    assert seen > 20 and sizes == {64, 96}


def test_training_sees_each_image_equally_and_hosts_and_restarts_agree(coco):
    split = CocoFiles(coco).split("train")
    whole = [batch.arrays for batch in object_loader(split).training(4, PLAIN, 1, range(6))]
    counts = collections.Counter(image.tobytes() for batch in whole for image in batch["image"])
    assert sorted(counts.values()) == [4] * 6
    assert [object_loader(split).never_reached(PLAIN, steps) for steps in (1, 6)] == [3, 0]
    shares = [
        object_loader(split, host=n, hosts=2).training(4, PLAIN, 1, range(3, 6)) for n in (0, 1)
    ]
    for batch, *parts in zip(whole[3:], *shares, strict=True):
        for name, array in batch.items():
            np.testing.assert_array_equal(array, np.concatenate([x.arrays[name] for x in parts]))


@pytest.mark.parametrize(("size", "devices", "hosts"), [(1, 1, 1), (2, 2, 2), (8, 4, 2)])
def test_evaluation_has_each_image_once_on_its_own_canvas(coco, size, devices, hosts):
    split, seen = CocoFiles(coco).split("val"), []
    loaders = (object_loader(split, devices=devices, host=n, hosts=hosts) for n in range(hosts))
    for shares in zip(*(loader.evaluation(size) for loader in loaders), strict=True):
        (shape,) = {share.arrays["image"].shape for share in shares}
        assert shape[0] * hosts % devices == 0
        seen += [(n, shape[1:3]) for x in shares for n in x.arrays["index"][x.arrays["mask"]]]
    assert sorted(seen) == [(n, canvas.canvas_for(size, LIMITS)) for n, size in enumerate(MIXED)]


def score_of_the_truth(split, limits, folder=None):
    """Training's targets, sent back as a detector's outputs."""
    scorer = AveragePrecision(split, split.category_ids, with_masks=True, folder=folder)
    examples, rng = object_loader(split, limits).examples, np.random.default_rng(0)
    for batch in object_loader(split, limits).evaluation(1):
        scene, shape = split.scenes[batch.arrays["index"][0]], batch.arrays["image"].shape[1:3]
        truth = examples.draw(scene, scene.pixels(), shape, PLAIN, rng)
        count = len(truth["labels"])
        outputs = {"boxes": truth["boxes"], "labels": truth["labels"], "scores": np.ones(count)}
        outputs["mask_probabilities"] = np.ones((count, 28, 28))
        scorer.add(batch.arrays, {name: x[None] for name, x in outputs.items()}, [0])
    return scorer.metrics([json.loads(json.dumps(scorer.totals()))], split.size)


def test_the_truth_scores_one_and_the_files_are_pycocotools(coco, tmp_path):
    path = edit_json(
        coco, lambda x: [y.update(id=y["id"] + 1) for y in x["annotations"]], "val2017"
    )
    metrics = score_of_the_truth(CocoFiles(coco).split("val"), LIMITS, tmp_path)
    assert (metrics["box_ap"], metrics["mask_ap"]) == pytest.approx((1, 1))
    assert "box_ap_large" not in metrics
    for kind, name in {"bbox": "coco_boxes.json", "segm": "coco_masks.json"}.items():
        evaluation = COCOeval(COCO(path), COCO(path).loadRes(str(tmp_path / name)), kind)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        assert evaluation.stats[0] == pytest.approx(1)


def test_the_truth_of_real_coco_scores_one(real_data):
    metrics = score_of_the_truth(CocoFiles(real_data("coco")).split("val"), (192, 320))
    assert metrics["box_ap"] == pytest.approx(1)
    assert 0.05 < metrics["mask_ap"] < 0.5  # Each mask is its whole box.


def test_no_detections_score_zero(coco):
    scorer = AveragePrecision(CocoFiles(coco).split("val"), (2, 5, 9), with_masks=True)
    metrics = scorer.metrics([[(index, []) for index in range(6)]], 6)
    assert metrics["box_ap"] == metrics["mask_ap"] == 0


def test_the_three_forms_of_a_mask_agree(coco):
    scene = CocoFiles(coco).split("train").scenes[0]
    (annotation,) = scene.objects
    bitmap = masks.decode_mask(masks.rle_of(annotation, scene))
    assert bitmap.sum() == annotation["area"]
    edges = np.flatnonzero(np.diff(bitmap.ravel("F"), prepend=0, append=2))
    runs = {"size": list(scene.size), "counts": np.diff(edges, prepend=0).tolist()}
    for shape in (runs, masks.encode_mask(bitmap), [[1, 1, 9, 9], *annotation["segmentation"]]):
        rle = masks.rle_of(annotation | {"segmentation": shape}, scene)
        np.testing.assert_array_equal(masks.decode_mask(rle), bitmap)
    with pytest.raises(UserError, match=r"annotation 0, in .*0\.png.*its size"):
        masks.rle_of(annotation | {"segmentation": runs | {"size": [3, 3]}}, scene)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([[1, 1], [9, 1], [9, 9]], "no polygon of the form"),
        ([[[1, 1], [9, 1], [9, 9]]], "must have the form"),
        ([1, 1, 9, 1, 9, 9], "must have the form"),
        ([{"size": [45, 60], "counts": [2700]}], "must have the form"),
        ([[1, 1, 9, 1, 9, float("nan")]], "far outside"),
        ({"size": [45, 60], "counts": "a0b1"}, "do not add up"),
        ({"size": [45, 60], "counts": [2701, -1]}, "do not add up"),
    ],
)
def test_a_malformed_mask_is_refused_at_the_start(coco, shape, message):
    edit_json(coco, lambda x: x["annotations"][0].update(segmentation=shape))
    with pytest.raises(UserError, match=f"annotation 0, in .*{message}"):
        masks.require_masks(CocoFiles(coco).split("train"))


@given(st.integers(0, 99), st.floats(0, 1))
def test_any_run_lengths_that_pycocotools_writes_are_accepted(seed, share):
    bitmap = np.random.default_rng(seed).random((45, 60)) < share**4
    scene = Scene("x", bitmap.shape, bytes)
    assert masks.rle_of({"segmentation": masks.encode_mask(bitmap)}, scene) == masks.encode_mask(
        bitmap
    )


def test_crowds_and_empty_images_are_left_out_of_training_and_many_objects_are_refused(coco):
    edit_json(coco, lambda x: x["annotations"][0].update(iscrowd=1))
    split = CocoFiles(coco).split("train")
    assert [objects.for_training(split, keep_empty=x).size for x in (False, True)] == [4, 6]
    with pytest.raises(UserError, match=r"may have 1 objects, but .*1\.png has 2"):
        objects.slots_for(split, 1, "it")


def test_other_layouts_and_paths(coco, tmp_path):
    expected = CocoFiles(coco).split("val").fingerprint
    exported = shutil.copytree(coco / "val2017", tmp_path / "exported" / "Valid")
    text = (coco / "annotations/instances_val2017.json").read_text()
    (exported / "_annotations.coco.JSON").write_text(text, "utf-8-sig")
    (coco / "annotations/captions_val2017.json").write_text("{}")
    (coco / "annotations/._instances_val2017.json").write_text("")
    for dataset in (CocoFiles(exported.parent), CocoFiles(coco)):
        assert dataset.split(evaluation_split(dataset)).fingerprint == expected
    (alone := tmp_path / "mine.json").write_text(text)
    assert CocoFiles(alone, str(exported)).split("train").fingerprint == expected
    assert CocoFiles(coco, str(exported)).split(str(alone)).fingerprint == expected
    assert CocoFiles(coco).split("train[:2]+val[:50%]").size == 5
    edit_json(
        coco, lambda x: [y.update(category_id=str(y["category_id"])) for y in x["annotations"]]
    )
    apart = shutil.copytree(coco / "annotations", tmp_path / "apart" / "annotations").parent
    assert CocoFiles(apart, str(coco)).split("train").fingerprint == (
        CocoFiles(coco).split("train").fingerprint
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["images"][1].update(file_name="gone.jpg"), "not in .*: gone.jpg"),
        (lambda x: x["images"][1].update(width=9), r"1\.png is 45x60 pixels, but .* 9x60"),
        (lambda x: x["images"][1].update(id=0), "images, each with an id of its own"),
        (lambda x: x["annotations"][2].update(category_id=3), "annotation 2 has the category_id 3"),
        (lambda x: x["annotations"][2].update(image_id=1), "annotation 2 has the image_id 1"),
        (lambda x: x["annotations"][2].update(bbox=[1, 1, -4, 4]), "annotation 2 has the bbox"),
        (lambda x: x.pop("categories"), "'categories' is missing"),
    ],
)
def test_wrong_annotations_are_named(coco, change, message):
    edit_json(coco, change)
    with pytest.raises(UserError, match=message):
        checked_split(CocoFiles(coco), "train")


def test_an_unreadable_image_is_masked_out(coco):
    (coco / "val2017/2.png").write_bytes(b"no image")
    batches = list(object_loader(CocoFiles(coco).split("val"), devices=2).evaluation(2))
    assert sum(batch.arrays["mask"].sum() for batch in batches) == 5
    (message,) = (message for batch in batches for message in batch.unreadable)
    assert "2.png" in message


def test_coco_from_tfds(coco, tmp_path):
    from tests.tfds_builder import prepare_coco

    native = CocoFiles(coco).split("val")
    dataset = open_objects(str(prepare_coco(tmp_path / "tfds", native)), None, None, None)
    split = checked_split(dataset, evaluation_split(dataset))
    assert (len(split.classes), split.category_ids[10:12], split.category_ids[-1]) == (
        80,
        (11, 13),
        90,
    )
    for ours, theirs in zip(
        sorted(split.scenes, key=lambda x: x.image_id), native.scenes, strict=True
    ):
        np.testing.assert_array_equal(ours.pixels(), theirs.pixels())
        for a, b in zip(ours.objects, theirs.objects, strict=True):
            assert (a["category_id"], a["bbox"]) == (
                b["category_id"],
                pytest.approx(b["bbox"], abs=1e-4),
            )
    with pytest.raises(UserError, match="TFDS's COCO has no masks"):
        masks.require_masks(split)


def test_other_files_with_the_images_names_are_never_read_in_their_place(tmp_path):
    root = coco_folder(tmp_path)
    for folder in ("annotations/val2017", "images"):
        (root / folder).mkdir()
        for path in (root / "val2017").iterdir():
            Image.new("L", (60, 45)).save(root / folder / path.name)
    with pytest.raises(UserError, match=r"Both .*val2017 and .*images .*image_folder"):
        CocoFiles(root).split("val")
    assert CocoFiles(root, root / "val2017").split("val").scenes[0].pixels().any()
    shutil.rmtree(root / "images")
    assert CocoFiles(root).split("val").scenes[0].pixels().any()
