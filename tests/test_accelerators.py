"""What a CPU can check of the GPU and TPU paths: that the training step lowers for them."""

import re

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from tests.samples import random_params, tiny_pvt, tiny_vit
from tests.scenes import TINY_HEADS
from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, Settings
from vit_jax.data import augment
from vit_jax.devices import parallel
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.ops import hardware
from vit_jax.optim.optimizer import make_optimizer, make_schedule
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.dense import DensePrediction
from vit_jax.training.step import State, make_update

HOST_CALLS = r"callback|stablehlo\.(send|recv|infeed|outfeed)"
MODULES = {
    "197 tokens": tiny_vit(patch_size=16, image_size=224, num_layers=2, dropout_rate=0.1),
    "49 keys": tiny_pvt("pvt_v2_b0", image_size=224),
}


@pytest.fixture(params=["cuda", "tpu"])
def platform(request, monkeypatch):
    """Stands in for an H100 with cuDNN 9, or for a TPU."""
    cuda = request.param == "cuda"
    monkeypatch.setattr(hardware, "platform", lambda: "gpu" if cuda else "tpu")
    monkeypatch.setattr(hardware, "is_ampere_or_newer", lambda: cuda)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(
        fused_attention_stablehlo, "is_cuda_compute_capability_equal", lambda name: name == "9.0"
    )
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


def lowered(task, batch, platform, sharding="pmap"):
    settings, layout = Settings(optimizer="adamw"), LAYOUTS[sharding]
    optimizer = make_optimizer(settings, make_schedule(settings, 10))
    update = make_update(task, optimizer, 1, seed=0, layout=layout)
    params = random_params(task.module)
    state = State(np.int32(0), params, jax.eval_shape(optimizer.init, params))
    inputs = layout.abstract(state), layout.fed(parallel.replicate(batch))
    return jax.jit(update).trace(*inputs).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("name", "sharding", "aug"),
    [
        ("197 tokens", "pmap", AugmentSettings()),
        ("49 keys", "pmap", AugmentSettings("timm", erase=0.25, mixup=0.8, cutmix=1.0)),
        ("197 tokens", "fsdp", AugmentSettings("big_vision", mixup=0.2)),
    ],
)
def test_the_step_lowers_with_no_call_to_the_host(platform, name, sharding, aug):
    module = MODULES[name].clone(precision="bfloat16")
    task = Classification(module, Preprocessing(), range(3), aug=aug)
    batch = {
        "image": np.zeros((2, 224, 224, 3), np.uint8),
        "label": np.zeros(2, np.int32),
        "mask": np.ones(2, np.bool_),
        **augment.draw(aug, 2, (224, 224), np.random.default_rng(0)),
    }
    program = lowered(task, batch, platform, sharding)
    calls = set(re.findall(r'custom_call @"?([\w$]+)', program))
    assert {call for call in calls if "cudnn" in call} == (
        {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"} if platform == "cuda" else set()
    )
    assert not re.search(HOST_CALLS, program)
    assert ("stablehlo.convolution" in program) == (name == "49 keys")


@pytest.mark.slow
@pytest.mark.parametrize("head", TINY_HEADS)
def test_a_dense_step_lowers_with_no_call_to_the_host(platform, head):
    module = models.with_head(tiny_vit(num_layers=1, patch_size=16, precision="bfloat16"), head)
    task = DensePrediction(models.with_fields(module, **TINY_HEADS[head]), Preprocessing())
    batch = {
        "image": np.zeros((2, 64, 96, 3), np.uint8),
        "size": np.full((2, 2), 64, np.int32),
        "mask": np.ones(2, np.bool_),
        "labels": np.zeros((2, 64, 96) if head == "semantic_fpn" else (2, 3), np.int32),
        "boxes": np.zeros((2, 3, 4), np.float32),
        "masks": np.zeros((2, 3, 64, 12), np.uint8),
    }
    program = lowered(task, batch, platform)
    assert "stablehlo.dot_general" in program and not re.search(HOST_CALLS, program)
