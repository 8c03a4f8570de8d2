"""PVT's five recipes, value by value, beside the authors' configs.

Those are in whai362/PVT, branch v2, at 57e2dfa, with the defaults of mmdetection 2.13,
mmsegmentation 0.13 and timm 0.3.2. Where the papers differ from that code, the code counts.
"""

import operator

import numpy as np
import pytest

from vit_jax import models
from vit_jax.config.schema import read_config
from vit_jax.models.backbone import default_preprocessing
from vit_jax.optim.schedule import make_schedule
from vit_jax.recipes.files import read_recipe

V1 = [f"pvt_{size}" for size in ("tiny", "small", "medium", "large")]
V2 = [f"pvt_v2_{size}" for size in ("b0", "b1", "b2", "b2_li", "b3", "b4", "b5")]
DEEP = {*V1[2:], *V2[4:]}

EVERY = {"optimizer": "adamw", "optim_dtype": "float32", "weight_decay_by": "lr", "pp.flip": True}
EVERY |= {"ema_decay": 0, "layer_decay": 1, "head_lr_scale": 1, "method": "full", "accum_steps": 1}
DENSE = EVERY | {"weight_decay": 1e-4, "weight_decay_on": "all", "grad_norm_clip": 0}
DENSE |= {"backbone_lr_scale": None, "pp.max_aspect": None}
COCO = DENSE | {"batch": 16, "pp.crop": 800, "pp.min_scale": 1, "pp.max_scale": 1}
COCO |= {"pp.jitter": False, "pp.keep_empty": False, "total_steps": None}
KEYS = {
    "pvt_i1k": EVERY
    | {"epochs": 300, "batch": 1024, "base_lr": 1e-3, "start_lr": 1e-6, "end_lr": 1e-5}
    | {"warmup_epochs": 5, "warmup_steps": None, "decay_type": "cosine_by_epoch"}
    | {"weight_decay": 0.05, "weight_decay_on": "kernels_and_positions"}
    | {"loss": "softmax", "label_smoothing": 0.1, "pretrained": None}
    | {"pp.crop": 224, "pp.augment": "resized_crop", "pp.min_area": 0.08, "pp.crop_fraction": None}
    | {"aug.randaugment": "timm", "aug.layers": 2, "aug.magnitude": 9, "aug.erase": 0.25}
    | {"aug.mixup": 0.8, "aug.cutmix": 1, "aug.repeats": 3},
    "retinanet": COCO | {"epochs": 12, "base_lr": 1e-4},
    "mask_rcnn": COCO | {"epochs": 12, "base_lr": 2e-4},
    "detr": COCO
    | {"epochs": 50, "base_lr": 1e-4, "backbone_lr_scale": 0.1, "grad_norm_clip": 0.1}
    | {"pp.min_scale": 640 / 800},
    "semantic_fpn": DENSE
    | {"batch": 32, "total_steps": 40_000, "base_lr": 2e-4}
    | {"pp.crop": 512, "pp.crop_width": None, "pp.min_scale": 0.5, "pp.max_scale": 2}
    | {"pp.jitter": True},
}
DETECTOR = {"published_size": (800, 1333), "num_classes": 80, "max_detections": 100}
PYRAMID = DETECTOR | {"fpn_channels": 256, "score_threshold": 0.05, "nms_iou": 0.5}
FIELDS = {
    "retinanet": PYRAMID
    | {"head_channels": 256, "candidates_per_level": 1000, "candidate_rule": "anchors"},
    "mask_rcnn": PYRAMID
    | {"rpn_channels": 256, "box_head_width": 1024, "mask_head_channels": 256}
    | {"rpn_samples": 256, "train_proposals_per_level": 2000, "train_proposals": 1000}
    | {"roi_samples": 512, "test_proposals_per_level": 1000, "test_proposals": 1000},
    "detr": DETECTOR
    | {"width": 256, "ffn_width": 2048, "attention_heads": 8, "dropout": 0.1}
    | {"encoder_layers": 6, "decoder_layers": 6, "num_queries": 100},
    "semantic_fpn": {"published_size": (512, 2048), "num_classes": 150}
    | {"fpn_channels": 256, "head_channels": 128, "dropout": 0.1},
}


def recipe(name, backbone):
    config = read_recipe(f"{name}:{backbone}")
    config.dataset = "x"
    return read_config(config)


def values(holder, names):
    return {name: operator.attrgetter(name)(holder) for name in names}


@pytest.mark.parametrize("name", KEYS)
def test_the_keys(name):
    for backbone in (*V1, *V2):
        settings, expected = recipe(name, backbone), dict(KEYS[name])
        is_halved = backbone in V2[-2:] or (name, backbone) == ("mask_rcnn", "pvt_large")
        if name in ("retinanet", "mask_rcnn") and is_halved:
            expected |= {"batch": 8, "base_lr": expected["base_lr"] / 1.4}
        if name == "pvt_i1k":
            expected["grad_norm_clip"] = 1 if backbone in DEEP else 0
        else:
            expected["pretrained"] = backbone
        assert values(settings, expected) == expected, backbone


@pytest.mark.parametrize("name", KEYS)
def test_the_models(name):
    for backbone in (*V1, *V2):
        settings = recipe(name, backbone)
        body = models.get_model(settings.model.model_name, **settings.model.overrides())
        if name == "pvt_i1k":
            drop_path = 0.3 if backbone in DEEP else 0.1
        else:
            drop_path = 0 if backbone in V1[2:] and name != "semantic_fpn" else 0.1
            module = models.with_head(body, settings.head.name)
            module = models.with_fields(module, **settings.head.overrides())
            assert values(module, FIELDS[name]) == FIELDS[name]
        noise = body.drop_path_rate, body.dropout_rate, body.attention_dropout_rate
        assert noise == (drop_path, 0, 0), backbone


def test_the_pixels():
    images = default_preprocessing(models.get_model("pvt_small"))
    assert (images.squash, images.crop_fraction, images.filter) == (False, 224 / 256, "bicubic")
    whole = images.for_whole_images((800, 1333))
    for x in (images, whole):
        np.testing.assert_allclose(np.multiply(x.mean, 255), (123.675, 116.28, 103.53))
        np.testing.assert_allclose(np.multiply(x.std, 255), (58.395, 57.12, 57.375))


@pytest.mark.parametrize(
    ("name", "backbone", "peak", "warmup", "drops"),
    [
        ("retinanet", "pvt_small", 1e-4, 500, (8, 11)),
        ("mask_rcnn", "pvt_v2_b5", 2e-4 / 1.4, 500, (8, 11)),
        ("detr", "pvt_small", 1e-4, 0, (33,)),
    ],
)
def test_a_detectors_rate_at_every_step(name, backbone, peak, warmup, drops):
    settings, epoch = recipe(name, backbone), 1000
    steps = np.arange(round(settings.epochs) * epoch)
    expected = peak * 0.1 ** np.searchsorted(drops, steps // epoch, side="right")
    expected[:warmup] *= 1 - (1 - steps[:warmup] / max(warmup, 1)) * (1 - 0.001)
    np.testing.assert_allclose(make_schedule(settings, len(steps))(steps), expected, rtol=1e-4)


def test_semantic_fpns_rate_at_every_step():
    steps = np.arange(40_000)
    rates = make_schedule(recipe("semantic_fpn", "pvt_small"), len(steps))(steps)
    np.testing.assert_allclose(rates, 2e-4 * (1 - steps / 40_000) ** 0.9, rtol=1e-5, atol=1e-10)
