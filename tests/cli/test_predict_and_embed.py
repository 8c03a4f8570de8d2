"""`predict` on every form of image and for every problem, its table, and `embed`."""

import csv
import dataclasses
import io
import json
import os

import jax
import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.samples import LABELS, model_of, random_images, tiny_pvt, tiny_resnet, tiny_vit
from tests.scenes import TINY_HEADS
from vit_jax import models
from vit_jax.cli import printing
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.export import npz
from vit_jax.visualize import overlays
from vit_jax.visualize.attention import draw_attention
from vit_jax.weights import adapt
from vit_jax.weights.weights import Weights

PICTURES = np.random.default_rng(0).integers(256, size=(3, 20, 24, 3), dtype=np.uint8)
VIT = tiny_vit(num_layers=1)


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for index, pixels in enumerate(PICTURES):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return sorted(folder.iterdir())


@pytest.fixture
def saved(tmp_path):
    def save(module=VIT, labels=LABELS, problem="single_label"):
        model = model_of(module, labels=labels)
        model.problem = problem
        npz.write(model.to_weights(), tmp_path / "model.npz")
        return model, f"--model={tmp_path}/model.npz"

    return save


def table(outcome):
    assert outcome.status == 0, outcome.err
    return [*csv.reader(io.StringIO(outcome.out, newline=""))]


def without_files(results):
    return [{key: x for key, x in result.items() if key != "file"} for result in results]


def test_every_form_of_an_image_gives_what_its_file_does(files):
    model = model_of(VIT)
    expected, pixels = model.predict(files), model.preprocess(files)
    for given in (
        PICTURES,
        PICTURES / 255,
        PICTURES.transpose(0, 3, 1, 2),
        jax.device_put(PICTURES),
        np.array([*map(str, files)]),
        [Image.open(files[0]), files[1].read_bytes(), io.BytesIO(files[2].read_bytes())],
        iter([PICTURES[0], str(files[1]), bytearray(files[2].read_bytes())]),
    ):
        results = model.predict(given)
        assert without_files(results) == without_files(expected)
    assert [result["file"] for result in results] == [None, str(files[1]), None]
    for one in (PICTURES[0], Image.open(files[0]), files[0].read_bytes()):
        np.testing.assert_array_equal(model.preprocess(one), pixels[:1])
    assert model.predict([]) == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (PICTURES / 127.5 - 1, r"inputs\[0\] has float64 values .* not normalised"),
        (PICTURES * np.nan, r"inputs\[0\]"),
        ([PICTURES[0], b"text"], r"inputs\[1\]: it is damaged"),
        ([PICTURES], r"of shape \(3, 20, 24, 3\)"),
        ([[[1, 2], [3]]], "must be a path, bytes"),
        (None, "is a NoneType"),
    ],
)
def test_what_is_no_image_is_named(given, message):
    with pytest.raises(UserError, match=message):
        model_of(VIT).predict(given)


def test_each_path_applies_the_weights_tones(tmp_path):
    ramp = np.linspace(0, 255, 16 * 16).reshape(16, 16).astype(np.uint16)
    Image.fromarray(ramp * 16).save(deep := tmp_path / "deep.png")
    model = model_of(VIT, Preprocessing(levels=(0, 255 * 16)))
    plain = ramp.astype(np.uint8)
    assert without_files(model.predict(deep)) == without_files(model.predict(plain))
    for function in (model.preprocess, model.embed, lambda x: draw_attention(model, x)):
        np.testing.assert_array_equal(function(deep), function(plain))
    result = {"file": str(deep), "detections": []}
    drawn = overlays.draw_result(result, pixel_options=model.preprocessing.pixel_options)[".png"]
    np.testing.assert_array_equal(np.asarray(drawn)[..., 0], plain)


def test_a_dense_model_takes_them_too_and_has_no_embedding(command, files, monkeypatch, tmp_path):
    module = models.with_head(tiny_resnet(), "semantic_fpn")
    module = models.with_fields(module, **TINY_HEADS["semantic_fpn"] | {"num_classes": 3})
    model = model_of(module, Preprocessing(levels=(0, 255 * 16)))
    deep = PICTURES[0].astype(np.uint16) * 16
    first, *others = model.predict([files[0], Image.open(files[0]), deep])
    np.testing.assert_equal(without_files(others), without_files([first] * 2))
    assert overlays.draw_result(others[0], image=PICTURES[0])[".png"].size == (24, 20)

    monkeypatch.setattr(vit_jax, "load", lambda *_, **__: model, raising=False)
    heading, *rows = table(command("predict", "--model=x", "--csv", files[0]))
    assert heading == ["file", "label", "fraction"]
    assert sum(float(row[2]) for row in rows) == pytest.approx(1)
    refusal = command("embed", "--model=x", f"--out={tmp_path}/e.npz", files[0]).refusal()
    assert "SemanticFPN has no one vector" in refusal


def test_a_detectors_table_keeps_an_image_with_no_objects():
    found = {"index": 0, "label": "nut", "score": 0.5, "box": [1.0, 2.0, 3.0, 4.5]}
    result = {"file": "a", "detections": [found, found]}
    assert printing.format_heading(result, "objects") == [
        "file",
        "label",
        "score",
        "x1",
        "y1",
        "x2",
        "y2",
    ]
    assert printing.format_rows(result, "objects") == [["a", "nut", 0.5, 1, 2, 3, 4.5]] * 2
    assert printing.format_rows({"file": "b", "detections": []}, "objects") == [["b", *[""] * 6]]


@pytest.mark.parametrize(
    ("problem", "function"), [("single_label", jax.nn.softmax), ("multi_label", jax.nn.sigmoid)]
)
def test_probabilities_follow_the_problem(saved, files, tmp_path, problem, function):
    model, _ = saved(problem="regression")
    expected = np.asarray(function(model(model.preprocess(files))))
    results = vit_jax.load(tmp_path / "model.npz", problem=problem).predict(files, top_k=2)
    for result, row in zip(results, expected, strict=True):
        assert result["predictions"] == [
            {"index": n, "label": LABELS[n], "probability": pytest.approx(row[n], abs=1e-6)}
            for n in np.argsort(-row)[:2]
        ]
    with pytest.raises(UserError, match="not 'ranking'"):
        vit_jax.load(tmp_path / "model.npz", problem="ranking")


def test_a_regression_gives_every_value(command, saved, files):
    names = ("-x", "y", "@z", *"abcd")
    model, flag = saved(tiny_vit(num_layers=1, num_classes=7), names, "regression")
    expected = np.asarray(model(model.preprocess(files)))
    arguments = ["predict", flag, "--precision=float32", *files]
    first = json.loads(command(*arguments, "--json").out.splitlines()[0])
    assert first["predictions"] == [
        {"index": n, "label": name, "value": pytest.approx(expected[0, n], abs=1e-6)}
        for n, name in enumerate(names)
    ]
    value, name = command(*arguments).out.splitlines()[1].split()
    assert (float(value), name) == (pytest.approx(expected[0, 0], abs=1e-5), "-x")
    heading, *rows = table(command(*arguments, "--csv"))
    assert heading == ["file", "'-x", "y", "'@z", *"abcd"]
    assert expected.min() < 0
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), expected, atol=1e-6)


def test_a_multi_label_table_has_every_class(command, saved, files):
    model, flag = saved(tiny_vit(num_layers=1, num_classes=7), tuple("gfedcba"), "multi_label")
    heading, *rows = table(command("predict", flag, "--precision=float32", "--csv", *files))
    assert heading == ["file", *"gfedcba"]
    expected = jax.nn.sigmoid(model(model.preprocess(files)))
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), expected, atol=1e-6)


def test_no_name_in_the_table_is_a_formula(command, saved, files, monkeypatch):
    _, flag = saved(labels=("+ant", "=bee, é", "c\udcff\nat"))
    monkeypatch.chdir(files[0].parent)
    for path, name in zip(
        files, ["=1+1.png", '@"a"\n=b.png', os.fsdecode(b"\xff.png")], strict=True
    ):
        path.rename(name)
    heading, *rows = table(command("predict", flag, "--csv", "."))
    assert heading[:5] == ["file", "label", "probability", "label_2", "probability_2"]
    assert [row[0] for row in rows] == ["'=1+1.png", '\'@"a"\n=b.png', "\\udcff.png"]
    assert {*rows[0][1::2]} == {"'+ant", "'=bee, é", "c\\udcff\nat"}
    assert sum(map(float, rows[0][2::2])) == pytest.approx(1)
    assert command("predict", flag, ".").status == 0
    assert "choose one" in command("predict", flag, "--csv", "--json", ".").refusal()


@pytest.mark.parametrize("family", ["vit", "pre_logits", "pvt", "resnet", "registered"])
def test_the_head_reads_the_embedding(own, family):
    if family == "registered":
        vit_jax.register("flat_net", own.Net(3))
        model = vit_jax.create("flat_net", num_classes=3, image_size=16)
    else:
        model = model_of(
            {
                "vit": VIT,
                "pre_logits": tiny_vit(num_layers=1, representation_size=5),
                "pvt": tiny_pvt("pvt_tiny", depths=(0, 0, 0, 1)),
                "resnet": tiny_resnet(),
            }[family]
        )
    images = random_images(3, *model.preprocessing.size)
    head = model.variables["params"]["Dense_0" if family == "registered" else "head"]
    logits = np.asarray(model.embed(images)) @ np.asarray(head["kernel"]) + head["bias"]
    np.testing.assert_allclose(logits, model(images), atol=1e-5)


def test_embed_needs_no_trained_head_and_takes_what_predict_does(files):
    model = model_of(VIT)
    expected = model.embed(model.preprocess(files))
    for classes in (0, 4):
        other = vit_jax.Model(adapt.with_new_head(model.to_weights(), classes))
        np.testing.assert_allclose(other.embed(files[0].parent), expected, atol=1e-6)
    np.testing.assert_array_equal(model.embed(PICTURES), expected)
    for ambiguous in (PICTURES[0] / 255, [*PICTURES / 255]):
        with pytest.raises(UserError, match="may be normalised or not"):
            model.embed(ambiguous)
    with pytest.raises(UserError, match="No images"):
        model.embed([])


def test_outputs_that_are_not_finite_are_no_result():
    weights: Weights = model_of(VIT).to_weights()
    params = jax.tree.map(lambda x: x * np.nan, weights.params)
    with pytest.raises(UserError, match="not finite"):
        vit_jax.Model(dataclasses.replace(weights, params=params)).embed(PICTURES)


def test_the_file_of_embeddings_is_aligned_and_whole(command, saved, files, tmp_path):
    model, flag = saved()
    folder, out = files[0].parent, tmp_path / "new" / "e.npz"
    for index in range(36):  # More than one batch.
        Image.fromarray(PICTURES[0] + index).save(folder / os.fsdecode(b"x\xff\n%d.png" % index))
    paths = sorted(folder.iterdir())
    (bad := folder / "1 bad.png").touch()
    outcome = command("embed", flag, f"--out={out}", "--skip_unreadable", folder)
    assert (outcome.status, str(bad) in outcome.err) == (0, True)
    with np.load(out, allow_pickle=False) as stored:
        assert stored["files"].tolist() == [*map(str, paths)]
        expected = model.embed(model.preprocess(paths))
        np.testing.assert_allclose(stored["embeddings"], expected, atol=1e-5)

    before = out.read_bytes()
    assert "pass --skip_unreadable" in command("embed", flag, f"--out={out}", folder).refusal()
    assert "None of" in command("embed", flag, f"--out={out}", "--skip_unreadable", bad).refusal()
    assert ([*out.parent.glob("*.npz")], out.read_bytes()) == ([out], before)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("images/0.png", "ends in .npz"),
        ("folder.npz", "ends in .npz"),
        ("images/0.png/e.npz", "Can't write"),
        ("x" * 300 + ".npz", "name too long"),
        ("damaged.npz", "holds the model itself"),
    ],
)
def test_a_bad_place_is_refused_before_the_model_is_read(command, files, tmp_path, out, message):
    (tmp_path / "folder.npz").mkdir()
    (model := tmp_path / "damaged.npz").touch()
    outcome = command("embed", f"--model={model}", f"--out={tmp_path / out}", *files)
    assert message in outcome.refusal()
