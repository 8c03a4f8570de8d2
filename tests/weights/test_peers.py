"""Against timm, transformers and torch, on models that the tests make. Needs `make reference`."""

import argparse
import functools
import json
import re
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import vit_jax
from tests.samples import random_images
from tests.twins import nchw
from tests.write_peer_fixtures import CASES, FOLDER, write
from vit_jax.data.augment import crops
from vit_jax.data.augment.on_device import to_model_input
from vit_jax.errors import UserError
from vit_jax.ops.resize import resize
from vit_jax.weights.formats.pth import read_flat

REASON = "the reference extra is not installed; `make reference` installs it"
torch = pytest.importorskip("torch", reason=REASON)
timm = pytest.importorskip("timm", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 4}
PVT = {"depths": [1, 1, 2, 1], "embed_dims": [8, 16, 40, 64]}


def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval().requires_grad_(False)


def timm_folder(folder, name, **args):
    model = randomised(timm.create_model(name, num_classes=3, **args))
    config = {"label_names": ["ant", "bee", "cat"]}
    timm.models._hub.save_for_hf(model, folder, config, args, safe_serialization=True)
    return model


def assert_same_preprocessing(model, transform):
    for shape in ((333, 500), (401, 257)):
        pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
        pp = model.preprocessing
        ours = to_model_input(crops.render(crops.evaluation_view(pixels, pp), pp)[None], None, pp)
        theirs = np.asarray(transform(Image.fromarray(pixels))).transpose(1, 2, 0)
        levels = abs(ours[0] - theirs) * np.array(pp.std) * 255
        assert levels.max() < 0.01


@pytest.mark.parametrize("case", CASES)
def test_the_stored_models_and_outputs_are_the_peers(tmp_path, case):
    """test_peer_fixtures.py compares ours with those."""
    fresh, stored = write(case, tmp_path), FOLDER / case
    assert {x.name for x in fresh.iterdir()} == {x.name for x in stored.iterdir()}
    for path in fresh.glob("*.safetensors"):
        np.testing.assert_equal(load_file(path), load_file(stored / path.name))
    for path in fresh.glob("*.json"):
        ours, theirs = (json.loads(x.read_text()) for x in (stored / path.name, path))
        assert ours | {"transformers_version": ""} == theirs | {"transformers_version": ""}
    expected = np.load(stored / "outputs.npz")
    for name, array in np.load(fresh / "outputs.npz").items():
        np.testing.assert_allclose(array, expected[name], 0, 2e-5, err_msg=name)


def test_timms_preprocessing():
    config = timm.data.resolve_model_data_config(timm.create_model("pvt_v2_b0", **PVT))
    model = vit_jax.load(FOLDER / "timm_pvt_v2")
    assert_same_preprocessing(model, timm.data.create_transform(**config))


def test_transformers_preprocessing():
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    model = vit_jax.load(FOLDER / "transformers_vit")
    assert_same_preprocessing(model, lambda image: processor(image)["pixel_values"][0])


@pytest.mark.parametrize(
    "args", [{"global_pool": "max"}, {"dynamic_img_pad": True}, {"act_layer": "relu"}]
)
def test_timm_options_that_would_change_the_output_are_refused(tmp_path, args):
    timm_folder(tmp_path, "vit_tiny_patch16_224", **VIT, **args)
    with pytest.raises(UserError, match=next(iter(args))):
        vit_jax.load(tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@pytest.mark.slow
def test_published_resnets(reference, name):
    images, peer = random_images(1, 224, 200), timm.create_model(f"{name}.a1_in1k", pretrained=True)
    # ResNet-18 goes by its name. ResNet-50 is read from the folder of timm's own download.
    config = huggingface_hub.hf_hub_download(f"timm/{name}.a1_in1k", "config.json")
    model = vit_jax.load(name if name == "resnet18" else Path(config).parent)
    np.testing.assert_allclose(model(images), peer.eval()(nchw(images)).detach(), atol=1e-4)
    assert model.labels[1].startswith("goldfish")
    assert (model.preprocessing.crop_fraction, model.preprocessing.filter) == (0.95, "bicubic")


def test_resnext_in_training(tmp_path):
    peer = timm_folder(tmp_path, "resnext101_32x4d", layers=[1, 1, 1, 1]).train()
    model, images = vit_jax.load(tmp_path), random_images(4, 64, 50)
    apply = functools.partial(model.module.apply, train=True, mutable="batch_stats")
    logits, changed = jax.jit(apply)(model.variables, images)
    np.testing.assert_allclose(logits, peer(nchw(images)), atol=1e-4)
    ours, theirs = changed["batch_stats"]["stage4_block0"]["norm2"], peer.layer4[0].bn2
    np.testing.assert_allclose(ours["mean"], theirs.running_mean, atol=1e-5)
    np.testing.assert_allclose(ours["var"], theirs.running_var, atol=1e-5)


def authors_name(key):
    key = re.sub(r"^patch_embed\.", "stages.0.downsample.", key).replace("dwconv", "dwconv.dwconv")
    parts = {"downsample": "patch_embed", "blocks": "block", "norm": "norm"}
    return re.sub(r"stages\.(\d)\.(\w+)", lambda m: f"{parts[m[2]]}{int(m[1]) + 1}", key)


@pytest.mark.parametrize("zipped", [True, False])
def test_the_authors_training_checkpoint(tmp_path, zipped):
    peer = randomised(timm.create_model("pvt_v2_b0", num_classes=3, **PVT))
    state = {f"module.{authors_name(key)}": x for key, x in peer.state_dict().items()}
    path = tmp_path / "checkpoint.PTH"
    saved = {"model": state, "args": argparse.Namespace(lr=1), "best": np.float64(0.5)}
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    images = random_images(2, 32, 32)
    np.testing.assert_allclose(vit_jax.load(path)(images), peer(nchw(images)), 0, 1e-4)

    torch.save({key: x for key, x in state.items() if "block3.0." not in key}, tmp_path / "gap.pth")
    with pytest.raises(UserError, match=r"missing: block3\.0\."):
        vit_jax.load(tmp_path / "gap.pth")
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(UserError, match="cut off"):
        vit_jax.load(path)


def test_views_and_narrow_types_in_a_state_dict(tmp_path):
    x = torch.arange(24.0).reshape(4, 6)
    state = {"view": x.T[1:, ::2], "half": x.half(), "brain": x.bfloat16(), "count": x.long()[0, 3]}
    torch.save(state, tmp_path / "a.pth")
    for key, array in read_flat(tmp_path / "a.pth").items():
        np.testing.assert_array_equal(array.astype(np.float32), state.pop(key).float())
    assert not state


def test_a_config_that_disagrees_with_its_arrays(tmp_path):
    timm_folder(tmp_path, "vit_tiny_patch16_224", **VIT)
    config = json.loads((tmp_path / "config.json").read_text())
    config["model_args"]["depth"] = 3
    # As Windows editors save it: with a byte-order mark and CRLF.
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    with pytest.raises(UserError, match=r"missing: blocks\.2\."):
        vit_jax.load(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("bilinear_aliased", {"mode": "bilinear"}),
        ("bicubic_aliased", {"mode": "bicubic"}),
        ("bicubic", {"mode": "bicubic", "antialias": True}),
        ("adaptive_mean", {"mode": "area"}),
    ],
)
def test_resize_rules(rule, options):
    x = random_images(1, 18, 5)
    expected = torch.nn.functional.interpolate(nchw(x), (7, 12), **options).permute(0, 2, 3, 1)
    np.testing.assert_allclose(resize(x, (7, 12), rule), expected, 0, 1e-5)
