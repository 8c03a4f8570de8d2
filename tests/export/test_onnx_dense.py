"""Dense models in onnxruntime."""

import dataclasses
import json
import re

import numpy as np
import pytest
from PIL import Image
from scipy.optimize import linear_sum_assignment

from tests.paths import ROOT
from tests.samples import LABELS, random_images, random_params, tiny_pvt, tiny_resnet, tiny_vit
from tests.scenes import TINY_HEADS, scene
from vit_jax import Model, models
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.config.preprocessing import PVT_AUTHORS
from vit_jax.data.dense import restore
from vit_jax.errors import UserError
from vit_jax.export.onnx import agreement
from vit_jax.models.params.tree import flatten, nest
from vit_jax.weights.weights import Weights

CANVAS = (128, 192)  # Large enough for regions on two levels.
SIZES = np.array([CANVAS, (97, 130), (128, 64)], np.int32)
CASES = {
    "retinanet": (tiny_pvt("pvt_v2_b0"), {"max_detections": 30, "candidates_per_level": 50}),
    "mask_rcnn": (tiny_resnet(), {"max_detections": 30, "test_proposals": 100}),
    "detr": (tiny_pvt("pvt_tiny"), {}),
    "semantic_fpn": (tiny_vit(num_layers=1, patch_size=14), {}),
}


def dense_model(head, **fields):
    """Its random weights keep their inputs' scale, so that scores differ and boxes overlap."""
    backbone, own = CASES[head]
    fields = TINY_HEADS[head] | own | {"num_classes": 3} | fields
    module = models.with_fields(models.with_head(backbone, head), **fields)
    params = flatten(random_params(module))
    for name, x in params.items():
        if name.endswith("kernel"):
            params[name] = x * np.float32(4 / np.sqrt(x.size / x.shape[-1]))
        params[name] = params[name] + np.float32(name.endswith("scale"))
        params[name] *= np.float32(0.1 if name.endswith(("bias", "boxes/kernel")) else 1)
    return Model(Weights(module, nest(params), PVT_AUTHORS.for_whole_images(CANVAS), LABELS))


@pytest.fixture(scope="module")
def onnxruntime():
    pytest.importorskip("jax2onnx", reason="`make test-install` runs this with the onnx extra")
    return pytest.importorskip("onnxruntime")


def padded_images():
    images = random_images(len(SIZES), *CANVAS)
    for image, (height, width) in zip(images, SIZES, strict=True):
        image[height:], image[:, width:] = 0, 0
    return images


def run(session, images, sizes):
    names = [x.name for x in session.get_outputs()]
    return dict(zip(names, session.run(None, {"images": images, "sizes": sizes}), strict=True))


def partners(given, wanted):
    """For each wanted object, the row of its own given one."""
    gaps = abs(wanted["boxes"][:, None] - given["boxes"]).max(axis=-1)
    gaps += abs(wanted["scores"][:, None] - given["scores"]) * 100
    return linear_sum_assignment(gaps + 1e3 * (wanted["labels"][:, None] != given["labels"]))[1]


@pytest.fixture
def photo(tmp_path, monkeypatch):
    """It has the canvas's shape, and is in the current folder."""
    monkeypatch.chdir(tmp_path)
    pixels = scene(np.random.default_rng(0), (200, 300), 3)[0] // 2
    pixels += np.random.default_rng(0).integers(0, 120, pixels.shape, np.uint8)
    Image.fromarray(pixels).save("photo.jpg")
    return "photo.jpg"


def as_the_manual_does(last):
    manual = (ROOT / "docs" / "export.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", manual.partition("### Dense")[2], re.DOTALL)
    exec(blocks[0] + blocks[last], names := {})
    return names


@pytest.mark.parametrize("head", ["retinanet", "mask_rcnn", "detr"])
def test_onnxruntime_gives_our_boxes(onnxruntime, tmp_path, photo, head):
    model, images = dense_model(head), padded_images()
    if head != "detr":  # A threshold that leaves some spare rows.
        scores = [x["score"] for x in model.predict(photo, min_score=0)[0]["detections"]]
        model = dense_model(head, score_threshold=(scores[19] + scores[20]) / 2)
    (told,) = model.export(tmp_path / "model.onnx", "onnx")
    assert "one canvas, 128x192" in told
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found, expected = run(session, images, SIZES), model.detect(images, SIZES)
    assert len(expected[0]["boxes"]) >= 5
    for row, wanted in enumerate(expected):
        given = restore.on_canvas({x: y[row] for x, y in found.items()}, SIZES[row], CANVAS)
        assert given.keys() == wanted.keys()
        np.testing.assert_allclose(given["scores"], wanted["scores"], 0, 1e-4)
        order = partners(given, wanted)  # Equal scores may come in either order.
        given = {name: x[order] for name, x in given.items()}
        np.testing.assert_array_equal(given["labels"], wanted["labels"])
        np.testing.assert_allclose(given["boxes"], wanted["boxes"], 0, 1e-2)
        for name in wanted.keys() & {"scores", "mask_probabilities"}:
            np.testing.assert_allclose(given[name], wanted[name], 0, 1e-4)
    assert {x.dtype.name for x in found.values()} == {"float32", "int32"}
    spare = found["labels"] < 0
    assert not found["boxes"][spare].any() and not found["scores"][spare].any()
    assert np.isnan(run(session, images[:1] * np.nan, SIZES[:1])["scores"]).all()

    theirs = as_the_manual_does(1)
    ours = model.predict(photo, min_score=0)[0]["detections"]
    assert len(ours) == (5 if head == "detr" else 20)
    assert theirs["names"] == [x["label"] for x in ours]
    np.testing.assert_allclose(theirs["boxes"], [x["box"] for x in ours], 0, 1e-2)


def test_onnxruntime_gives_our_label_maps(onnxruntime, command, tmp_path, photo):
    model, images = dense_model("semantic_fpn"), padded_images()
    usual = model(images[:1]).mean(axis=(0, 1, 2))  # Without this, one class wins everywhere.
    model.variables["params"]["head"]["classes"]["bias"] -= usual
    model.export(tmp_path / "model.onnx", "onnx")
    found = run(onnxruntime.InferenceSession(tmp_path / "model.onnx"), images, SIZES)
    assert np.mean(found["label_map"][0] == np.argmax(model(images[:1])[0], -1)) > 0.9999
    padded, whole = found["label_map"][1], np.argmax(model(images[1:2])[0], -1)
    assert (padded >= 0).sum() == 97 * 130
    assert np.mean(padded[:97, :130] == whole[:97, :130]) > 0.9999

    theirs = as_the_manual_does(2)["label_map"]
    ours = model.predict(photo)[0]["label_map"]
    assert np.bincount(ours.ravel()).max() < 0.99 * ours.size
    assert np.mean(theirs == ours) > 0.9999

    SavedRun(tmp_path / "run").save(1, model.to_weights(), {"none": np.zeros(1)}, {})
    flags = ["export", "--model=run", "--format=onnx", "--out=tall.onnx"]
    assert "HEIGHTxWIDTH" in command(*flags, "--image_size=0x9").refusal()
    assert command(*flags, "--image_size=90x64").status == 0
    session = onnxruntime.InferenceSession("tall.onnx")
    assert [x.shape for x in session.get_inputs()] == [["batch", 96, 64, 3], ["batch", 2]]
    metadata = {x: json.loads(y) for x, y in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["canvas"], metadata["predicts"]) == ([96, 64], "pixels")


def test_an_onnx_graph_with_other_boxes_is_not_written(onnxruntime, tmp_path, monkeypatch):
    from vit_jax.export.onnx import operators

    def nms(*arguments):
        boxes, scores, labels = operators.nms(*arguments)
        return boxes + 1, scores, labels

    monkeypatch.setattr(operators, "DETECTION", (*operators.DETECTION, nms))
    weights = dense_model("retinanet", score_threshold=0.999999).to_weights()
    small = weights.preprocessing.for_whole_images((64, 64))
    with pytest.raises(UserError, match="only 0 of"):
        Model(dataclasses.replace(weights, preprocessing=small)).export(tmp_path / "a", "onnx")
    assert not [*tmp_path.iterdir()]


def test_only_what_a_tie_decided_may_differ():
    def objects(*corners):
        boxes = np.float32(corners)[:, None] + [0, 0, 9, 9]
        return {"boxes": boxes, "scores": np.full(3, 0.5), "labels": np.zeros(3, int)}

    expected, perturbed = objects(1, 20, 40), objects(20, 1, 60)
    agreement.require_same_objects(objects(80, 20, 1), expected, perturbed)
    with pytest.raises(UserError, match="only 1 of 2"):
        agreement.require_same_objects(objects(1, 21, 40), expected, perturbed)
