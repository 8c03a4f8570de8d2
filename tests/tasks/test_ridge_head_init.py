"""`head_shots`."""

import flax.linen as nn
import numpy as np
import pytest
from sklearn.linear_model import Ridge

import vit_jax
from tests.samples import flags_of, params_of, read_results
from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.source import Split
from vit_jax.ops.ridge import ridge
from vit_jax.tasks.classification.ridge_head_init import choose_examples, probe


def clusters(points, width, classes=3):
    rng, labels = np.random.default_rng(0), np.arange(points) % classes
    return 3 * rng.normal(size=(classes, width))[labels] + rng.normal(size=(points, width)), labels


@pytest.mark.parametrize("points", [6, 30])
def test_ridge_is_scikit_learns(points):
    x, labels = clusters(points, 10)
    theirs = Ridge(5, fit_intercept=False).fit(x, 2 * np.eye(4)[labels] - 1).coef_.T
    np.testing.assert_allclose(ridge(x, labels, 4, 5), theirs, atol=1e-10)


def test_a_probe_is_as_sure_in_any_units_and_bears_a_unit_that_was_silent():
    x, labels = clusters(30, 10)
    x[:, 0] *= 1e-9
    kernel, bias = probe(x, labels, 3)
    logits = x @ kernel + bias
    assert (logits.argmax(1) == labels).all()
    assert (logits[np.arange(30), labels] - logits.mean(1)).mean() == pytest.approx(2)
    assert np.abs(kernel[0]).max() < 1e-6
    kernel, bias = probe(100 * x + 7, labels, 3)
    np.testing.assert_allclose((100 * x + 7) @ kernel + bias, logits, atol=1e-8)
    assert probe(x, 0 * labels, 3) is probe(0 * x + 1, labels, 3) is None


def test_each_class_gives_its_shots_unless_the_run_is_shorter():
    labels = np.array([0] * 20 + [2] * 3 + [3] * 9)
    split = Split("train", len(labels), None, "", read_label=labels.__getitem__)
    counts = [np.bincount(labels[choose_examples(split, 4, 5, n, 0)]).tolist() for n in (100, 9, 1)]
    assert counts == [[5, 0, 3, 5], [2, 0, 2, 2], [1, 0, 1, 1]]
    assert choose_examples(split, 4, 5, 100, 0) != choose_examples(split, 4, 5, 100, 1)


def test_few_images_are_read_for_their_labels_and_a_damaged_one_is_passed_over():
    read = []

    def image(index):
        read.append(index)
        if len(read) == 1:
            raise UnreadableImageError("a.png", "it is damaged")
        return None, index % 2

    chosen = choose_examples(Split("train", 10**6, image, ""), 3, 2, 100, 0)
    assert sorted(x % 2 for x in chosen) == [0, 0, 1, 1]
    assert read[0] not in chosen and len(read) == 60


class Plain(nn.Module):
    num_classes: int = 5

    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(self.num_classes)(nn.Dense(8)(x.mean(axis=(1, 2))))


def test_another_module_gets_one_and_a_kept_head_does_not(own, colours, tmp_path, caplog):
    vit_jax.register("plain", Plain())
    keys = {"dataset": str(colours), "pp.crop": 16, "batch": 8, "total_steps": 1, "base_lr": 0.0}
    keys |= {"head_shots": 2, "calibrate": False}
    model = vit_jax.create("plain", num_classes=5)
    assert vit_jax.train("finetune", tmp_path / "a", keys, model=model)["top1"] == 1
    assert "no effect" not in caplog.text
    with pytest.raises(vit_jax.errors.UserError, match="head_shots would have no effect"):
        vit_jax.train("finetune", tmp_path / "b", keys | {"pretrained": str(tmp_path / "a")})


def test_a_run_that_learns_nothing_classifies_by_its_probe(train, backbone):
    recipe = ["--config=finetune", *flags_of(pretrained=backbone, batch=8, total_steps=1)]
    log = train(*flags_of(head_shots=2, base_lr=0.0, warmup_steps=0), recipe=recipe).err
    assert "ridge probe on 6 images" in log
    assert read_results(train.workdir)["top1"] == 1
    assert np.any(params_of(train.workdir)["head/kernel"])
    assert "calibrated on 9 images of set-aside train" in log
