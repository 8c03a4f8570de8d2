"""What training leaves behind: wrappers, prefixes, averages, bare state dicts and adapters."""

import argparse
import enum
import json
import logging
import pathlib
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import vit_jax
from tests.twins import assert_close, images_of, nchw, peer, randomised
from tests.write_peer_fixtures import FOLDER, RESNET_WIDTH
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten
from vit_jax.weights.reader import Opened
from vit_jax.weights.sources import read_weights

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
NAMES = ("cls_token", "blocks.0.norm1.weight")
RAW, AVERAGE, OTHER = 1.0, 2.0, 3.0


class Stage(enum.Enum):
    FIT = 1


def state(value, prefix=""):
    return {prefix + name: np.full(2, value, np.float32) for name in NAMES}


def saved(path, tree):
    torch = peer("torch")

    def tensors(x):
        if isinstance(x, dict):
            return {key: tensors(value) for key, value in x.items()}
        return torch.tensor(x) if isinstance(x, np.ndarray) else x

    if path.suffix == ".safetensors":
        save_file(tree, path)
    else:
        torch.save(tensors(tree), path)
    return path


def found(path, part=None):
    arrays = Opened(path, part).arrays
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
    assert Opened(path).arrays.keys() == {"net.0.weight", "net.1.weight"}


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


QUERY = "Transformer/encoderblock_1/MultiHeadDotProductAttention_0/query/kernel"
LAYER = "base_model.model.vit.layers.1.attention.q_proj"


@pytest.fixture
def adapter(tmp_path):
    """Writes one of rank 4, whose BA is all ones, for a base with a pooler and no head."""
    shutil.copytree(FOLDER / "transformers_vit_headless", tmp_path / "base")
    (folder := tmp_path / "adapter").mkdir()

    def write(arrays=(), **settings):
        config = {"peft_type": "LORA", "base_model_name_or_path": "base", "lora_alpha": 8}
        (folder / "adapter_config.json").write_text(json.dumps(config | settings))
        factors = {f"{LAYER}.lora_A.weight": np.full((4, 18), 0.25)}
        factors[f"{LAYER}.lora_B.weight"] = np.ones((18, 4))
        save_file(factors | dict(arrays), folder / "adapter_model.safetensors")
        return str(folder)

    write.query = flatten(read_weights(str(tmp_path / "base"), {}).params)[QUERY]
    return write


@pytest.mark.parametrize(
    ("settings", "scale"),
    [({}, 2), ({"use_rslora": True}, 4), ({"alpha_pattern": {"proj": 1, "1.*q_proj": 2}}, 0.5)],
)
def test_an_adapters_scale(adapter, settings, scale):
    assert_close(
        flatten(read_weights(adapter(**settings), {}).params)[QUERY], adapter.query + scale
    )


def test_an_adapter_with_magnitudes_and_its_own_head(adapter):
    arrays = {f"{LAYER}.lora_magnitude_vector": np.full(18, 3.0)}
    arrays |= {"base_model.model.classifier.weight": np.ones((5, 18))}
    arrays |= {"base_model.model.classifier.bias": np.zeros(5)}
    weights = read_weights(adapter(arrays, use_dora=True), {})
    merged = adapter.query + 2
    assert_close(flatten(weights.params)[QUERY], 3 * merged / np.linalg.norm(merged, axis=0))
    assert (weights.module.num_classes, weights.module.representation_size) == (5, None)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_dora": True}, "use_dora"),
        ({"base_model_name_or_path": "/lost"}, "/lost, was not found"),
        ({"arrays": {f"{LAYER}.lora_B.weight": np.ones((17, 4))}}, "does not fit its base"),
        ({"arrays": {f"{LAYER}.lora_E": np.ones(4)}}, "extra"),
    ],
)
def test_an_adapter_that_cannot_be_merged(adapter, settings, named):
    with pytest.raises(UserError, match=named):
        vit_jax.load(adapter(**settings))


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
