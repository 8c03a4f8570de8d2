"""The checkpoints of TNT and T2T-ViT."""

import functools

import jax
import numpy as np
import pytest
import safetensors.numpy

import vit_jax
from tests.models.test_baselines import tiny
from tests.samples import random_images, random_params
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten, param_shapes, parameter_count
from vit_jax.weights.formats import t2t_authors, tnt, torch_layout

TWIN = {"img_size": 32, "embed_dim": 16, "inner_dim": 8, "depth": 2, "num_heads_outer": 2}


@pytest.mark.parametrize("block", ["performer", "transformer"])
def test_t2t_matches_its_authors(reference, block):
    folder = reference / "golden" / f"t2t_{block}"
    model, expected = vit_jax.load(folder / "weights.pth.tar"), np.load(folder / "io.npz")
    run = functools.partial(
        model.module.apply,
        train=False,
        capture_intermediates=lambda layer, _: layer.name == "embedding",
    )
    logits, seen = jax.jit(run)(model.variables, expected["image"])
    (tokens,) = seen["intermediates"]["embedding"]["__call__"]
    np.testing.assert_allclose(tokens, expected["tokens"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)
    assert (model.preprocessing.size, model.preprocessing.crop_fraction) == ((64, 64), 0.9)


def t2t_file(path, module, without=""):
    arrays = torch_layout.state_dict(
        random_params(module), t2t_authors.layer_names(module.token_block)
    )
    safetensors.numpy.save_file({x: y for x, y in arrays.items() if x != without}, path)
    return path


@pytest.mark.parametrize("name", ["t2t_vit_7", "t2t_vit_t_14"])
def test_t2ts_architecture_is_read_from_its_shapes(tmp_path, name):
    module = tiny(name, in_channels=1, image_size=48, drop_path_rate=0, performer_dropout_rate=0)
    path = t2t_file(tmp_path / "t2t.safetensors", module)
    with pytest.raises(UserError, match="num_heads="):
        vit_jax.load(path)
    loaded = vit_jax.load(path, num_heads=2).to_weights()
    assert loaded.module == module
    np.testing.assert_equal(flatten(loaded.params), flatten(random_params(module)))


def test_t2t_is_loaded_strictly(tmp_path):
    lost = "tokens_to_token.attention2.w"
    with pytest.raises(UserError, match=f"missing: {lost}"):
        vit_jax.load(t2t_file(tmp_path / "a.safetensors", tiny("t2t_vit_7"), lost), num_heads=2)
    with pytest.raises(UserError, match="in_channels"):
        vit_jax.load(
            t2t_file(tmp_path / "b.safetensors", tiny("t2t_vit_7")), num_heads=2, in_channels=1
        )


@pytest.fixture
def timm():
    return pytest.importorskip("timm", reason="needs `make reference`")


def twin(timm, folder, name, **args):
    from tests.weights.test_peers import timm_folder

    return timm_folder(folder, name, **TWIN | args)


def assert_same_logits(model, peer):
    import torch

    images = random_images(2, *peer.pixel_embed.img_size)
    with torch.no_grad():
        expected = peer.eval()(torch.from_numpy(images).permute(0, 3, 1, 2))
    np.testing.assert_allclose(model(images), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_every_tnt_with_weights_is_known_and_has_timms_count(timm):
    names = {x.partition(".")[0] for x in timm.list_models(module="tnt", pretrained=True)}
    assert names == tnt.ARCHITECTURES.keys()
    for name in names:
        expected = sum(x.numel() for x in timm.create_model(name, device="meta").parameters())
        assert parameter_count(param_shapes(tnt.from_config({"architecture": name}))) == expected


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("tnt_s_patch16_224", {}),
        ("tnt_s_legacy_patch16_224", {"img_size": (32, 48)}),
        (
            "tnt_b_patch16_224",
            {"img_size": (30, 22), "patch_size": (10, 7), "first_stride": 3, "qkv_bias": True}
            | {"global_pool": "avg", "mlp_ratio": 1.5, "num_heads_inner": 2},
        ),
    ],
)
def test_tnt_from_timm_and_back(timm, tmp_path, name, args):
    peer = twin(timm, tmp_path / "theirs", name, **args)
    model = vit_jax.load(tmp_path / "theirs")
    assert_same_logits(model, peer)
    assert model.export(tmp_path / "ours", "timm") == []
    assert_same_logits(model, timm.create_model(f"local-dir:{tmp_path}/ours", pretrained=True))
    assert vit_jax.load(tmp_path / "ours").module == model.module


@pytest.mark.parametrize("args", [{"norm_layer": "rmsnorm"}, {"global_pool": ""}])
def test_an_argument_of_timms_that_tnt_lacks(args):
    with pytest.raises(UserError, match=next(iter(args))):
        tnt.from_config({"architecture": "tnt_s_patch16_224", "model_args": args})


def test_tnt_under_its_authors_names_as_timm_reads_them(timm, tmp_path):
    import torch

    module = tiny("tnt_s", hidden_size=16, inner_heads=4, drop_path_rate=0)
    arrays = torch_layout.state_dict(random_params(module), tnt.AUTHORS_NAMES)
    state = {x: torch.from_numpy(y) for x, y in arrays.items()}
    state["outer_tokens"] = torch.zeros(1, 4, 16)
    torch.save(state, tmp_path / "tnt.pth")
    peer = timm.create_model("tnt_s_patch16_224", num_classes=3, **TWIN)
    peer.load_state_dict(timm.models.tnt.checkpoint_filter_fn(state, peer))
    with pytest.raises(UserError, match="num_heads= and inner_heads="):
        vit_jax.load(tmp_path / "tnt.pth")
    assert_same_logits(vit_jax.load(tmp_path / "tnt.pth", num_heads=2, inner_heads=4), peer)


def test_a_bare_legacy_tnt(tmp_path):
    module = tiny("tnt_s", legacy=True, qkv_bias=True, image_size=48, drop_path_rate=0)
    path = tmp_path / "tnt.safetensors"
    safetensors.numpy.save_file(tnt.state_dict(random_params(module), module), path)
    assert vit_jax.load(path, num_heads=2, inner_heads=2).module == module
