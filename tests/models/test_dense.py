"""Building, loading and adapting the dense models, and their recipes."""

import functools
import logging

import jax
import numpy as np
import pytest

import vit_jax
from tests.samples import (
    random_params,
    scheduled_optimizer,
    settings_of,
    tiny_pvt,
    tiny_resnet,
    tiny_vit,
)
from tests.scenes import TINY_HEADS
from vit_jax import models
from vit_jax.cli.train import read_settings
from vit_jax.config.preprocessing import GOOGLE_VIT
from vit_jax.errors import UserError
from vit_jax.models.params.tree import as_variables, flatten, nest, param_shapes, parameter_count
from vit_jax.models.summary import summary
from vit_jax.optim.schedule import make_schedule
from vit_jax.tasks.keys import require_keys_read
from vit_jax.weights.catalogue import CATALOGUE
from vit_jax.weights.dense_start import with_dense_head
from vit_jax.weights.formats import pth
from vit_jax.weights.formats.mmlab import checkpoint
from vit_jax.weights.weights import Weights

# RetinaNet, Mask R-CNN and Semantic FPN. The papers give the same to 0.06 M.
PARAMETERS = {
    "pvt_tiny": (22_964_724, 32_882_160, 16_981_398),
    "pvt_small": (34_221_300, 44_138_736, 28_237_974),
    "pvt_medium": (53_943_540, 63_860_976, 47_960_214),
    "pvt_large": (71_104_756, 81_022_192, 65_121_430),
    "pvt_v2_b0": (12_947_028, 23_446_096, 7_545_334),
    "pvt_v2_b1": (23_745_972, 33_663_408, 17_762_646),
    "pvt_v2_b2": (35_099_828, 45_017_264, 29_116_502),
}
# The paper's own figures, in millions. mmdetection does not count a ResNet's frozen first stage.
RESNET_18 = {"retinanet": 21.3, "mask_rcnn": 31.2}
COUNTED = ("retinanet", "mask_rcnn", "semantic_fpn")
BACKBONES = {
    "pvt": tiny_pvt("pvt_tiny"),
    "pvt_v2": tiny_pvt("pvt_v2_b0"),
    "resnet": tiny_resnet(),
    "vit_16": tiny_vit(num_layers=1, patch_size=16),
    "vit_14": tiny_vit(num_layers=1, patch_size=14),
    "hybrid_32": tiny_vit(num_layers=1, resnet_layers=(), image_size=32),
}


def dense(backbone, head, **fields):
    return models.with_fields(
        models.with_head(BACKBONES[backbone], head), **TINY_HEADS[head], **fields
    )


def shapes_from(module, method, *size):
    shapes = param_shapes(module).items()
    params = nest({name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes})
    images = jax.ShapeDtypeStruct((2, *size, 3), np.float32)
    return jax.eval_shape(
        functools.partial(module.apply, method=method), as_variables(params), images
    )


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "pvt_tiny")) for x in PARAMETERS]
)
def test_parameter_counts(name):
    counts = [parameter_count(param_shapes(models.get_model(name, head=x))) for x in COUNTED]
    assert tuple(counts) == PARAMETERS[name]


@pytest.mark.parametrize("head", RESNET_18)
def test_a_baseline_detectors_parameter_count(head):
    frozen = ("backbone/stem", "backbone/stage1")
    shapes = param_shapes(models.get_model("resnet18", head=head))
    count = parameter_count({x: y for x, y in shapes.items() if not x.startswith(frozen)})
    assert count / 1e6 == pytest.approx(RESNET_18[head], abs=0.06)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone_gives_the_four_stages(backbone):
    def outputs(module, images):
        return module.stages(images, 4, train=False), module(images, train=False)

    stages, logits = shapes_from(dense(backbone, "semantic_fpn"), outputs, 64, 96)
    assert [x.shape[1:3] for x in stages] == [(16, 24), (8, 12), (4, 6), (2, 3)]
    assert logits.shape == (2, 64, 96, 150)


@pytest.mark.parametrize(
    ("backbone", "head"), [("vit_14", "retinanet"), ("resnet", "mask_rcnn"), ("hybrid_32", "detr")]
)
def test_detectors_take_sides_that_32_does_not_divide(backbone, head):
    sizes = np.array([[70, 100], [50, 60]])
    found = shapes_from(dense(backbone, head), lambda m, x: m.predict(x, sizes), 70, 100)
    assert (found["boxes"].shape, found["labels"].shape) == ((2, 5, 4), (2, 5))


def test_a_backbone_starts_from_a_classifier_and_the_log_says_so(caplog):
    params = random_params(BACKBONES["resnet"])
    classifier = Weights(BACKBONES["resnet"], params, GOOGLE_VIT, ("a", "b", "c"))
    start = functools.partial(with_dense_head, head="detr", seed=0)
    with caplog.at_level(logging.INFO, "vit_jax"):
        first = start(classifier, fields=TINY_HEADS["detr"], keep_classes=True)
    assert "parameters, in backbone" in caplog.text and "Left out backbone/head" in caplog.text
    assert (first.labels, first.preprocessing.size) == (None, (800, 1333))
    assert first.preprocessing.mean == GOOGLE_VIT.mean
    assert first.params["backbone"]["stem_conv"]["kernel"] is params["stem_conv"]["kernel"]
    statistics = first.params["batch_stats"]["backbone"]
    assert statistics["stem_norm"]["var"] is params["batch_stats"]["stem_norm"]["var"]

    before, after = (
        flatten(first.params),
        flatten(start(first, fields={}, keep_classes=False).params),
    )
    assert {x for x in after if after[x] is not before[x]} == {"classes/kernel", "classes/bias"}
    with pytest.raises(UserError, match="do not fit"):
        start(first, fields={"ffn_width": 5}, keep_classes=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"head": "yolo"}, "no head called 'yolo'"),
        ({"head": "detr", "nms_iou": 0.5}, "DETR has no setting 'nms_iou'"),
        ({"head": "detr", "width": 12}, "width must divide"),
        ({"head": "retinanet", "max_detections": 0}, "max_detections must be a positive integer"),
        ({"scan_layers": True}, "a ResNet has none"),
    ],
)
def test_wrong_fields_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        vit_jax.create("resnet18", **fields)


def test_published_files_are_loaded_strictly(reference):
    path = reference / "golden/detr_pvt/weights.pth"
    arrays, meta = pth.read_checkpoint(path)
    older = {".attentions.0.": ".self_attn.", ".attentions.1.": ".multihead_attn."}
    older |= {".ffns.0.": ".ffn.", ".post_norm.": ".norm."}
    renamed = {
        functools.reduce(lambda x, y: x.replace(*y), older.items(), k): v for k, v in arrays.items()
    }
    config = "test_pipeline = [dict(type='Resize', img_scale=(1067, 640))]"
    weights, expected = (
        checkpoint.read_dense(renamed, {"config": config}, {}),
        checkpoint.read_dense(arrays, meta, {}),
    )
    assert jax.tree.all(jax.tree.map(np.array_equal, weights.params, expected.params))
    assert (weights.preprocessing.size, expected.preprocessing.size) == ((640, 1067), (800, 1333))
    del arrays["bbox_head.fc_reg.bias"]
    with pytest.raises(UserError, match=r"missing: bbox_head\.fc_reg\.bias; extra: neck\.x"):
        checkpoint.read_dense(arrays | {"neck.x": np.zeros(1)}, meta, {})
    assert vit_jax.load(path, image_size=480).preprocessing.size == (480, 800)
    with pytest.raises(UserError, match="image_size must be positive"):
        vit_jax.load(path, image_size=0)


@pytest.mark.parametrize(
    ("recipe", "steps", "rates"),
    [
        ("retinanet", 12_000, {0: 1e-7, 250: 5.005e-5, 7999: 1e-4, 8000: 1e-5, 11_000: 1e-6}),
        ("mask_rcnn:pvt_v2_b4", 12_000, {500: 2e-4 / 1.4}),
        ("detr", 5000, {0: 1e-4, 3299: 1e-4, 3300: 1e-5}),
        ("semantic_fpn", 40_000, {0: 2e-4, 20_000: 2e-4 * 0.5**0.9, 40_000: 0}),
    ],
)
def test_the_papers_schedules(recipe, steps, rates):
    schedule = make_schedule(settings_of(f"--config={recipe}", "--config.dataset=x"), steps)
    np.testing.assert_allclose(schedule(np.array([*rates])), [*rates.values()], rtol=1e-3)


@pytest.mark.parametrize(
    "backbone", ["pvt_v2_b0", "ViT-B_16", "ViT-S_32", "R+ViT-Ti_16", "R26+ViT-S_32"]
)
def test_a_recipe_starts_from_weights_in_the_catalogue(backbone):
    assert settings_of(f"--config=detr:{backbone}").pretrained in CATALOGUE


def test_detr_decays_every_parameter_and_slows_its_backbone():
    settings = settings_of("--config=detr")
    params = jax.tree.map(np.ones_like, random_params(dense("resnet", "detr")))
    optimizer = scheduled_optimizer(settings, make_schedule(settings, 100))
    step = jax.jit(
        lambda x: optimizer.update(jax.tree.map(lambda y: 0 * y, x), optimizer.init(x), x)[0]
    )
    for name, change in flatten(step(params)).items():
        scale = {"backbone": 0.1, "batch_stats": 0}.get(name.partition("/")[0], 1)
        np.testing.assert_allclose(change, -1e-8 * scale, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("detr --config.aug.mixup=0.2", "aug.mixup would have no effect"),
        ("detr --config.cache_mb=9", "caches only a frozen backbone's maps"),
        ("detr --config.head.num_classes=3", "only applies to segmentation"),
        ("retinanet --config.epochs=5", "must come before the last"),
        ("semantic_fpn --config.pp.keep_empty", "only applies to detection"),
        ("finetune --config.pp.jitter", "only applies to segmentation and detection"),
    ],
)
def test_keys_of_another_task_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        require_keys_read(read_settings(f"--config={arguments} --config.dataset=x".split()))


@pytest.mark.parametrize(("head", "kernel"), [("detr", "xla"), ("retinanet", "none")])
def test_the_log_names_a_heads_own_attention(head, kernel):
    module = models.HEADS[head](backbone=tiny_resnet(num_classes=0), num_classes=3)
    line = summary(module, train=True, params={"bias": np.zeros(1)})
    assert f"Attention kernel: {kernel}." in line
