"""Against a tiny random twin of each ViT and PVT that timm has weights for. Needs `make reference`.

`VIT_JAX_TWINS=all` runs every architecture, in place of a sample.
"""

import functools
import json
import os

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import vit_jax
from tests.samples import random_images
from vit_jax import models
from vit_jax.models.params.tree import as_variables, param_shapes
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.timm import architectures, timm_folder, vit_arrays
from vit_jax.weights.formats.timm.architectures import default_tags

REASON = "the reference extra is not installed; `make reference` installs it"
torch = pytest.importorskip("torch", reason=REASON)
timm = pytest.importorskip("timm", reason=REASON)

MODULES = ("vision_transformer", "vision_transformer_hybrid", "deit", "pvt_v2", "eva")
SAMPLE = [
    "aimv2_large_patch14_224",
    "beit3_base_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "eva02_base_patch16_clip_224",
    "vit_pe_core_tiny_patch16_384",
    "vit_small_patch16_rope_ape_224",
    "vit_small_patch16_rope_mixed_ape_224",
    "test_vit3",
    "vit_base_mci_224",
    "vit_base_patch16_rpn_224",
    "vit_base_patch32_clip_quickgelu_224",
    "vit_dpwee_patch16_reg1_gap_256",
    "vit_giant_patch14_reg4_dinov2",
    "vit_small_plus_patch16_dinov3_qkvb",
    "vit_tiny_r_s16_p8_224",
]
EVERY = os.environ.get("VIT_JAX_TWINS") == "all"
NAMES = [*default_tags()] if EVERY else SAMPLE


def tiny_arguments(name):
    if name.startswith("pvt"):
        return {"depths": [1, 1, 2, 1], "embed_dims": [8, 16, 40, 64]}
    if "mci" in name:  # Its stem fixes its width.
        return {"depth": 1, "img_size": [32, 48], "mlp_ratio": 0.125}
    args = {"embed_dim": 32, "depth": 2, "num_heads": 2}
    if "_s16" in name or "_s32" in name:
        return args | {"img_size": [64, 96]}
    return args | {"img_size": [16, 24], "patch_size": 8}


def write_twin(folder, name, num_classes=3, **changes):
    """Every array is random, and of a size that keeps each branch in play."""
    args = tiny_arguments(name) | changes
    peer = timm.create_model(name, num_classes=num_classes, **args).eval().requires_grad_(False)
    torch.manual_seed(0)
    for key, array in peer.state_dict().items():
        if key.endswith("weight") and array.ndim > 1:
            array.normal_(std=array[0].numel() ** -0.5)
        elif key.endswith(("weight", "running_var")) or "gamma" in key:
            array.uniform_(0.5, 1.5)
        elif array.is_floating_point():
            array.normal_(std=0.3)
        if key.startswith(("patch_embed.proj", "pos_embed")) or key.endswith("_token"):
            array *= 0.1  # Small tokens show the first norm's epsilon.
    timm.models._hub.save_for_hf(peer, folder, {}, args, safe_serialization=True)
    return peer


def from_folder(folder, **args):
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **args).eval()


def in_timm(peer, images):
    with torch.no_grad():
        return peer(torch.tensor(images).permute(0, 3, 1, 2)).numpy()


@functools.cache
def compiled(module):
    return jax.jit(functools.partial(module.apply, train=False))


def in_ours(model, images):
    """Many twins are the same module, and share a program."""
    return compiled(model.module)(as_variables(model.to_weights().params), images)


def test_the_list_is_timms():
    listed = [x for module in MODULES for x in timm.list_models(module=module, pretrained=True)]
    listed = [name for name in listed if "sapiens2" not in name]
    assert {x.split(".")[0] for x in listed} == {*default_tags()}
    for name in (*listed, *default_tags()):
        assert architectures.is_timm_name(name)
        if repository := timm.models.get_pretrained_cfg(name).hf_hub_id:
            assert architectures.hub_address(name)[0] == f"hf://{repository}"


@pytest.mark.parametrize("name", NAMES)
def test_a_twin_loads_and_exports(tmp_path, name):
    peer, model = write_twin(tmp_path / "a", name), vit_jax.load(tmp_path / "a")
    images = random_images(2, *((64, 96) if "pvt" in name else model.preprocessing.size))
    expected = in_timm(peer, images)
    assert abs(expected[0] - expected[1]).max() > 1e-3
    np.testing.assert_allclose(in_ours(model, images), expected, 0, 1e-4)

    assert model.export(tmp_path / "b", "timm") == []
    np.testing.assert_allclose(in_timm(from_folder(tmp_path / "b"), images), expected, 0, 1e-4)


@pytest.mark.parametrize("name", NAMES if EVERY else ["vit_small_patch14_reg4_dinov2"])
def test_the_full_size_model_is_timms(name):
    """Its arrays' shapes, and what a twin's arguments hide or its logits barely show."""
    with torch.device("meta"):
        peer = timm.create_model(name, num_classes=3)
    config = {"architecture": name, "pretrained_cfg": peer.pretrained_cfg}
    module, names = timm_folder.architecture_of(config)
    module = models.with_fields(module, num_classes=3)
    theirs = {key: x.shape for key, x in peer.state_dict().items() if "num_batches" not in key}
    if name.startswith("pvt"):
        assert module.num_heads == tuple(x.blocks[0].attn.num_heads for x in peer.stages)
    else:
        block = peer.blocks[0]
        assert module.num_heads == getattr(block, "attn", block).num_heads
        assert module.num_layers == len(peer.blocks)
        assert module.norm_eps == getattr(block, "norm1", getattr(block, "in_norm", None)).eps
        activation = type(block.mlp.act if hasattr(block, "mlp") else block.mlp_act).__name__
        forms = {"GELU": "exact", "GELUTanh": "tanh", "QuickGELU": "quick", "SiLU": "swiglu"}
        assert forms[activation] == ("swiglu" if module.swiglu else module.gelu)
        assert module.image_size == tuple(peer.patch_embed.img_size)
        if pool := getattr(peer, "attn_pool", None):
            assert (module.pooling_sizes or [module.num_heads])[0] == pool.num_heads
        empty = {key: np.broadcast_to(np.float32(0), shape) for key, shape in theirs.items()}
        theirs = {key: x.shape for key, x in vit_arrays.unfuse_arrays(empty, module).items()}
        # The blocks are alike, and tracing them all would take most of the time.
        module = models.with_fields(module, num_layers=1)
        theirs = {x: y for x, y in theirs.items() if not x.startswith("blocks") or x[6:9] == ".0."}
    places = [torch_layout.locate(*x, names) for x in param_shapes(module).items()]
    assert {x.key: x.shape for x in places} == theirs


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("flexivit_small", {"patch_size": 4}),
        ("vit_small_patch14_reg4_dinov2", {"patch_size": 6, "in_channels": 5}),
        ("vit_base_patch16_radio_v3", {"image_size": (40, 16)}),
        ("deit_tiny_distilled_patch16_224", {"image_size": (8, 32)}),
    ],
)
def test_other_patches_channels_and_sizes(tmp_path, name, changes):
    write_twin(tmp_path, name, depth=1, img_size=[24, 24])
    model = vit_jax.load(tmp_path, **changes)
    theirs = {"in_channels": "in_chans", "image_size": "img_size"}
    peer = from_folder(tmp_path, **{theirs.get(x, x): y for x, y in changes.items()})
    shape = (2, *model.preprocessing.size, model.module.in_channels)
    images = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_allclose(in_ours(model, images), in_timm(peer, images), 0, 1e-4)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("vit_tiny_patch16_224", {"qk_norm": True, "norm_layer": "rmsnorm", "global_pool": ""}),
        ("vit_tiny_patch16_224", {"attn_layer": "diff", "pos_embed": "none", "fc_norm": True}),
        ("vit_pwee_patch16_reg1_gap_256", {"qk_norm": True, "pool_include_prefix": True}),
        ("deit_tiny_distilled_patch16_224", {"num_classes": 0}),
        ("vit_small_patch16_dinov3", {"global_pool": "token", "rope_temperature": 7}),
    ],
)
def test_arguments_are_honoured(tmp_path, name, args):
    peer, images = write_twin(tmp_path / "a", name, **args), random_images(2, 16, 24)
    model, expected = vit_jax.load(tmp_path / "a"), in_timm(peer, images)
    np.testing.assert_allclose(in_ours(model, images), expected, 0, 1e-4)
    model.export(tmp_path / "b", "timm")
    np.testing.assert_allclose(in_timm(from_folder(tmp_path / "b"), images), expected, 0, 1e-4)


def test_a_model_for_any_size_gets_its_configs(tmp_path):
    peer = write_twin(tmp_path, "test_vit2", depth=1)
    config = json.loads((tmp_path / "config.json").read_text())
    config["pretrained_cfg"]["input_size"] = [3, 32, 40]
    weights = timm_folder.read_timm(load_file(tmp_path / "model.safetensors"), config, {})
    model, images = vit_jax.Model(weights), random_images(1, 32, 40)
    assert model.preprocessing.size == (32, 40)
    np.testing.assert_allclose(in_ours(model, images), in_timm(peer, images), 0, 1e-4)
    tokens = peer.forward_features(torch.tensor(images).permute(0, 3, 1, 2))[:, 1:]
    np.testing.assert_allclose(model.features(images)[0], tokens.reshape(1, 4, 5, -1), 0, 1e-4)
