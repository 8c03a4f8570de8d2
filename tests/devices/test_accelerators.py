"""What a CPU can check of the GPU and TPU paths: that the training step lowers for them."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.accelerators import HOST_CALLS, standing_in_for
from tests.samples import params_of, random_params, settings_of, tiny_pvt, tiny_vit
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, Settings
from vit_jax.data.augment import batch_augment
from vit_jax.devices import determinism, kernel_check, parallel
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.errors import UserError
from vit_jax.models.params.roles import roles_of
from vit_jax.ops import attention, hardware
from vit_jax.ops.detection.roi_align import crop_bitmaps
from vit_jax.optim.optimizer import Hyperparameters, make_optimizer
from vit_jax.tasks.classification.losses import Classification
from vit_jax.training.run import check_settings
from vit_jax.training.step import State, StepConstants, make_update

MODULES = {
    "197 tokens": tiny_vit(patch_size=16, image_size=224, num_layers=2, dropout_rate=0.1),
    "49 keys": tiny_pvt("pvt_v2_b0", image_size=224),
}


@pytest.fixture(params=["cuda", "tpu"])
def platform(request):
    with standing_in_for(request.param):
        yield request.param


def lowered(task, batch, platform, sharding="pmap"):
    settings, layout = Settings(optimizer="adamw"), LAYOUTS[sharding]
    optimizer = make_optimizer(settings, roles_of)
    update = make_update(task, optimizer, 1, layout)
    params = random_params(task.module)
    state = State(np.int32(0), params, jax.eval_shape(optimizer.init, params))
    given = StepConstants(
        {}, Hyperparameters(*map(np.float32, Hyperparameters.of(settings))), np.int32(0)
    )
    inputs = layout.abstract(state), layout.fed(parallel.replicate(batch)), layout.abstract(given)
    return jax.jit(update).trace(*inputs).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("name", "sharding", "aug"),
    [
        ("197 tokens", "pmap", AugmentSettings()),
        ("49 keys", "pmap", AugmentSettings("timm", erase=0.25, mixup=0.8, cutmix=1.0)),
        ("197 tokens", "fsdp", AugmentSettings("big_vision", mixup=0.2)),
    ],
)
@pytest.mark.slow
def test_the_step_lowers_with_no_call_to_the_host(platform, name, sharding, aug):
    module = MODULES[name].clone(precision="bfloat16")
    task = Classification(module, Preprocessing(), range(3), aug=aug)
    batch = {
        "image": np.zeros((2, 224, 224, 3), np.uint8),
        "label": np.zeros(2, np.int32),
        "mask": np.ones(2, np.bool_),
        **batch_augment.draw(aug, 2, (224, 224), np.random.default_rng(0)),
    }
    program = lowered(task, batch, platform, sharding)
    calls = set(re.findall(r'custom_call @"?([\w$]+)', program))
    assert {call for call in calls if "cudnn" in call} == (
        {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"} if platform == "cuda" else set()
    )
    if platform == "cuda":  # The gradient reuses the forward pass, and never repeats it.
        assert program.count('fmhaSoftmax"') == program.count('fmhaSoftmaxBackward"')
    assert not re.search(HOST_CALLS, program)
    assert ("stablehlo.convolution" in program) == (name == "49 keys")


@pytest.mark.parametrize("platform", ["cuda"], indirect=True)
def test_cudnn_is_told_the_lengths_at_64_keys_modulo_128(platform):
    def masks(keys):
        x = np.zeros((2, keys, 1, 64), np.float32)
        gradient = jax.jit(jax.grad(lambda x: attention.attention(x, x, x, "bfloat16").sum()))
        program = gradient.trace(x).lower(lowering_platforms=(platform,)).as_text()
        return re.findall(r"mask_type\W+22: \W+22([A-Z_]+)", program)

    assert masks(64) == masks(192) == ["PADDING"] * 2
    assert masks(128) == ["NO_MASK"] * 2


@pytest.fixture
def cudnn(monkeypatch):
    """XLA's attention stands in for cuDNN's, under `spoil`. `calls` has each one's batch."""
    library, kernel = jax.nn.dot_product_attention, SimpleNamespace(calls=[], spoil=lambda x: x)

    def stand_in(query, key, value, key_value_seq_lengths, implementation):
        kernel.calls.append(len(query))
        operands = (x.astype(jnp.float32) for x in (query, kernel.spoil(key), value))
        lengths = None if getattr(kernel, "leaks", False) else key_value_seq_lengths
        return library(*operands, key_value_seq_lengths=lengths).astype(query.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(hardware, "is_ampere_or_newer", lambda: True)
    monkeypatch.setattr(kernel_check, "_VERDICTS", {})
    return kernel


@jax.custom_vjp
def with_nan_gradient(x):
    return x


with_nan_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * jnp.nan,))


with_only_a_gradient = jax.custom_vjp(lambda x: x)
with_only_a_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))


def unsupported(_):
    raise NotImplementedError("No kernel.\nDetails.")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({}, ""),
        ({"leaks": True}, "the output is off by"),
        ({"spoil": unsupported}, "(No kernel.)"),
    ],
)
def test_each_shape_is_checked_once(cudnn, caplog, fault, words):
    vars(cudnn).update(fault)
    shape = attention.Shape(2, 6, 197, 2, 8)
    assert kernel_check.is_sound(shape) == (not fault) and set(cudnn.calls) == {2}
    cudnn.calls.clear()
    assert kernel_check.is_sound(shape) == (not fault) and not cudnn.calls
    assert len(caplog.records) == len(fault) and words in caplog.text


@pytest.mark.slow
def test_a_run_falls_back_from_a_faulty_kernel_and_a_key_turns_it_off(cudnn, train, tmp_path):
    cudnn.spoil = with_nan_gradient
    keys = ["precision=bfloat16", "model.hidden_size=16", "total_steps=2"]
    flags = [f"--config.{key}" for key in keys]
    off = train(*flags, "--config.fused_attention=False", f"--workdir={tmp_path}/off")
    assert off.status == 0 and "Attention kernel: xla" in off.err and not cudnn.calls

    run = train(*flags)
    (line,) = [line for line in run.err.splitlines() if "cuDNN" in line]
    assert run.status == 0 and "2 keys and heads of 8 (the gradient of the key is not" in line
    jax.tree.map(np.testing.assert_array_equal, *map(params_of, (train.workdir, tmp_path / "off")))


def test_mask_targets_take_little_memory_on_an_accelerator(monkeypatch):
    rng = np.random.default_rng(0)
    corners = np.sort(rng.uniform(0, 40, (19, 2, 2)), axis=1).reshape(-1, 4).astype(np.float32)
    small = rng.integers(256, size=(3, 40, 5), dtype=np.uint8), rng.integers(3, size=19), corners

    def fresh():
        return jax.jit(lambda *inputs: crop_bitmaps(*inputs, 28))

    one_by_one = fresh()(*small)
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    np.testing.assert_allclose(fresh()(*small), one_by_one, atol=1e-6)
    coco = np.zeros((2, 800, 168), np.uint8), np.zeros(256, int), np.zeros((256, 4), np.float32)
    assert fresh().lower(*coco).compile().memory_analysis().temp_size_in_bytes < 100e6


def test_the_fused_kernel_has_every_derivative(cudnn):
    cudnn.spoil = with_only_a_gradient
    rng = np.random.default_rng(0)
    x, direction = rng.normal(size=(2, 2, 5, 2, 8)).astype(np.float32)

    def derivatives(precision):
        def loss(x):
            return jnp.sin(attention.attention(x, 0.5 * x, x[::-1], precision)).sum()

        def all_of(x):
            slope = jax.jvp(loss, (x,), (direction,))[1]
            gradient, forward = jax.jvp(jax.grad(loss), (x,), (direction,))
            reverse = jax.grad(lambda x: jnp.vdot(jax.grad(loss)(x), direction))(x)
            return slope, gradient, forward, reverse

        # On a CPU without bfloat16, JAX 0.10 hands a GPU's products to a library that lacks them.
        return jax.jit(all_of, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""})(x)

    for ours, exact in zip(derivatives("bfloat16"), derivatives("float32"), strict=True):
        assert np.linalg.norm(ours - exact) < 0.03 * np.linalg.norm(exact)
    assert cudnn.calls


def test_a_gpu_is_deterministic_only_with_xlas_flag(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    settings = settings_of("--config=demo", "--config.deterministic")
    with hardware.as_on_gpu("H100"):
        with pytest.raises(UserError, match="set XLA_FLAGS=--xla_gpu_deterministic_ops=true"):
            check_settings(settings)
        determinism.set_flag()
        check_settings(settings)
