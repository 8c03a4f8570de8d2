"""The files in examples/, at a small size."""

import ast
import runpy

import pytest

import vit_jax
from tests.paths import ROOT
from tests.samples import read_metrics
from tests.scenes import TINY_HEADS, label_folder

EXAMPLES = ROOT / "examples"


def main_of(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_each_is_short_public_and_in_the_manual(path):
    assert len(path.read_text().splitlines()) < 80
    nodes = [x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.ImportFrom)]
    assert not [x.module for x in nodes if x.module.startswith("vit_jax.")]
    assert path.name in (EXAMPLES.parent / "docs/extending.md").read_text()


@pytest.mark.slow
def test_a_new_attention(tmp_path, command):
    small = {"model.depths": (1, 0, 0, 0), "model.widths": (32, 32, 40, 32), "pp.crop": 16}
    assert main_of("new_attention")(tmp_path, total_steps=100, **small)["top1"] > 0.5
    assert vit_jax.load(tmp_path).module.attention_layer.__name__ == "LinearAttention"
    flags = [f"--model={tmp_path}", "--attention", f"--out={tmp_path}/out", tmp_path / "x.png"]
    (tmp_path / "x.png").touch()
    assert "can't be recomputed" in command("predict", *flags).refusal()


@pytest.mark.slow
def test_a_new_backbone(tmp_path):
    keys = {f"head.{name}": x for name, x in TINY_HEADS["semantic_fpn"].items()}
    keys |= {"head.num_classes": 4, "head.ignore_label": 255, "pp.crop": 32, "base_lr": 0.03}
    keys |= {"model.widths": (8, 8, 8, 8), "model.depths": (1, 0, 0, 0), "total_steps": 60}
    data = label_folder(tmp_path / "data")
    assert main_of("new_backbone")(tmp_path / "run", data, **keys)["miou"] > 0.3


@pytest.mark.slow
def test_a_new_objective(tmp_path, command):
    keys = {"total_steps": 150, "model.num_layers": 1, "precision": "float32"}
    accuracy = main_of("new_objective")(tmp_path, **keys)["turn_accuracy"]
    assert 0.5 < accuracy == read_metrics(tmp_path)[-1]["turn_accuracy_test"]
    assert vit_jax.load(tmp_path).labels == ("0", "90", "180", "270")
    flags = [f"--model={tmp_path}", "--dataset=digits", "--json", "--precision=float32"]
    assert command("eval", *flags).json()["turn_accuracy"] == pytest.approx(accuracy)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "score"), [("new_augmentation", "top1"), ("new_metric", "kappa")])
def test_a_new_augmentation_and_a_new_metric(tmp_path, name, score):
    keys = {"total_steps": 150, "model.num_layers": 1, "precision": "float32"}
    assert main_of(name)(tmp_path, **keys)[score] > 0.5


@pytest.mark.slow
def test_a_new_dense_head(tmp_path):
    keys = {f"head.{name}": x for name, x in TINY_HEADS["semantic_fpn"].items()}
    keys |= {"head.num_classes": 4, "head.ignore_label": 255, "head.dice_weight": 3.0}
    keys |= {"model.model_name": "testing", "pp.crop": 32, "batch": 4, "total_steps": 2}
    main_of("new_dense_head")(tmp_path / "run", label_folder(tmp_path / "data"), **keys)
    assert vit_jax.load(tmp_path / "run").module.dice_weight == 3
    assert 1.5 < read_metrics(tmp_path / "run")[0]["train_loss/dice"] < 3


@pytest.mark.slow
def test_a_loop_of_ones_own(tmp_path):
    results = main_of("own_loop")(tmp_path / "sam.npz", steps=300, num_layers=1)
    assert results["accuracy"] > 0.6 and results["sharpness"] > 0
    assert vit_jax.load(tmp_path / "sam.npz").variables["params"]["head"]["kernel"].any()
