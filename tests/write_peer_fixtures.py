"""Writes tests/fixtures/peers: tiny random models as timm and transformers save them, and outputs.

After `make reference`, run `python -m tests.write_peer_fixtures`. Nothing here uses vit_jax.
"""

import functools
import shutil
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "fixtures" / "peers"
TIMM_LABELS = ("ant", "bee", "cat")

_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 4}
_VIT |= {"dynamic_img_size": True}
_MEAN = {"global_pool": "avg", "class_token": False, "fc_norm": False}
_PVT_WIDTHS = [8, 12, 20, 16]
_PVT = {"depths": [1, 1, 2, 1], "embed_dims": _PVT_WIDTHS, "mlp_ratios": [4, 4, 2, 2]}
RESNET_WIDTH = 4


def images_of(height, width):
    """Returns two random images. Only RandomState gives the same ones in every NumPy release."""
    return np.random.RandomState(0).normal(size=(2, height, width, 3)).astype(np.float32)


def randomised(model):
    """Redraws every array of a torch model, so that each layer's outputs are of about unit size.

    The values are exact in float16, in which they are saved.
    """
    rng = np.random.RandomState(0)
    for name, array in model.state_dict().items():
        if not array.is_floating_point():
            continue
        if name.endswith("running_var") or (name.endswith("weight") and array.ndim == 1):
            values = rng.uniform(0.5, 1.5, array.shape)
        else:
            gain = 0.9 if array.ndim == 4 else 1.3  # A ResNet's stored statistics rein in nothing.
            spread = gain * array[0].numel() ** -0.5 if name.endswith("weight") else 0.3
            values = rng.normal(0, spread, array.shape)
        array.copy_(array.new_tensor(values).half())
    return model.eval().requires_grad_(False)


def nchw(images):
    import torch

    return torch.tensor(images).permute(0, 3, 1, 2)


def _narrow(resnet):
    """Rebuilds a ResNet's layers at RESNET_WIDTH, since timm has no argument for that."""
    import torch
    from timm.models.resnet import make_blocks

    block, widths = type(resnet.layer1[0]), [RESNET_WIDTH * 2**n for n in range(4)]
    resnet.conv1 = torch.nn.Conv2d(3, RESNET_WIDTH, 7, stride=2, padding=3, bias=False)
    resnet.bn1 = torch.nn.BatchNorm2d(RESNET_WIDTH)
    depths = [len(getattr(resnet, f"layer{n}")) for n in (1, 2, 3, 4)]
    for name, stage in make_blocks((block,) * 4, widths, depths, RESNET_WIDTH)[0]:
        setattr(resnet, name, stage)
    resnet.fc = torch.nn.Linear(widths[-1] * block.expansion, resnet.num_classes)


def _timm(name, args, folder, *, maps=False):
    import timm

    model, size = timm.create_model(name, num_classes=len(TIMM_LABELS), **args), (40, 72)
    if name.startswith("resnet"):
        _narrow(model)
    inputs = nchw(images_of(*size))
    outputs = {"size": size, "logits": randomised(model)(inputs)}
    if maps:
        for stage, x in enumerate(model.forward_intermediates(inputs, intermediates_only=True)):
            outputs[f"map{stage}"] = x.permute(0, 2, 3, 1)
    config = {"label_names": [*TIMM_LABELS]}
    timm.models._hub.save_for_hf(model.half(), folder, config, args, safe_serialization=True)
    return outputs


def _transformers_vit(folder, *, head):
    import transformers

    config = transformers.ViTConfig(
        hidden_size=18,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=40,
        image_size=32,
        patch_size=8,
        id2label={0: "no", 1: "yes"},
    )
    if head:
        model, size = randomised(transformers.ViTForImageClassification(config)), (24, 56)
        logits = model(nchw(images_of(*size)), interpolate_pos_encoding=True).logits
        model.half().save_pretrained(folder, max_shard_size="12KB")
        transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    else:
        model, size = randomised(transformers.ViTModel(config)), (32, 32)
        logits = model(nchw(images_of(*size))).pooler_output
        model.half().save_pretrained(folder)
    return {"size": size, "logits": logits}


def _transformers_pvt(family, folder):
    import transformers

    config = getattr(transformers, f"{family}Config")(
        depths=[1, 1, 1, 2],
        hidden_sizes=_PVT_WIDTHS,
        mlp_ratios=_PVT["mlp_ratios"],
        image_size=64,
        num_labels=4,
    )
    model = randomised(getattr(transformers, f"{family}ForImageClassification")(config))
    logits = model(nchw(images_of(64, 64))).logits
    model.half().save_pretrained(folder)
    return {"size": (64, 64), "logits": logits}


CASES = {
    "timm_vit": functools.partial(_timm, "deit_tiny_patch16_224", _VIT),
    "timm_vit_mean": functools.partial(_timm, "vit_tiny_patch16_224", _VIT | _MEAN),
    "timm_pvt_v2": functools.partial(_timm, "pvt_v2_b0", _PVT, maps=True),
    "timm_pvt_v2_linear": functools.partial(_timm, "pvt_v2_b2_li", _PVT),
    "timm_resnet_basic": functools.partial(_timm, "resnet18", {"layers": [2, 1, 1, 1]}),
    "timm_resnet_bottleneck": functools.partial(_timm, "resnet50", {"layers": [2, 1, 1, 1]}),
    "transformers_vit": functools.partial(_transformers_vit, head=True),
    "transformers_vit_headless": functools.partial(_transformers_vit, head=False),
    "transformers_pvt": functools.partial(_transformers_pvt, "Pvt"),
    "transformers_pvt_v2": functools.partial(_transformers_pvt, "PvtV2"),
}


def write(case, root):
    """Writes one case's model files and outputs.npz under `root`, and returns their folder."""
    folder = root / case
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    np.savez(folder / "outputs.npz", **CASES[case](folder))
    return folder


if __name__ == "__main__":
    for case in CASES:
        print(write(case, FOLDER))
