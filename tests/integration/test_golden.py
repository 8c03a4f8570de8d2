"""Outputs of the authors' own code, and of published weights on real photographs."""

import json

import jax
import numpy as np
import pytest

import vit_jax
from vit_jax.config.settings import Settings
from vit_jax.devices import parallel
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.models.params.roles import roles_of
from vit_jax.models.params.tree import flatten
from vit_jax.optim.optimizer import Hyperparameters, make_optimizer
from vit_jax.optim.schedule import make_schedule
from vit_jax.tasks.classification.losses import Classification
from vit_jax.training.step import TOTAL, State, StepConstants, make_update
from vit_jax.weights.sources import read_weights

pytestmark = pytest.mark.optimised

CASES = [
    *("vit_google", "vit_google_gap", "vit_hybrid", "vit_hybrid_stem", "finetune_steps"),
    *("vit_big_vision", "vit_big_vision_scan", "vit_timm", "vit_hf"),
    *("pvt_official", "pvt_v2_official", "pvt_v2_linear_official"),
    *("pvt_v2_timm", "pvt_hf", "pvt_v2_hf"),
]


@pytest.mark.parametrize("case", CASES)
def test_logits(reference, case):
    folder = reference / "golden" / case
    model = vit_jax.load(next(folder.glob("weights.*"), folder))
    io = np.load(folder / "io.npz")
    for suffix in ("", "_large") if "image_large" in io else ("",):
        np.testing.assert_allclose(model(io[f"image{suffix}"]), io[f"logits{suffix}"], 0, 1e-4)


def test_resized_position_table(reference):
    folder = reference / "golden" / "vit_google"
    params = vit_jax.load(folder / "weights.npz", image_size=56).variables["params"]
    table = params["Transformer"]["posembed_input"]["pos_embedding"]
    np.testing.assert_allclose(table, np.load(folder / "io.npz")["pos_embedding_large"], 0, 1e-6)


@pytest.mark.slow
def test_five_updates(reference):
    folder = reference / "golden" / "finetune_steps"
    io, weights = np.load(folder / "io.npz"), read_weights(str(folder / "weights.npz"), {})
    settings = Settings(base_lr=0.03, warmup_steps=2)
    schedule = make_schedule(settings, 5)
    optimizer = make_optimizer(settings, roles_of)
    task = Classification(weights.module, weights.preprocessing, range(10))
    update = make_update(task, optimizer, 2, LAYOUTS["pmap"])
    first = State(np.int32(0), weights.params, jax.jit(optimizer.init)(weights.params))
    state, schedule = parallel.replicate(first), jax.jit(schedule)
    for step in range(5):
        batch = {
            "image": (io["batch_images"][step] + 1) * 127.5,  # The step normalises it again.
            "label": io["batch_labels"][step].argmax(-1),
            "mask": np.ones(8, bool),
        }
        rates = Hyperparameters(
            *map(np.float32, Hyperparameters.of(settings)._replace(lr=schedule(step)))
        )
        given = parallel.replicate(StepConstants({}, rates, np.int32(0)))
        state, losses = update(state, parallel.replicate(batch), given)
        assert parallel.unreplicate(losses[TOTAL]) == pytest.approx(io["losses"][step], abs=1e-4)
        assert schedule(step) == pytest.approx(io["learning_rates"][step], abs=1e-8)

    final = read_weights(str(folder / "final.npz"), {}).params
    ours, first, last = (
        np.concatenate([x.ravel() for _, x in sorted(flatten(params).items())])
        for params in (parallel.unreplicate(state.params), weights.params, final)
    )
    assert np.linalg.norm(ours - last) / np.linalg.norm(last - first) < 5e-4


@pytest.mark.hub
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.slow
def test_published_weights_on_photographs(real_data, command, precision):
    photos = real_data("photos")
    stored = np.load(photos / "vit_b16_logits.npz")
    expected = dict(zip(stored["files"], stored["logits"].argmax(-1), strict=True))
    flags = ["--model=hf://google/vit-base-patch16-224", f"--precision={precision}", "--json"]
    outcome = command("predict", *flags, photos)
    results = [json.loads(line) for line in outcome.out.splitlines()]
    assert len(results) == 50, outcome.err
    agreeing = [
        result["predictions"][0]["index"] == expected[result["file"].rpartition("/")[2]]
        for result in results
    ]
    assert sum(agreeing) >= 49


@pytest.mark.hub
@pytest.mark.slow
def test_published_attention_beside_transformers(real_data):
    """ViT-B/16 magnifies rounding so much that this needs the code that a user's compiler makes."""
    transformers = pytest.importorskip("transformers", reason="`make reference` installs it")
    import torch

    name = "google/vit-base-patch16-224"
    model = vit_jax.load(f"hf://{name}")
    images = model.preprocess(sorted(real_data("photos").glob("*.png"))[:2])
    peer = transformers.ViTForImageClassification.from_pretrained(name, attn_implementation="eager")
    with torch.no_grad():  # In float32, its own rounding nears 1e-4 on the first of these.
        pixels = torch.tensor(images).permute(0, 3, 1, 2).double()
        theirs = peer.double()(pixels, output_attentions=True).attentions
    np.testing.assert_allclose(model.attention(images), np.stack(theirs), 0, 1e-4)
