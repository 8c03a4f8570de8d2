"""The operators in an ONNX export, and its int8 form."""

import collections
import json
import re
import shutil

import flax.linen as nn
import numpy as np
import pytest

import vit_jax
from tests.export.test_export import in_onnxruntime
from tests.samples import (
    TINY_RUN,
    colour_folders,
    flags_of,
    model_of,
    random_images,
    tiny_pvt,
    tiny_vit,
)
from vit_jax.data.datasets import open_dataset
from vit_jax.models.layers import Dense, to_map, to_tokens
from vit_jax.ops.activations import gelu
from vit_jax.ops.convolution import depthwise_3x3
from vit_jax.training import quantising

pytest.importorskip("jax2onnx", reason="`make test-install` runs this with the onnx extra")
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def operators(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    ("module", "blocks", "norms"), [(tiny_vit(num_layers=2), 2, 5), (tiny_pvt("pvt_v2_b0"), 4, 19)]
)
def test_each_layer_is_the_operator_that_runtimes_fuse(tmp_path, module, blocks, norms):
    model_of(module).export(tmp_path / "a.onnx", "onnx")
    found = operators(tmp_path / "a.onnx")
    assert (found["Gelu"], found["Softmax"], found["LayerNormalization"]) == (blocks, blocks, norms)
    assert found["Shape"] <= 1  # The class token is repeated for each image.
    assert not found.keys() & {"Dropout", "Erf", "Tanh", "Exp", "Einsum"}


@pytest.mark.parametrize(("name", "rewritten"), [("pvt_v2_b0", 4), ("pvt_v2_b2_li", 0)])
def test_a_mixing_mlp_is_three_convolutions(tmp_path, name, rewritten):
    """The linear variant has a ReLU in the way."""
    model, images = model_of(tiny_pvt(name)), random_images(3, 32, 32)
    _, run = in_onnxruntime(model, tmp_path / "a.onnx")
    assert operators(tmp_path / "a.onnx")["Conv"] == 8 + 2 * rewritten
    np.testing.assert_allclose(run(images), model(images), atol=1e-4)


class Flattening(nn.Module):
    num_classes: int = 3

    @nn.compact
    def __call__(self, x, *, train):
        x = Dense((4,), "float32")(to_tokens(x[:, :2, :2])[0])
        x = depthwise_3x3(to_map(x, (2, 2)), np.ones((3, 3, 1, 4), "f"), "float32")
        x = Dense((5,), "float32")(gelu(x.reshape(x.shape[0], 16), "exact"))
        return Dense((self.num_classes,), "float32")(x)


def test_the_same_operators_with_another_meaning_are_left_alone(tmp_path, own):
    vit_jax.register("flattening", Flattening())
    vit_jax.create("flattening", num_classes=3).export(tmp_path / "a.onnx", "onnx")
    assert operators(tmp_path / "a.onnx")["Conv"] == 1


def test_int8_is_calibrated_on_images_that_are_not_scored(tmp_path):
    colour_folders(tmp_path / "train", 4)
    colour_folders(tmp_path / "test", 1, seed=1)
    shutil.copy(tmp_path / "train/red/2.png", tmp_path / "test/red/copy.png")
    dataset = open_dataset(str(tmp_path))
    images = quantising._calibration_images(dataset.split("train"), dataset.split("test"))
    names = {images.name_of(x) for x in range(images.size)}
    assert names == {str(x) for x in tmp_path.glob("train/*/*")} - {f"{tmp_path}/train/red/2.png"}


def test_int8_that_lowers_the_score_is_refused(command, trained, colours, tmp_path, monkeypatch):
    scores = iter([{"top1": 0.9}, {"top1": 0.85}])
    monkeypatch.setattr(quantising.writer, "model_of", lambda *_, **__: (None, []))
    monkeypatch.setattr("vit_jax.export.onnx.int8.quantise", lambda *_: None)
    monkeypatch.setattr("vit_jax.export.onnx.graphs.runner", lambda _: None)
    monkeypatch.setattr(quantising.Evaluator, "__call__", lambda *_: next(scores))
    flags = [f"--model={trained}", "--format=onnx", f"--out={tmp_path}/a.onnx", f"--int8={colours}"]
    assert "top1 from 0.9000 to 0.8500" in command("export", *flags).refusal()
    assert not [*tmp_path.iterdir()]


def test_int8_is_scored_as_onnxruntime_runs_it(command, tmp_path):
    data, run, out = tmp_path / "data", tmp_path / "run", tmp_path / "a.onnx"
    colour_folders(data / "train", 8)
    colour_folders(data / "test", 3, seed=1)
    assert command(*TINY_RUN, *flags_of(dataset=data), f"--workdir={run}").status == 0
    export = ["export", f"--model={run}", "--format=onnx", f"--out={out}"]
    assert "--format=onnx" in command(*export, f"--int8={data}", "--format=timm").refusal()
    assert "--int8" in command(*export, "--split=test").refusal()
    assert command(*export, f"--int8={data}", "--split=nowhere").refusal()
    assert "none is left" in command(*export, f"--int8={data}", "--split=train").refusal()
    assert not out.exists()

    outcome = command(*export, f"--int8={data}")
    assert re.fullmatch(r"float32: top1 .* 9 images\nint8: top1 .* 9 images\n", outcome.out)
    assert operators(out)["QuantizeLinear"]
    session = onnxruntime.InferenceSession(out)
    metadata = {
        x: json.loads(y)
        for x, y in session.get_modelmeta().custom_metadata_map.items()
        if x in ("scores", "labels")
    }
    scores, files = metadata["scores"], sorted(data.glob("test/*/*"))
    exact = command("eval", f"--model={run}", f"--dataset={data}", "--precision=float32", "--json")
    assert scores["float32"]["loss"] == pytest.approx(exact.json()["loss"], abs=1e-5)

    model = vit_jax.load(run)
    (logits,) = session.run(None, {"images": np.concatenate([*map(model.preprocess, files)])})
    truths = [metadata["labels"].index(x.parent.name) for x in files]
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[range(9), truths]
    assert scores["int8"]["loss"] == pytest.approx(losses.mean(), abs=1e-4)
    assert scores["int8"]["loss"] != scores["float32"]["loss"]
    assert scores["int8"]["top1"] == scores["float32"]["top1"]
