import csv
import json
import shutil
import tracemalloc
import types

import jax
import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.samples import (
    colour_folders,
    model_of,
    random_images,
    random_params,
    tiny_pvt,
    tiny_resnet,
    tiny_vit,
)
from vit_jax.errors import UserError
from vit_jax.metrics.classification import SingleLabelScorer
from vit_jax.models import inspection
from vit_jax.models.cost import multiply_accumulates
from vit_jax.tasks.classification.multi_label import MultiLabelScorer
from vit_jax.visualize import figures


@pytest.mark.parametrize(
    ("module", "shapes"),
    [
        (tiny_vit(remat=True, scan_layers=True), [(2, 97, 97)] * 3),
        (tiny_pvt("pvt_tiny"), [(1, 384, 6), (2, 96, 6), (5, 24, 6), (8, 7, 7)]),
        (tiny_pvt("pvt_v2_b2_li"), [(1, 384, 49), (2, 96, 49), (5, 24, 49), (8, 6, 49)]),
    ],
    ids=["vit", "pvt", "linear"],
)
def test_weights_are_those_that_the_model_uses(module, shapes, monkeypatch):
    model, images = model_of(module), random_images(2, 64, 96)
    weights = model.attention(images)
    assert [x.shape for x in weights] == [(2, *shape) for shape in shapes]

    def softmaxes(images):
        plain = vit_jax.models.with_fields(module, remat=False, scan_layers=False)
        used, softmax = [], jax.nn.softmax
        monkeypatch.setattr(jax.nn, "softmax", lambda x: used.append(softmax(x)) or used[-1])
        plain.apply(model.variables, images, train=False)
        return used

    for ours, used in zip(weights, jax.jit(softmaxes)(images), strict=True):
        np.testing.assert_allclose(ours[:, :, : used.shape[1]].reshape(used.shape), used, 0, 1e-5)


@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="Only a CPU's sums are widened")
def test_weights_do_not_depend_on_the_order_of_a_sum():
    model, images = model_of(tiny_vit()), random_images(2, 64, 96)
    expected = model.attention(images)
    embedding = model.variables["params"]["embedding"]
    embedding["kernel"] = embedding["kernel"][:, :, ::-1]
    np.testing.assert_array_equal(model.attention(images[..., ::-1]), expected)


def test_a_vits_maps():
    model, images = model_of(tiny_vit(patch_size=(8, 4))), random_images(1, 19, 12)
    weights, maps = model.attention(images), model.attention_maps(images, block=1)
    assert [*maps] == ["rollout", "head 0", "head 1"]
    first, second, third = ((x[0].mean(0) + np.eye(7)) / 2 for x in weights)
    for name, row in {
        "rollout": (third @ second @ first)[0],
        "head 1": weights[1][0, 1, 0],
    }.items():
        expected = np.kron(row[1:].reshape(2, 3), np.ones((8, 4)))
        np.testing.assert_allclose(maps[name][0], np.pad(expected, ((0, 3), (0, 0))), 0, 1e-6)
    with pytest.raises(UserError, match="0 to 2, not 3"):
        model.attention_maps(images, block=3)


def test_a_pvts_maps():
    model, images = model_of(tiny_pvt("pvt_tiny", depths=(2, 1, 1, 1))), random_images(1, 64, 100)
    weights, maps = model.attention(images), model.attention_maps(images)
    for name, row in {
        "stage 1": weights[1][0].mean((0, 1)),
        "stage 2, from the centre": weights[2][0, :, 4 * 12 + 6].mean(0),
        "stage 4": weights[4][0, :, 0, 1:].mean(0),
    }.items():
        expected = np.kron(row.reshape(2, 3), np.ones((32, 32)))
        np.testing.assert_allclose(maps[name][0], np.pad(expected, ((0, 0), (0, 4))), 0, 1e-6)


def test_the_distance_of_even_attention():
    model = model_of(tiny_vit())
    zeros = jax.tree.map(np.zeros_like, model.variables)
    measure = jax.jit(inspection.attention_distances, static_argnums=0)
    distances = measure(model.module, zeros, random_images(1, 16, 16))
    np.testing.assert_allclose(distances, np.full((3, 1, 2), 8 * (2 + 2**0.5) / 4), 1e-5)


def test_predict_draws_attention(command, trained, colours, tmp_path):
    image, flags = colours / "test/red/0.png", [f"--model={trained}", f"--out={tmp_path}"]
    result = command("predict", *flags, "--attention", "--json", image).json()
    assert result["predictions"][0]["label"] == "red"
    sheet = np.asarray(Image.open(tmp_path / "0.png.attention.png"))
    np.testing.assert_allclose(sheet[100, 100], (220, 20, 20), atol=21)
    assert "add --attention" in command("predict", *flags, image).refusal()
    assert "--out=DIR" in command("predict", flags[0], "--attention", image).refusal()
    with pytest.raises(UserError, match="ResNet has no attention"):
        model_of(tiny_resnet()).attention(random_images(1, 32, 32))


def test_figures(command, trained, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "_BASELINES", ())
    flags = [f"--model={trained}", f"--out={tmp_path}"]
    assert "none are named" in command("figures", *flags).err
    assert command("figures", *flags, colours / "test" / "red").status == 0
    names = {"filters", "compute", "attention_distance", "positions"}
    assert {path.stem for path in tmp_path.glob("*.png")} == names


def test_a_position_is_most_like_itself():
    figure = figures.position_similarity(model_of(tiny_vit(image_size=(16, 24))))
    tiles = figure.axes[0].images[0].get_array().reshape(2, 3, 3, 4)
    np.testing.assert_allclose(np.einsum("iijj->ij", tiles[:, :2, :, :3]), 1, 1e-5)


def test_the_figures_of_other_families():
    dense = model_of(vit_jax.models.with_head(tiny_pvt("pvt_tiny"), "semantic_fpn"), labels=None)
    assert len(figures.position_similarity(dense).axes) == 5
    assert len(figures.attention_distance(dense, random_images(1, 32, 32)).axes[0].collections) == 4
    assert figures.filters(model_of(tiny_resnet())).axes[0].images[0].get_shape() == (7, 7, 3)
    with pytest.raises(figures.NoSuchFigureError):
        figures.position_similarity(model_of(tiny_resnet()))


@pytest.mark.parametrize("module", [tiny_vit(num_layers=1), tiny_pvt("pvt_v2_b0")])
def test_the_curve_of_compute_is_exact(module):
    counted = multiply_accumulates(module, random_params(module), (1280, 1280))
    assert figures.cost_by_area(module)(1280**2) == pytest.approx(counted, 1e-9)


def test_eval_writes_the_confusion_and_the_mistakes(command, trained, tmp_path):
    colours = {"red": (220, 20, 20), "green": (20, 220, 20)}
    data, out = colour_folders(tmp_path / "data", 5, colours=colours), tmp_path / "out"
    (data / "green" / "1.png").write_bytes(b"")
    Image.new("RGB", (8, 8), (20, 20, 220)).save(data / "red" / "3.png")
    flags = [f"--model={trained}", f"--dataset={data}", "--json", "--batch=4", "--skip_unreadable"]
    metrics = command("eval", *flags, f"--out={out}").json()
    assert metrics == pytest.approx(command("eval", *flags).json())
    assert (out / "confusion.csv").read_text().splitlines() == [
        "label \\ predicted,green,red,blue",
        "green,4,0,0",
        "red,0,4,1",
    ]
    (mistake,) = csv.DictReader((out / "mistakes.csv").read_text().splitlines())
    assert [*mistake.values()][:3] == [str(data / "red" / "3.png"), "red", "blue"]
    assert float(mistake["predicted_probability"]) > float(mistake["label_probability"])
    assert Image.open(out / "mistakes.png").getpixel((100, 100)) == (20, 20, 220)


def test_names_stay_text(command, tmp_path):
    labels = ("=1+1", "$\\frac$", "-x")
    model_of(tiny_vit(), labels=labels).export(tmp_path / "a.npz", "npz")
    data = colour_folders(tmp_path / "data", 1, colours=dict.fromkeys(labels, (99, 99, 99)))
    flags = [f"--model={tmp_path}/a.npz", f"--dataset={data}", f"--out={tmp_path}"]
    assert command("eval", *flags).status == 0
    assert (
        (tmp_path / "confusion.csv").read_text().startswith("label \\ predicted,$\\frac$,'-x,'=1+1")
    )


@pytest.mark.slow
def test_very_many_classes_give_a_list_of_the_confused_pairs(tmp_path):
    names, truth = [f"n{x}" for x in range(21_000)], np.arange(21_000)
    predicted, ones = np.where(truth == 20_000, 7, truth), np.ones(21_000)
    review = SingleLabelScorer(names)
    scores = dict.fromkeys(("probability", "loss", "top1", "top5"), ones)
    tracemalloc.start()
    review.add({"label": truth}, scores | {"truth": truth, "predicted": predicted}, truth)
    split = types.SimpleNamespace(name_of=str, read=lambda _: (np.zeros((4, 4, 3), np.uint8), 0))
    review.write(split, range(21_000), names, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    lines = (tmp_path / "confusion.csv").read_text().splitlines()
    assert (lines[0], lines[20_001], len(lines)) == ("label,predicted,count", "n20000,n7,1", 21_001)
    assert peak < 200e6 and sum(x.stat().st_size for x in tmp_path.iterdir()) < 3e6


def test_very_many_tags_give_each_images_labels_and_likeliest_classes(tmp_path):
    rankings, labels = MultiLabelScorer([f"n{x}" for x in range(2000)]), np.eye(1, 2000, 5)
    rankings.add({"label": labels}, {"logits": np.arange(2000.0)[None] - 1999}, [0])
    rankings.write(types.SimpleNamespace(name_of=str), (), (), tmp_path)
    heading, *rows = csv.reader((tmp_path / "predictions.csv").read_text().splitlines())
    assert heading == ["image", "class", "label", "predicted"]
    assert [x[1] for x in rows] == ["n5", *(f"n{x}" for x in range(1980, 2000))]
    assert (rows[0][2], rows[-1][2:]) == ("1.0", ["0.0", "0.5"])


def test_curves_of_several_runs(command, trained, tmp_path):
    other = tmp_path / "sweep" / "_$lr^$"
    other.mkdir(parents=True)
    (other / "metrics.jsonl").write_text(json.dumps({"step": 3, "miou": 0.5}) + '\r\n\n{"ste')
    shutil.copytree(trained, tmp_path / "first")
    out = tmp_path / "both.SVG"
    assert command("curves", f"--out={out}", tmp_path / "first", tmp_path / "sweep").status == 0
    assert all(x in out.read_text() for x in ("first", "sweep/_$lr^$", "miou", "train_loss"))
    assert "no run in" in command("curves", f"--out={out}", tmp_path / "nothing").refusal()
    assert "must end in" in command("curves", "--out=a.txt", trained).refusal()
