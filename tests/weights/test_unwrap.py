"""Finding the model in a checkpoint, among wrappers, prefixes and averages."""

import argparse
import enum
import logging
import pathlib

import numpy as np
import pytest

import vit_jax
from tests.twins import peer, saved
from vit_jax.errors import UserError
from vit_jax.weights.reader import OpenedSource

NAMES = ("cls_token", "blocks.0.norm1.weight")
RAW, AVERAGE, OTHER = 1.0, 2.0, 3.0


class Stage(enum.Enum):
    FIT = 1


def state(value, prefix=""):
    return {prefix + name: np.full(2, value, np.float32) for name in NAMES}


def found(path, part=None):
    arrays = OpenedSource(path, part).arrays
    assert arrays.keys() == {*NAMES}
    return arrays["cls_token"][0]


ONE = np.ones(1, np.float32)
BOTH = {
    "timm.pth.tar": {"state_dict": state(RAW), "state_dict_ema": state(AVERAGE, "module.")},
    "torchvision.PTH": {
        "model": state(RAW),
        "model_ema": state(AVERAGE, "module.") | {"n_averaged": ONE},
    },
    "nested.pt": {"run": {"net": state(RAW), "ema": {"module": state(AVERAGE), "updates": 3}}},
    "lightning.ckpt": {
        "state_dict": state(AVERAGE, "model.") | {"criterion.weight": ONE},
        "current_model_state": state(RAW, "model."),
    },
    "mmengine.pth": {
        "meta": {},
        "state_dict": state(AVERAGE),
        "ema_state_dict": state(RAW, "module.") | {"steps": ONE},
    },
    "own_meta.pth": {"meta": {}, "state_dict": state(RAW), "ema_state_dict": state(AVERAGE)},
    "other_word.pth": {"model": state(RAW), "EMA_weights": state(AVERAGE), "schema": state(OTHER)},
    "other_words.pth": {"vit_b": state(RAW), "swa_model": state(AVERAGE, "module.")},
    "inside.safetensors": state(RAW, "module.") | state(AVERAGE, "ema.module."),
    "own_names.safetensors": state(RAW, "encoder.") | state(AVERAGE, "encoder_ema."),
    "side_by_side.ckpt": {"state_dict": state(RAW, "model.") | state(AVERAGE, "model_ema.module.")},
    "flat.safetensors": state(RAW, "online_model.") | state(AVERAGE, "ema_model.") | {"step": ONE},
    "dino.pth": {
        "student": state(RAW, "module.backbone.") | {"module.head.mlp.0.weight": ONE},
        "teacher": state(AVERAGE, "backbone.") | {"head.last_layer.weight_g": ONE},
        "dino_loss": {"center": ONE},
    },
}


@pytest.mark.parametrize("name", BOTH)
def test_the_average_is_taken_and_the_raw_weights_can_be_asked_for(tmp_path, caplog, name):
    path = saved(tmp_path / name, BOTH[name])
    with caplog.at_level(logging.INFO, "vit_jax"):
        assert found(path) == AVERAGE
    assert "averaged" in caplog.text
    assert found(path, "raw") == RAW


@pytest.mark.parametrize("suffix", [".bin", ".safetensors"])
@pytest.mark.parametrize("prefix", ["_orig_mod.module.", "model._orig_mod.", "net.my_encoder."])
def test_a_prefix(tmp_path, suffix, prefix):
    assert found(saved(tmp_path / f"w{suffix}", state(RAW, prefix))) == RAW


def test_an_unknown_models_names_are_left_alone(tmp_path):
    path = saved(tmp_path / "w.safetensors", {"net.0.weight": ONE, "net.1.weight": ONE})
    assert OpenedSource(path).arrays.keys() == {"net.0.weight", "net.1.weight"}


def test_other_objects_are_passed_over(tmp_path):
    torch, loop = peer("torch"), {}
    loop["self"] = loop
    others = [pathlib.Path("a"), {Stage.FIT: {Stage.FIT}}, np.arange(3), torch.nn.ReLU(), loop]
    others += [torch.ones(2, dtype=torch.complex64), argparse.Namespace(device=torch.device("cpu"))]
    optimizer = {"state": {0: {"step": ONE}}, "mine": {"step": ONE}}
    tree = {"my_vit": state(RAW), "optimizer_state_dict": optimizer, "others": others}
    assert found(saved(tmp_path / "w.ckpt", tree)) == RAW


def test_a_part_is_asked_for_where_there_is_doubt(tmp_path):
    path = saved(tmp_path / "w.pt", {"left": state(RAW), "right": state(OTHER)})
    with pytest.raises(UserError, match=r"several state dicts \(left, right\).*#left"):
        vit_jax.load(path)
    assert found(path, "right") == OTHER
    with pytest.raises(UserError, match="no part called middle"):
        vit_jax.load(f"{path}#left.middle")
    path = saved(path, {"model": state(OTHER, "body.") | {"top.weight": ONE}})
    with pytest.raises(UserError, match="#body"):
        vit_jax.load(path)
    assert found(path, "body") == found(path, "model.body") == OTHER
    with pytest.raises(UserError, match="only averaged"):
        found(saved(path, {"state_dict_ema": state(AVERAGE)}), "raw")


def test_a_teacher_that_classifies_is_not_taken_for_an_average(tmp_path):
    tree = state(RAW, "student.") | state(OTHER, "teacher.") | {"teacher.head.weight": ONE}
    for path in (
        saved(tmp_path / "w.safetensors", tree),
        saved(tmp_path / "w.pt", {"student": state(RAW), "teacher": {"head.weight": ONE}}),
    ):
        with pytest.raises(UserError, match=r"\(student, teacher\)"):
            found(path)
        assert found(path, "student") == RAW
    assert found(saved(path, {"model": state(RAW), "teacher": state(OTHER)})) == RAW


def test_an_average_that_cannot_be_read_is_refused(tmp_path):
    arrays = [peer("torch").ones(2)]
    for name, average in {
        "EMACallback": {"callbacks": {"EMACallback": state(AVERAGE)}},
        "ema_params": {"ema_params": arrays},
        "ema": {"ema": {"decay": 0.9, "shadow_params": arrays}},
    }.items():
        path = saved(tmp_path / "w.pt", {"model": state(RAW), **average})
        with pytest.raises(UserError, match=f"{name} seems to hold averaged.*#raw"):
            found(path)
        assert found(path, "raw") == found(path, "model") == RAW
    assert found(saved(path, {"model": state(RAW), "ema": {"decay": ONE}})) == RAW
