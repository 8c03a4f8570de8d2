"""The config in an OpenMMLab checkpoint is honoured, or refused by the setting's name."""

import functools
import json

import numpy as np
import pytest

import vit_jax
from vit_jax import models
from vit_jax.config.preprocessing import PVT_AUTHORS
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten, param_shapes
from vit_jax.weights.formats.mmlab import checkpoint

MMCV = """
norm = dict(mean=[0, 51, 102], std=[51, 102, 255], to_rgb=True)
test_pipeline = [dict(type='Resize', img_scale=(64, 64))]
data = dict(test=dict(type='CustomDataset', pipeline=[
    dict(type='LoadImageFromFile'),
    dict(type='MultiScaleFlipAug', img_scale=(192, 128), flip=False, transforms=[
        dict(type='Resize', keep_ratio=True), dict(type='Normalize', **norm), dict(type='Pad')])]))
"""
MMENGINE = """
model = dict(data_preprocessor=dict(
    type='mmdet.DetDataPreprocessor', mean=[0, 51, 102], std=[51, 102, 255], bgr_to_rgb=True))
test_cfg = dict(type='TestLoop')
test_dataloader = dict(dataset=dict(type='CocoDataset', pipeline=[
    dict(type='LoadImageFromFile'), dict(type='Resize', scale=(192, 128), keep_ratio=True)]))
"""
FIRST_KERNEL = "backbone/stage1_embedding/kernel"


@functools.cache
def arrays_of(head, num_classes):
    sizes = {"widths": (8, 16, 40, 64), "depths": (1, 1, 1, 1), "fpn_channels": 8}
    module = models.get_model("pvt_v2_b0", head=head, num_classes=num_classes, **sizes)
    places = [checkpoint._locate(name, shape) for name, shape in param_shapes(module).items()]
    random = np.random.default_rng(0)
    return {x.key: random.random(x.shape, np.float32) for x in places}


def read(config, head="retinanet", num_classes=3, meta=(), **overrides):
    return checkpoint.read_dense(
        arrays_of(head, num_classes), {"config": config, **dict(meta)}, overrides
    )


@pytest.mark.parametrize("config", [MMCV, MMENGINE])
def test_the_size_normalisation_and_channel_order(config):
    rgb, bgr = read(config), read(config.replace("to_rgb=True", "to_rgb=False"))
    pp = rgb.preprocessing
    assert (pp.size, pp.mean, pp.std) == ((128, 192), (0, 0.2, 0.4), (0.2, 0.4, 1))
    assert (bgr.preprocessing.mean, bgr.preprocessing.std) == (pp.mean[::-1], pp.std[::-1])
    kernels = [flatten(x.params)[FIRST_KERNEL] for x in (rgb, bgr)]
    np.testing.assert_array_equal(kernels[0], kernels[1][:, :, ::-1])


def test_with_no_config_the_settings_are_the_published_ones():
    pp = read(None).preprocessing
    assert pp == PVT_AUTHORS.for_whole_images((800, 1333))
    stated = "img_norm_cfg = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])"
    assert read(stated).preprocessing == pp


def test_mmengines_meta():
    weights = read(None, meta={"cfg": MMENGINE, "dataset_meta": {"classes": ("a", "b", "c")}})
    assert (weights.labels, weights.preprocessing.size) == (("a", "b", "c"), (128, 192))
    assert weights.module.candidate_rule == "pairs"
    for version, rule in (("2.13.0", "anchors"), ("2.28.2+abc", "pairs")):
        assert read(None, meta={"mmdet_version": version}).module.candidate_rule == rule


def test_the_test_settings_become_fields():
    settings = "dict(score_thr=0.2, nms=dict(type='nms', iou_threshold=0.6), max_per_img=7)"
    module = read(f"model = dict(test_cfg={settings})", nms_iou=0.1).module
    assert (module.score_threshold, module.nms_iou, module.max_detections) == (0.2, 0.1, 7)
    module = read(f"test_cfg = dict(rpn=dict(nms_pre=9), rcnn={settings})", "mask_rcnn").module
    assert (module.test_proposals_per_level, module.nms_iou) == (9, 0.6)


@pytest.mark.parametrize(
    ("head", "path", "value"),
    [
        ("retinanet", "bbox_head.anchor_generator.ratios", [0.2, 1, 5]),
        ("retinanet", "bbox_head.anchor_generator.octave_base_scale", 2),
        ("retinanet", "bbox_head.bbox_coder.target_stds", [0.1, 0.1, 0.2, 0.2]),
        ("retinanet", "bbox_head.loss_cls.use_sigmoid", False),
        ("retinanet", "neck.relu_before_extra_convs", True),
        ("retinanet", "neck.unheard_of", 1),
        ("retinanet", "test_cfg.nms.type", "soft_nms"),
        ("mask_rcnn", "rpn_head.anchor_generator.scales", [4]),
        ("mask_rcnn", "roi_head.bbox_roi_extractor.roi_layer.sampling_ratio", 2),
        ("semantic_fpn", "decode_head.align_corners", True),
        ("semantic_fpn", "decode_head.ignore_index", 0),
        ("semantic_fpn", "test_cfg.mode", "slide"),
    ],
)
def test_a_model_that_cannot_be_reproduced_is_refused(head, path, value):
    *parents, key = path.split(".")
    model = functools.reduce(lambda inner, name: {name: inner}, reversed(parents), {key: value})
    with pytest.raises(UserError, match=f"model.{path}=.*#ignore={key}"):
        read(f"model = {model}", head)
    assert read(f"model = {model}", head, ignore=key).module == read(None, head).module


@pytest.mark.parametrize(
    ("config", "old", "new", "named"),
    [
        (MMCV, "keep_ratio=True", "keep_ratio=False", "keep_ratio"),
        (MMENGINE, ", keep_ratio=True", "", "keep_ratio"),
        (MMCV, "(192, 128)", "[(192, 128), (96, 64)]", "scale"),
        (MMCV, "flip=False", "flip=True", "flip"),
        (MMCV, "'Pad'", "'CLAHE'", "CLAHE"),
        (MMCV, "File'", "File', color_type='grayscale'", "color_type"),
        (MMCV, "dict(test=", "dict(train=dict(pipeline=[dict(to_rgb=False)]), test=", "to_rgb"),
        (MMENGINE, "bgr_to", "pad_value=114, bgr_to", "pad_value"),
    ],
)
def test_a_pipeline_that_cannot_be_reproduced_is_refused(config, old, new, named):
    with pytest.raises(UserError, match=f"#ignore={named}"):
        read(config.replace(old, new))


def test_the_config_is_never_run(tmp_path):
    call = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert read(f"{MMCV}\nlog = {call}").preprocessing.size == (128, 192)
    for config in (f"{MMCV}\n{call}", MMCV[:-9], f"_base_ = 'a.py'\n{MMCV}"):
        with pytest.raises(UserError, match="#ignore=config"):
            read(config)
        assert read(config, ignore="config").preprocessing.size == (800, 1333)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("dataset", "num_classes", "ignored"),
    [
        ("type='CustomDataset', reduce_zero_label=True", 3, 0),
        ("type='LoveDADataset'", 3, 0),
        ("type='ADE20KDataset', reduce_zero_label=False", 150, 255),
        ("type='CustomDataset'", 150, 255),
        ("", 150, 0),
    ],
)
def test_the_ignored_label(dataset, num_classes, ignored):
    config = f"train_dataloader = dict(dataset=dict({dataset}))"
    assert read(config, "semantic_fpn", num_classes).module.ignore_label == ignored


@pytest.mark.parametrize(("stated", "threshold"), [(None, 0.3), (0.8, 0.8)])
def test_one_sigmoid_becomes_two_classes(stated, threshold):
    config = f"model = dict(decode_head=dict(out_channels=1, threshold={stated}))"
    layer = read(config, "semantic_fpn", 1).params["head"]["classes"]
    arrays, features = arrays_of("semantic_fpn", 1), np.random.default_rng(1).normal(size=(99, 128))
    logits = features @ arrays["decode_head.conv_seg.weight"].ravel()
    chances = 1 / (1 + np.exp(-logits - arrays["decode_head.conv_seg.bias"]))
    ours = (features @ layer["kernel"][0, 0] + layer["bias"]).argmax(axis=1)
    np.testing.assert_array_equal(ours, chances > threshold)


def test_the_reported_checkpoints(real_data):
    folder = real_data("reports") / "mmengine_meta"
    model = vit_jax.load(folder / "epoch_12.pth")
    found = {"labels": [*model.labels], "size": [*model.preprocessing.size]}
    assert found == json.loads((folder / "expected.json").read_text())
    folder = folder.with_name("mm_own_normalisation")
    own, control = (
        vit_jax.load(folder / name).predict([folder / "photo.png"])[0]["label_map"]
        for name in ("iter_40000.pth", "control.pth")
    )
    np.testing.assert_array_equal(own, control)
