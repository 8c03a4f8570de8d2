"""What a timm config or name says is honoured or refused, before any weights are read."""

import json
import re

import pytest
from safetensors.numpy import load_file

from tests.write_peer_fixtures import FOLDER
from vit_jax.errors import UserError
from vit_jax.weights.formats.timm import architectures, timm_folder

PRETRAINED = {"input_size": [3, 32, 32], "interpolation": "bicubic", "mean": [0.5], "std": [0.5]}
VIT, DINO = "vit_small_patch16_224", "vit_small_patch16_dinov3"


def config_of(architecture, pretrained=(), **args):
    pretrained = PRETRAINED | dict(pretrained)
    return {"architecture": architecture, "model_args": args, "pretrained_cfg": pretrained}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of("convnext_tiny"), "convnext_tiny is not supported"),
        (config_of("vit_base_patch16_18x2_224"), "is not supported"),
        (config_of(VIT, global_pool="avgmax"), "avgmax"),
        (config_of(VIT, act_layer="silu"), "silu"),
        (config_of(VIT, norm_layer="simplenorm"), "simplenorm"),
        (config_of(VIT, embed_norm_layer="rmsnorm"), "embed_norm_layer"),
        (config_of(VIT, use_naflex=True), "use_naflex"),
        (config_of(VIT, new_in_timm=1), "new_in_timm"),
        (config_of(VIT, mlp_ratio=None), "mlp_ratio"),
        (config_of(VIT, embed_dim="wide"), "wide"),
        (config_of(VIT, depth=[1]), "num_layers"),
        (config_of(VIT, {"label_offset": 1}), "label_offset"),
        (config_of(VIT, {"crop_mode": "border"}), "border"),
        (config_of(VIT, {"interpolation": "lanczos"}), "lanczos"),
        (config_of(VIT) | {"model_args": [1]}, "model_args is not an object"),
        (config_of("vit_base_patch16_sapiens2"), "sapiens2 is not supported"),
        (config_of("eva02_tiny_patch14_224", ref_feat_shape=[4, 8]), "ref_feat_shape"),
        (config_of(DINO, num_kv_heads=2), "num_kv_heads"),
        (config_of(DINO, rope_type="cat"), "rope_type"),
        (config_of(DINO, rope_grid_offset=1.0), "rope_grid_offset"),
        (config_of("pvt_v2_b0", qkv_bias=False), "qkv_bias"),
        (config_of("resnet18", output_stride=8), "output_stride"),
        (config_of("resnet18", {"global_pool": "max"}), "max"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(UserError, match=re.escape(message)):
        timm_folder.require_supported(config)


def test_a_tags_pooling_holds_where_the_architecture_leaves_it_open():
    def classifier(*given, **args):
        return timm_folder.architecture_of(config_of(*given, **args))[0].classifier

    assert classifier(DINO) == "gap"
    assert classifier(DINO, {"global_pool": "token"}) == "token"
    assert classifier(DINO, {"global_pool": "token"}, global_pool="avg") == "gap"
    assert classifier("eva_large_patch14_196", {"global_pool": "token"}) == "gap"


@pytest.mark.parametrize("key", ["labels", "label_names"])
@pytest.mark.parametrize("is_flat", [True, False])
def test_class_names_wherever_timm_kept_them(key, is_flat):
    config = json.loads((FOLDER / "timm_pvt_v2" / "config.json").read_text())
    names = config.pop("label_names")
    config["pretrained_cfg"][key] = names
    config |= config.pop("pretrained_cfg") if is_flat else {}
    arrays = load_file(FOLDER / "timm_pvt_v2" / "model.safetensors")
    assert timm_folder.read_timm(arrays, config, {}).labels == tuple(names)


def test_names():
    address = "hf://timm/vit_small_patch14_dinov2.lvd142m"
    assert architectures.hub_address("vit_small_patch14_dinov2") == (address, {})
    quick = architectures.hub_address("vit_base_patch32_clip_quickgelu_224.openai")
    assert quick == ("hf://timm/vit_base_patch32_clip_224.openai", {"gelu": "quick"})
    for name in (f"{VIT}.pth", f"{VIT}.a/b", "weights.final", "resnet18", "ViT-B_16"):
        assert not architectures.is_timm_name(name)
