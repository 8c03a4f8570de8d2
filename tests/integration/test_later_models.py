"""EVA-02, Mixer, a zero-shot classifier, SegFormer and RF-DETR train, resume exactly and export."""

import dataclasses
import shutil

import numpy as np
import pytest

import vit_jax
from tests.samples import LABELS, model_of, params_of, random_images, tiny_vit
from tests.scenes import coco_folder, label_folder
from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.weights.weights import initialise_weights

RF_DETR = {"width": 16, "ffn_width": 16, "projector_blocks": 1, "sampling_heads": 2, "windows": 2}
RF_DETR |= {"decoder_layers": 1, "num_queries": 6, "query_groups": 2, "mask_ffn_width": 8}
MODULES = {
    "eva": tiny_vit(num_layers=1, rotary="mixed", swiglu=True, unit_length=True),
    "mixer": models.MlpMixer((8, 8), 8, 2, 8, 4, num_classes=3, image_size=(16, 16)),
    "segformer": models.with_fields(models.with_head(tiny_vit(num_layers=1), "segformer"), width=8),
    "rf_detr": models.with_fields(
        models.with_head(tiny_vit(num_layers=1), "rf_detr_masks"), **RF_DETR
    ),
}


def model_for(name):
    module = models.with_fields(MODULES[name], num_classes=3)
    if name in ("eva", "mixer"):
        return model_of(module)
    weights = initialise_weights(module, 0, {})
    squashing = Preprocessing((44, 60), exact_size=True)
    return vit_jax.Model(dataclasses.replace(weights, preprocessing=squashing, labels=LABELS))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
def test_it_fine_tunes_and_resumes_exactly(name, colours, tmp_path):
    keys = {"total_steps": 4, "batch": 2, "checkpoint_every": 2}
    keys |= {"keep_best": None, "pp.flip": False, "method": "full", "intervals": False}
    data = colours
    if name == "segformer":
        data = label_folder(tmp_path / "data")
        keys |= {"head.num_classes": 4, "head.ignore_label": 255}
    elif name == "rf_detr":
        data = coco_folder(tmp_path / "data")
    model, whole, resumed = model_for(name), tmp_path / "whole", tmp_path / "resumed"
    results = vit_jax.finetune(data, whole, keys, model=model)
    assert type(vit_jax.load(whole).module) is type(model.module)

    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("4", "results.json"))
    assert not np.array_equal(
        *(np.concatenate([*map(np.ravel, params_of(x).values())]) for x in (whole, resumed))
    )
    vit_jax.finetune(data, resumed, keys, model=model)
    np.testing.assert_equal(params_of(resumed), params_of(whole))
    assert results.keys() & {"top1", "miou", "mask_ap"}


@pytest.mark.parametrize("name", MODULES)
def test_onnxruntime_gives_our_outputs(name, tmp_path):
    pytest.importorskip("jax2onnx", reason="`make test-install` runs this with the onnx extra")
    onnxruntime, model = pytest.importorskip("onnxruntime"), model_for(name)
    model.export(tmp_path / "model.onnx", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = random_images(2, *model.preprocessing.size)
    if name in ("eva", "mixer"):
        (found,) = session.run(None, {session.get_inputs()[0].name: images})
        np.testing.assert_allclose(found, model(images), 0, 1e-4)
        return
    sizes = np.int32([images.shape[1:3]] * 2)
    wanted = model.module.apply(model.variables, images, sizes, method="predict")
    output = "logits" if name == "segformer" else "scores"
    (found,) = session.run([output], {"images": images, "sizes": sizes})
    np.testing.assert_allclose(found, wanted[output], 0, 1e-4)
