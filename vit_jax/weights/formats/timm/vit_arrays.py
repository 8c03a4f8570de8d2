"""timm's names for a ViT's arrays, and the conversion of the layers that it fuses."""

from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.models.methods.rotary import FREQUENCIES
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.timm import eva
from vit_jax.weights.formats.timm.architectures import Arguments
from vit_jax.weights.reader import Arrays

_BLOCK = "Transformer/encoderblock_{block}", "blocks.{block}"
_INNER_NORMS = {"query_norm": "attn.q_norm", "key_norm": "attn.k_norm", "norm": "attn.norm"}
_DIFFERENTIAL = {"head_norm": "sub_norm"}
_DIFFERENTIAL |= {f"lambda_{x}": f"lambda_{x}" for x in ("q1", "k1", "q2", "k2")}
_GATES = {
    "SwiGLU": {"Dense_gate": "mlp.fc1_g", "Dense_0": "mlp.fc1_x"},
    "SwiGLUPacked": {"Dense_gate": "mlp.fc1[0/2]", "Dense_0": "mlp.fc1[1/2]"},
}
_NAMES = {
    "embedding": "patch_embed.proj",
    "embedding_norm": "patch_embed.norm",
    "cls": "cls_token",
    "dist": "dist_token",
    "registers": "reg_token",
    "Transformer/posembed_input/pos_embedding": "pos_embed",
    "Transformer/pre_norm": "norm_pre",
    "Transformer/encoder_norm": "norm",
    "pooling/probe": "attn_pool.latent",
    "pooling/attention/query": "attn_pool.q",
    "pooling/attention/key": "attn_pool.kv[0/2]",
    "pooling/attention/value": "attn_pool.kv[1/2]",
    "pooling/attention/out": "attn_pool.proj",
    "pooling/norm": "attn_pool.norm",
    "pooling/mlp/Dense_0": "attn_pool.mlp.fc1",
    "pooling/mlp/Dense_1": "attn_pool.mlp.fc2",
    "pooled_norm": "fc_norm",
}


def layer_names(module: models.VisionTransformer, args: Arguments) -> dict[str, str]:
    """Returns timm's name for each of a ViT's layers, after `unfuse_arrays`."""
    norms, scales = ("norm1", "norm2"), ("ls1.gamma", "ls2.gamma")
    attention = torch_layout.ATTENTION | _INNER_NORMS
    attention |= {ours: f"attn.{theirs}" for ours, theirs in _DIFFERENTIAL.items()}
    mlp = torch_layout.MLP | {"norm": "mlp.norm"}
    if module.swiglu:
        is_packed = eva.packs_gate(args) if args.get("eva") else args["mlp_layer"] != "SwiGLU"
        mlp |= _GATES["SwiGLUPacked" if is_packed else "SwiGLU"]
    if args.get("eva"):
        scales = ("gamma_1", "gamma_2")
        attention[FREQUENCIES] = f"attn.{FREQUENCIES}"
        if not args["qkv_fused"]:
            attention |= {name: f"attn.{name[0]}_proj" for name in ("query", "key", "value")}
        elif args["attn_type"] == "eva":
            attention |= {"query/bias": "attn.q_bias", "value/bias": "attn.v_bias"}
    if module.block == "parallel":
        norms, scales = ("in_norm", ""), ("ls.gamma", "")
        attention |= {"out": "attn_out_proj", "query_norm": "q_norm", "key_norm": "k_norm"}
        attention |= _DIFFERENTIAL
        mlp["Dense_1"] = "mlp_out_proj"
    block = torch_layout.block_names(
        *_BLOCK, norms=norms, attention=attention, mlp=mlp, scales=scales
    )
    return _NAMES | block | _stem_names(module)


def first_convolution(names: torch_layout.Names) -> str:
    """Returns timm's name for the layer that reads the pixels, in any of the families."""
    layers = ("stem_conv", "conv_root", "stem/conv0", "embedding", "stage1_embedding")
    return next(names[layer] for layer in layers if layer in names)


def unfuse_arrays(arrays: Arrays, module: models.VisionTransformer) -> Arrays:
    """Splits a parallel block's fused layers, and joins DeiT's two heads to give their mean."""
    state, width, hidden = dict(arrays), module.hidden_size, module.mlp_dim

    def take(key: str, *shape: int) -> np.ndarray:
        strict.require_shape(state, key, shape)
        return state.pop(key).astype(np.float32)

    for block in _parallel_blocks(module):
        for leaf, rest in (("weight", (width,)), ("bias", ())):
            both = take(f"{block}.in_proj.{leaf}", hidden + 3 * width, *rest)
            state[f"{block}.mlp.fc1.{leaf}"] = both[:hidden]
            state[f"{block}.attn.qkv.{leaf}"] = both[hidden:]
        if module.differential:
            both = take(f"{block}.out_proj.weight", width, width + hidden)
            state[f"{block}.attn_out_proj.weight"] = both[:, :width]
            state[f"{block}.mlp_out_proj.weight"] = both[:, width:]
            state[f"{block}.attn_out_proj.bias"] = take(f"{block}.out_proj.bias", width)
            state[f"{block}.mlp_out_proj.bias"] = np.zeros(width, np.float32)
    if keys := _frequency_keys(module):
        shape = (2, len(keys), module.num_heads, width // module.num_heads // 2)
        state |= zip(keys, take("rope.freqs", *shape).swapaxes(0, 1), strict=True)
    if module.distillation_token and (classes := module.num_classes):
        heads = ("head", "head_dist")
        state["head.weight"] = np.hstack([take(f"{x}.weight", classes, width) for x in heads]) / 2
        state["head.bias"] = np.mean([take(f"{x}.bias", classes) for x in heads], axis=0)
    return state


def fuse_arrays(arrays: Arrays, module: models.VisionTransformer) -> dict[str, np.ndarray]:
    """Returns the arrays as timm stores them, for an export. It undoes `unfuse_arrays`."""
    state: dict[str, Any] = dict(arrays)
    for block in _parallel_blocks(module):
        for leaf in ("weight", "bias"):
            parts = [state.pop(f"{block}.{x}.{leaf}") for x in ("mlp.fc1", "attn.qkv")]
            state[f"{block}.in_proj.{leaf}"] = np.concatenate(parts)
            if module.differential:
                parts = [state.pop(f"{block}.{x}_out_proj.{leaf}") for x in ("attn", "mlp")]
                join: Any = sum if leaf == "bias" else np.hstack
                state[f"{block}.out_proj.{leaf}"] = join(parts)
    if keys := _frequency_keys(module):
        state["rope.freqs"] = np.stack([state.pop(key) for key in keys], axis=1)
    if module.distillation_token and module.num_classes:
        halves = map(np.ascontiguousarray, np.hsplit(2 * state["head.weight"], 2))
        state["head.weight"], state["head_dist.weight"] = halves
        state["head_dist.bias"] = state["head.bias"].copy()
    return state


def _frequency_keys(module: models.VisionTransformer) -> list[str]:
    """Returns a name for each block's learned rotary frequencies, which timm keeps together."""
    count = module.num_layers if module.rotary == "mixed" else 0
    return [f"blocks.{n}.attn.{FREQUENCIES}" for n in range(count)]


def _parallel_blocks(module: models.VisionTransformer) -> list[str]:
    return [f"blocks.{n}" for n in range(module.num_layers) if module.block == "parallel"]


def _stem_names(module: models.VisionTransformer) -> dict[str, str]:
    """Returns timm's names for the layers of a hybrid's convolutional stem or ResNet."""
    names: dict[str, str] = {}
    layers = module.resnet_layers
    for index, _ in enumerate(module.stem_strides):
        names |= {f"stem/conv{index}": f"{index}.conv", f"stem/norm{index}": f"{index}.bn"}
        names["embedding"] = f"{index + 1}.conv"
    if layers is not None:
        root = "stem." if layers else ""
        names |= {"conv_root": f"{root}conv", "gn_root": f"{root}norm"}
    inner = {"conv_proj": "downsample.conv", "gn_proj": "downsample.norm"}
    for n in (1, 2, 3):
        inner |= {f"conv{n}": f"conv{n}", f"gn{n}": f"norm{n}"}
    for stage, units in enumerate(layers or ()):
        for unit in range(units):
            ours, theirs = f"block{stage + 1}/unit{unit + 1}", f"stages.{stage}.blocks.{unit}"
            names |= {f"{ours}/{x}": f"{theirs}.{y}" for x, y in inner.items()}
    return {ours: f"patch_embed.backbone.{theirs}" for ours, theirs in names.items()}
