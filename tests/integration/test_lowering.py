"""Each shipped recipe's step, assembled as its run would be, lowers for CUDA and for a TPU.

Models keep their widths and their image sizes, and lose all but a block or two.
"""

import dataclasses
import re

import jax
import numpy as np
import pytest

from tests.accelerators import FUSED_ATTENTION, HOST_CALLS, standing_in_for
from tests.samples import flags_of, settings_of
from tests.scenes import coco_folder, label_folder
from vit_jax import models
from vit_jax.models.params.tree import abstract_params
from vit_jax.recipes.files import shipped
from vit_jax.training.memory import first_step
from vit_jax.training.run import check_settings, set_up_run
from vit_jax.training.run_cache import RunCache
from vit_jax.weights import weights

pytestmark = pytest.mark.slow

# What a recipe needs beside class folders: its argument, and some keys. A value that is the name
# of one of the `inputs` stands for its path.
FROM_A_FILE = {"pretrained": "backbone"}
DETECTOR = {"pretrained": "", "dataset": "objects"}
NEEDS = {
    "augreg": (":B_16", FROM_A_FILE),
    "distil": ("", {"teacher": "teacher"}),
    "mae": ("", {"mae__decoder_layers": 1}),
    "mae_finetune": ("", FROM_A_FILE),
    "finetune": (":lora", FROM_A_FILE),
    "vit": (":b16,cifar10", FROM_A_FILE),
    "vtab": ("", FROM_A_FILE | {"tasks": "", "sweep": ""}),
    "detr": ("", DETECTOR | {"head__encoder_layers": 1, "head__decoder_layers": 1}),
    "mask_rcnn": ("", DETECTOR),
    "retinanet": ("", DETECTOR | {"sharding": "fsdp"}),
    "semantic_fpn": (
        "",
        {"pretrained": "", "dataset": "maps", "head__num_classes": 4, "head__ignore_label": 255},
    ),
}


@pytest.fixture(scope="module", params=["cuda", "tpu"])
def platform(request, inputs):
    """The inputs are made first, since one of them is trained here."""
    with standing_in_for(request.param):
        yield request.param


@pytest.fixture(scope="module")
def inputs(colours, backbone, trained, tmp_path_factory):
    objects, maps = (make(tmp_path_factory.mktemp("data")) for make in (coco_folder, label_folder))
    sources = {"backbone": backbone, "teacher": trained}
    return {"colours": colours, "objects": objects, "maps": maps, **sources}


def shallow(module):
    depths = {"depths": (1, 0, 0, 1)} if hasattr(module, "depths") else {"num_layers": 1}
    return models.with_fields(module, **depths)


def zeros(module, seed, size):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), abstract_params(module, size))


@pytest.mark.parametrize("recipe", sorted(shipped().keys() - {"repeat", "mixer_base16_cifar10"}))
def test_a_recipes_step_lowers(platform, recipe, inputs, monkeypatch):
    argument, keys = NEEDS.get(recipe, ("", {}))
    keys = {key: inputs.get(x, x) for key, x in ({"dataset": "colours"} | keys).items()}
    settings = settings_of(f"--config={recipe}{argument}", *flags_of(**keys))
    settings = dataclasses.replace(settings, batch=2 * settings.accum_steps, workers=1)
    if name := settings.model.model_name:
        monkeypatch.setitem(models.VARIANTS, name, shallow(models.VARIANTS[name]))
    monkeypatch.setattr(weights, "init_params", zeros)
    check_settings(settings)
    # A single block drops no paths, so this key would be reported as unused.
    inherited = settings.inherited_keys | {"model.drop_path_rate"}
    settings = dataclasses.replace(settings, inherited_keys=inherited)
    update, arguments, _ = first_step(set_up_run(settings, None, None, RunCache(is_dry_run=True)))
    program = jax.jit(update).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()

    calls = set(re.findall(r'custom_call @"?(__cudnn[\w$]+)', program))
    assert calls == (FUSED_ATTENTION if platform == "cuda" else set())
    assert re.search(r"dot_general.*xbf16>", program) and "xf64>" not in program
    assert not re.search(HOST_CALLS, program)
    if settings.head.name not in (None, "detr"):  # A CPU has an FPN as products of matrices.
        assert "stablehlo.convolution" in program
