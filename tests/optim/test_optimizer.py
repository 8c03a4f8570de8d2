import functools

import jax
import numpy as np
import optax
import pytest

import vit_jax
from tests.samples import first_changes, random_params, read_results, scheduled_optimizer, tiny_vit
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import Settings
from vit_jax.optim import averaging
from vit_jax.tasks.classification.losses import Classification


def test_muon_matches_optaxs_on_each_kernel_as_a_matrix():
    rng = np.random.default_rng(0)
    shapes = {"query": (12, 2, 3), "out": (2, 3, 12), "conv": (3, 3, 2, 8), "head": (12, 3)}
    matrices = {"query": (12, 6), "out": (6, 12), "conv": (18, 8), "head": (36,)}
    settings = Settings(
        optimizer="muon", optim_dtype="float32", grad_norm_clip=0, precision="float32"
    )
    ours, theirs = (
        scheduled_optimizer(settings, lambda _: 1.0),
        optax.contrib.muon(1, consistent_rms=0.2),
    )

    def kernels(shapes, arrays):
        return {name: {"kernel": arrays[name].reshape(shape)} for name, shape in shapes.items()}

    gradient = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    params, flat = kernels(shapes, gradient), kernels(matrices, gradient)
    changes, expected = first_changes(ours, params, params), first_changes(theirs, flat, flat)
    expected["head/kernel"] = -np.sign(gradient["head"])  # Adam's first step.
    for name, array in changes.items():
        np.testing.assert_allclose(array.ravel(), expected[name].ravel(), atol=1e-4, err_msg=name)


def test_the_average_weights_each_update_by_its_age():
    optimizer = scheduled_optimizer(Settings(ema_decay=0.5, grad_norm_clip=0), lambda _: 1.0)
    params = {"a": {"bias": np.float32([100])}}
    state, seen = optimizer.init(params), []
    for gradient in (1, -3, 8):
        changes, state = optimizer.update({"a": {"bias": np.float32([gradient])}}, state, params)
        params = optax.apply_updates(params, changes)
        seen.append(params["a"]["bias"][0])
    average, rest = averaging.swap_ema(params, state)
    assert average["a"]["bias"] == pytest.approx(np.average(seen, weights=[1, 2, 4]))
    assert averaging.swap_ema(average, rest)[0] is params


def test_the_average_is_what_is_scored_and_loaded(train, trained, colours, command):
    assert train("--config.ema_decay=0.9").status == 0
    flags = [f"--model={train.workdir}", f"--dataset={colours}", "--json", "--precision=float32"]
    loss = read_results(train.workdir)["loss"]
    assert command("eval", *flags).json()["loss"] == pytest.approx(loss, 1e-5)
    assert loss > 1.1 * read_results(trained)["loss"]  # It lags behind the last weights.
    assert vit_jax.load(train.workdir).module == vit_jax.load(trained).module


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_losses_with_smoothing_match_torch(loss):
    torch = pytest.importorskip("torch")
    module = tiny_vit(num_layers=1)
    params, labels = random_params(module), np.array([2, 0])
    pixels = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
    task = Classification(module, Preprocessing((16, 16)), range(3), loss, label_smoothing=0.3)
    actual = jax.jit(task.losses)(params, {"image": pixels, "label": labels}, jax.random.key(0))

    apply = jax.jit(functools.partial(module.apply, train=False))
    logits = torch.tensor(np.array(apply({"params": params}, pixels / 127.5 - 1)))
    functional = torch.nn.functional
    if loss == "softmax":
        expected = functional.cross_entropy(
            logits, torch.tensor(labels), reduction="none", label_smoothing=0.3
        )
    else:
        targets = torch.tensor([[0.1, 0.1, 0.8], [0.8, 0.1, 0.1]])
        expected = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        expected = expected.sum(1)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
