import re

import jax
import numpy as np
import pytest

from tests.samples import TINY_RUN, params_of
from vit_jax import models
from vit_jax.models.cost import multiply_accumulates
from vit_jax.models.params.tree import nest, param_shapes


def test_a_dry_run_describes_the_run_and_writes_nothing(train, trained):
    outcome = train("--dry_run")
    parameters = sum(x.size for x in params_of(trained).values())
    assert f"Parameters: {parameters:,}\n" in outcome.out
    assert "Steps: 12 of 8 images (2.0 epochs), with 1 of warm-up" in outcome.out
    state = float(re.search(r"optimizer state: ([\d.]+) MB", outcome.out)[1])
    assert state == round(parameters * (4 + 2 + 4) / 1e6, 1)
    assert not train.workdir.exists()


def test_a_dry_run_checks_the_data_and_needs_no_workdir(command, colours):
    flags = [*TINY_RUN, f"--config.dataset={colours}", "--dry_run"]
    assert "no split 'dev'" in command(*flags, "--config.pp.test=dev").refusal()
    assert "in pairs" in command(*flags, "--config.batch=7", "--config.aug.mixup=1").refusal()


def cost(name, size, classes):
    module = models.get_model(name, image_size=size, num_classes=classes)
    shapes = param_shapes(module).items()
    params = {key: jax.ShapeDtypeStruct(shape, np.float32) for key, shape in shapes}
    return sum(x.size for x in params.values()), multiply_accumulates(module, nest(params))


@pytest.mark.parametrize(
    ("name", "billions"), [("ViT-B_16", 17.6), ("pvt_tiny", 1.9), ("pvt_v2_b1", 2.1)]
)
def test_multiply_accumulates_are_the_papers(name, billions):
    assert cost(name, 224, 1000)[1] / 1e9 == pytest.approx(billions, abs=0.07)


def test_the_small_data_model_is_within_its_budget():
    parameters, arithmetic = cost("ViT-Mini_conv", 32, 10)
    assert parameters <= 4e6
    assert arithmetic <= 0.3e9
