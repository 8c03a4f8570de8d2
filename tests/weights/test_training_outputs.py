"""Loading what a torch run leaves behind, with a config or without one."""

import argparse
import json
import logging
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import vit_jax
from tests.twins import assert_close, images_of, nchw, peer, randomised, saved
from tests.write_peer_fixtures import FOLDER, RESNET_WIDTH
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten
from vit_jax.weights.sources import read_weights

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}


def test_odd_values_in_timms_config(tmp_path):
    folder = shutil.copytree(FOLDER / "timm_vit", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"] |= {"input_size": None}
    (folder / "config.json").write_text(json.dumps(config))
    weights = read_weights(str(folder), {})
    assert weights.preprocessing.size == weights.module.image_size
    config["pretrained_cfg"] |= {"mean": 0.5}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="mean is not a list"):
        read_weights(str(folder), {})


def test_googles_file_takes_another_patch_size(tmp_path):
    source = read_weights(str(FOLDER / "timm_vit"), {})
    np.savez(tmp_path / "w.npz", **flatten(source.params))
    ours = read_weights(f"{tmp_path}/w.npz#patch_size=4#position_resize=bicubic", {})
    expected = read_weights(str(FOLDER / "timm_vit"), {"patch_size": 4})
    assert ours.module.patch_size == (4, 4) != source.module.patch_size
    np.testing.assert_equal(flatten(ours.params), flatten(expected.params))


def test_a_folder_with_a_config_and_a_checkpoint(tmp_path):
    source, folder = FOLDER / "timm_vit", tmp_path / "run#2"
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    saved(folder / "best.pth.tar", {"model": load_file(source / "model.safetensors")})
    (folder / "._best.pth.tar").write_bytes(b"stray")
    np.testing.assert_equal(*(flatten(read_weights(str(x), {}).params) for x in (folder, source)))
    shutil.copy(folder / "best.pth.tar", folder / "last.pth.tar")
    with pytest.raises(UserError, match=r"name one of best\.pth\.tar, last"):
        vit_jax.load(folder)


def assert_twin(theirs, source, size=(32, 32)):
    model = vit_jax.load(source)
    assert_close(model(images_of(*size)), theirs(nchw(images_of(*size))))
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"global_pool": "avg", "init_values": 1.0, "mlp_ratio": 2.7},
        {"reg_tokens": 2, "no_embed_class": True, "qk_norm": True, "qkv_bias": False},
        pytest.param({"class_token": False, "global_pool": "map"}, marks=pytest.mark.slow),
    ],
)
def test_a_bare_vit_of_timm(tmp_path, caplog, options):
    theirs = randomised(peer("timm").create_model("vit_tiny_patch16_224", **VIT | options))
    path = saved(tmp_path / "w.pth", theirs.state_dict())
    with pytest.raises(UserError, match="#num_heads=N"):
        vit_jax.load(path)
    assert_twin(theirs, f"{path}#num_heads=2#gelu=exact")
    assert "preprocessing is assumed" in caplog.text


def test_a_checkpoint_of_timms_script_tells_its_own_architecture(tmp_path):
    name = "vit_base_patch16_clip_quickgelu_224"
    theirs = randomised(peer("timm").create_model(name, num_classes=3, **VIT))
    args = argparse.Namespace(model=f"{name}.openai", model_kwargs=VIT, mean=[0.1], crop_pct=0.8)
    tree = {"arch": args.model, "args": args, "state_dict": theirs.state_dict()}
    pp = assert_twin(theirs, saved(tmp_path / "last.pth.tar", tree)).preprocessing
    assert (pp.size, pp.mean, pp.crop_fraction) == ((32, 32), (0.1,) * 3, 0.8)


def test_a_bare_vit_of_torchvision(tmp_path):
    theirs = randomised(peer("torchvision").models.VisionTransformer(32, 8, 2, 2, 16, 24))
    assert_twin(theirs, f"{saved(tmp_path / 'w.pth', theirs.state_dict())}#num_heads=2")


@pytest.mark.parametrize("case", ["timm_resnet_basic", "timm_resnet_bottleneck", "timm_pvt_v2"])
def test_a_bare_pyramid(tmp_path, case):
    narrow = {"width": RESNET_WIDTH, "inner_width": RESNET_WIDTH} if "resnet" in case else {}
    expected = read_weights(str(FOLDER / case), narrow)
    untold = {x: getattr(expected.module, x) for x in ("num_heads", "sr_ratios") if not narrow}
    weights = read_weights(shutil.copy(FOLDER / case / "model.safetensors", tmp_path), untold)
    assert weights.module == expected.module
    np.testing.assert_equal(flatten(weights.params), flatten(expected.params))


FILES = {
    "timm-train-pth-tar": "model_best.pth.tar",
    "bare-vit-pth": "checkpoint.pth#num_heads=2",
    "dino-full-checkpoint": "checkpoint.pth#num_heads=2",
    "torchvision-vit": "vit.pth#num_heads=2",
    "peft-adapter": "adapter",
}


def test_files_as_users_have_them(real_data, caplog, command):
    root = real_data("users") / "weights"
    cases, models = sorted(path.name for path in root.iterdir()), {}
    assert len(cases) == 14
    for case in cases:
        caplog.clear()
        source, expected = root / case / FILES.get(case, ""), np.load(root / case / "io.npz")
        with caplog.at_level(logging.INFO, "vit_jax"):
            models[case] = vit_jax.load(source)
        assert_close(models[case](expected["image"]), expected["logits"])
        if "logits_without_ema" in expected:
            assert "averaged" in caplog.text
            raw = vit_jax.load(f"{source}#raw")
            assert_close(raw(expected["image"]), expected["logits_without_ema"])
        assert ("preprocessing is assumed" in caplog.text) == (".pth" in source.name)

    assert models["dino-full-checkpoint"].module.num_classes == 0
    assert models["timm-old-label-key"].labels == ("circle", "square", "stripe")
    folder = root / "hf-multi-label"
    assert models["timm-grey-input"].preprocess([folder / "a.png"]).shape == (1, 32, 32, 1)
    assert len(models["timm-grey-input"].predict([folder / "a.png"])[0]["predictions"]) == 3
    answer = command(
        "predict", f"--model={folder}", "--json", "--precision=float32", folder / "a.png"
    ).json()
    chances = {x["label"]: x["probability"] for x in answer["predictions"]}
    assert chances == pytest.approx(json.loads((folder / "expected.json").read_text()), abs=1e-4)
