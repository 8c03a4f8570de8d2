"""Token merging."""

import dataclasses

import jax
import numpy as np
import pytest

import vit_jax
from tests.export.test_export import in_onnxruntime
from tests.samples import model_of, random_images, tiny_pvt, tiny_vit
from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.models.advice import blocks_at, merge_count
from vit_jax.models.methods.rotary import Rotary
from vit_jax.models.methods.token_merging import TokenMerging
from vit_jax.weights.adapt import with_merging


def merged(model, count):
    return vit_jax.Model(with_merging(model.to_weights(), count))


@pytest.mark.parametrize("count", [3, 12])
def test_the_authors_logits(reference, count):
    folder = reference / "golden" / "token_merging"
    io, model = np.load(folder / "io.npz"), vit_jax.load(folder, merge_tokens=count)
    np.testing.assert_allclose(model(io["image"]), io[f"logits_r{count}"], 0, 1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        {"classifier": "token_gap", "registers": 2, "block": "post_norm"},
        {"classifier": "map", "block": "parallel"},
        {"distillation_token": True, "differential": True},
    ],
)
def test_merging_equal_tokens_changes_nothing(fields):
    """Three of four patches are alike, so the sizes must be right for the result to be."""
    model = model_of(tiny_vit(num_layers=2, patch_size=4, position_embedding="none", **fields))
    images = np.tile(random_images(2, 4, 4), (1, 4, 4, 1))
    images[:, :4] = random_images(2, 4, 16, seed=1)
    np.testing.assert_allclose(merged(model, 3)(images), model(images), atol=1e-5)
    weights = merged(model, 3).to_weights()
    module = models.with_fields(weights.module, proportional_attention=False)
    unweighted = vit_jax.Model(dataclasses.replace(weights, module=module))
    assert np.abs(unweighted(images) - model(images)).max() > 1e-4


def test_a_count_allows_for_the_half_that_a_block_can_merge(caplog):
    assert blocks_at([0.01, 0.5, 0.85, 0.99], 12) == (0, 5, 9, 10)
    cases = [(0.75, 64, 2), (0.5, 196, 2), (0.375, 64, 12), (0.01, 16, 12)]
    assert [merge_count(*case) for case in cases] == [32, 49, 2, 0]
    assert not caplog.text
    assert merge_count(0.75, 64, 1) == 32
    assert "0.50 of the patches" in caplog.text


def test_only_the_named_blocks_merge():
    model = model_of(tiny_vit(patch_size=4, classifier="gap", merge_tokens=8, merge_blocks=(1,)))

    def lengths(model):
        def run(images):
            seen = model.module.apply(
                model.variables, images, train=False, capture_intermediates=True
            )[1]["intermediates"]["Transformer"]
            return [seen[f"encoderblock_{n}"]["__call__"][0] for n in range(3)]

        return [x.shape[1] for x in jax.eval_shape(run, random_images(1, 16, 16))]

    assert lengths(model) == [16, 8, 8]
    assert lengths(merged(model, 2)) == [16, 14, 14]
    assert lengths(merged(merged(model, 0), 2)) == [14, 12, 10]


def test_rotary_positions_follow_their_tokens():
    x, places = random_images(2, 7, 2).repeat(4, -1), np.array([[0, 5, 2], [0, 1, 6]])
    rows = np.arange(2)[:, None]
    turn = Rotary("dinov3", 100.0).turn
    found = turn(None, x[rows, places], (2, 3), 7, places)
    np.testing.assert_allclose(found, turn(None, x, (2, 3), 7)[rows, places], atol=1e-6)

    merging = TokenMerging(count=2, num_prefix=1, proportional_attention=True)
    merging.start(x[:, :, 0])
    merging.record_keys(np.eye(5, dtype="f")[None, [4, 0, 1, 2, 0, 3, 3], None].repeat(2, 0))
    merging.merge(x[:, :, 0])
    assert merging.places[0].tolist() == [0, 2, 1, 3, 5]
    assert merging.sizes[0].tolist() == [1, 1, 2, 1, 2]

    model = model_of(tiny_vit(num_layers=2, position_embedding="rotary"))
    images = random_images(2, 16, 32)
    assert 0 < np.abs(merged(model, 1)(images) - model(images)).max() < 0.5


def test_the_commands_take_it(command, colours, tmp_path):
    model = model_of(tiny_vit(num_layers=2, patch_size=4), labels=("blue", "green", "red"))
    model.variables = jax.tree.map(lambda x: 3 * x, model.variables)  # Then the patches matter.
    model.export(source := tmp_path / "a.npz", "npz")
    flags, photo = [f"--model={source}", "--merge_tokens=5"], colours / "test/red/0.png"
    expected = merged(model, 5)
    assert command("embed", *flags, f"--out={tmp_path}/e.npz", photo).status == 0
    found = np.load(tmp_path / "e.npz")["embeddings"]
    np.testing.assert_allclose(found, expected.embed([photo]), atol=1e-5)
    assert np.abs(found - model.embed([photo])).max() > 1e-3
    flags.append("--precision=float32")
    (best,) = command("predict", *flags, "--json", "--top_k=1", photo).json()["predictions"]
    assert best == pytest.approx(expected.predict(photo)[0]["predictions"][0])
    scoring = ["eval", "--json", f"--dataset={colours}"]
    losses = [command(*scoring, *flags, f"--merge_tokens={n}").json()["loss"] for n in (0, 5)]
    assert losses[0] != losses[1]
    for format in ("npz", "timm"):
        out = f"--out={tmp_path}/b.{format}"
        assert (
            "merge_tokens=5" in command("export", *flags[:2], f"--format={format}", out).refusal()
        )


def test_what_needs_a_grid_is_refused():
    model, images = merged(model_of(tiny_vit()), 1), random_images(1, 16, 16)
    for method in (model.features, model.attention):
        with pytest.raises(UserError, match="lie on no grid"):
            method(images)
    with pytest.raises(UserError, match="is for a ViT"):
        merged(model_of(tiny_pvt("pvt_tiny")), 1)


def test_in_onnx(tmp_path):
    model = merged(model_of(tiny_vit(patch_size=4)), 5)
    _, run = in_onnxruntime(model, tmp_path / "a.onnx")
    images = random_images(3, 16, 16, seed=3)
    np.testing.assert_allclose(run(images), model(images), atol=1e-4)
