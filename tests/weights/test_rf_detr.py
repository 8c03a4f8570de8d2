"""RF-DETR against tiny twins in transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import vit_jax
from tests.twins import assert_close, images_of, nchw, peer, randomised
from vit_jax.errors import UserError
from vit_jax.models.dense import Targets, rf_detr_masks
from vit_jax.models.params.tree import flatten
from vit_jax.ops.detection import boxes

torch, transformers = peer("torch"), peer("transformers")

BACKBONE = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "mlp_ratio": 2}
BACKBONE |= {"model_type": "rf_detr_dinov2", "image_size": 40, "patch_size": 8}
TINY = {"d_model": 16, "decoder_ffn_dim": 24, "decoder_layers": 2, "c2f_num_blocks": 1}
TINY |= {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 4, "dropout": 0.0}
TINY |= {"decoder_n_points": 2, "num_queries": 8, "group_detr": 2, "intermediate_size": 24}
POINTS = np.random.default_rng(0).random((100, 2), np.float32)


def saved_twin(folder, kind, windows):
    backbone = BACKBONE | {"num_windows": windows, "out_indices": [1, 3]}
    config = transformers.RfDetrConfig(
        backbone_config=backbone, id2label=dict(enumerate("abc")), **TINY
    )
    theirs = randomised(getattr(transformers, f"RfDetrFor{kind}")(config))
    for name, array in theirs.named_parameters():
        if ("bbox_embed" in name and "layers.2" in name) or "reference_point" in name:
            array *= 0.3  # The boxes stay near the image.
    theirs.save_pretrained(folder)
    processor = transformers.RfDetrImageProcessor(size={"height": 48, "width": 48})
    processor.save_pretrained(folder)
    return theirs, processor


def test_boxes_and_masks_from_a_file(tmp_path):
    theirs, processor = saved_twin(tmp_path, "InstanceSegmentation", windows=2)
    model, rng = vit_jax.load(tmp_path), np.random.default_rng(0)
    # Each pixel is repeated, so that resizing leaves whole grey levels.
    photo = rng.integers(0, 256, (48, 48, 3), np.uint8).repeat(2, 0).repeat(3, 1)
    outputs = theirs(**processor(Image.fromarray(photo), return_tensors="pt"))
    (wanted,) = processor.post_process_object_detection(outputs, 0, [(96, 144)])
    found = model.predict(photo, min_score=0)[0]["detections"]
    (nothing,) = model.predict(photo, min_score=1)
    assert nothing["detections"] == [] and nothing["closest"]["box"] == found[0]["box"]
    assert_close([x["score"] for x in found], wanted["scores"])
    assert [x["index"] for x in found] == wanted["labels"].tolist()
    assert_close(np.array([x["box"] for x in found]) / 144, wanted["boxes"] / 144)

    (wanted,) = processor.post_process_instance_segmentation(
        outputs, 0, target_sizes=[(96, 144)], return_binary_maps=True
    )
    masks = np.stack([coco_mask.decode(x["mask"]) for x in found])
    masks = masks[masks.any(axis=(1, 2))]
    assert 0.05 < masks.mean() < 0.95
    assert (masks != wanted["segmentation"].numpy()).mean() < 1e-4
    tiled = model.predict(photo, min_score=0, tile=64)[0]["detections"]
    assert {tuple(x["mask"]["size"]) for x in tiled} == {(96, 144)}

    torch.save(theirs.state_dict(), tmp_path / "state.pt")
    again = vit_jax.load(tmp_path / "state.pt")
    np.testing.assert_equal(*(flatten(x.to_weights().params) for x in (again, model)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ObjectDetection", "InstanceSegmentation"])
def test_losses_and_gradients_on_padded_rectangles(tmp_path, monkeypatch, kind):
    """Both sides get the same points, whose number transformers takes from the queries' here."""
    theirs, _ = saved_twin(tmp_path, kind, windows=1)
    monkeypatch.setattr(torch, "rand", lambda *x, **_: torch.tensor(POINTS[: x[1]]).expand(x))
    monkeypatch.setattr(
        rf_detr_masks, "random_points", lambda _, x: jnp.broadcast_to(POINTS[: x[-1]], (*x, 2))
    )
    model, images = vit_jax.load(tmp_path), images_of(32, 64)
    sizes, labels = np.array([[32, 64], [32, 48]]), np.array([[0, 2, 1], [1, -1, -1]])
    corners = np.float32([[[2, 3, 20, 30], [30, 5, 60, 20], [9, 9, 19, 15]], [[5, 5, 40, 25]] * 3])
    bitmaps = np.random.default_rng(1).random((2, 3, 4, 8)).repeat(8, 2).repeat(8, 3) > 0.5
    targets = Targets(sizes, np.ones(2, bool), labels, corners, np.packbits(bitmaps, axis=-1))

    def loss(params):
        options = {"train": True, "method": "losses", "rngs": {"dropout": jax.random.key(0)}}
        terms = model.module.apply({"params": params}, images, targets, **options)
        return sum(terms.values()).mean()

    value, gradients = jax.jit(jax.value_and_grad(loss))(model.variables["params"])
    fractions = np.array(boxes.to_centres(corners / boxes.extent(sizes)[:, None]), np.float32)
    arrays = {"class_labels": labels, "boxes": fractions, "masks": bitmaps.astype(np.float32)}
    objects = [{x: torch.tensor(y[n][labels[n] >= 0]) for x, y in arrays.items()} for n in (0, 1)]
    mask = torch.ones(2, 32, 64)
    mask[1, :, 48:] = 0
    wanted = theirs.train().requires_grad_()(nchw(images), mask, objects).loss
    wanted.backward()
    np.testing.assert_allclose(value, wanted.item(), 1e-5)
    slopes = {x: 0 * y if y.grad is None else y.grad for x, y in theirs.named_parameters()}
    torch.save({name: x.detach() for name, x in slopes.items()}, tmp_path / "slopes.pt")
    expected = flatten(vit_jax.load(tmp_path / "slopes.pt").variables["params"])
    for name, gradient in flatten(gradients).items():
        largest = max(abs(expected[name]).max(), 1)
        np.testing.assert_allclose(gradient, expected[name], 0, 1e-4 * largest, err_msg=name)


def test_an_option_that_changes_the_outputs_is_refused(tmp_path):
    transformers.RfDetrConfig(activation_function="relu").save_pretrained(tmp_path)
    torch.save({"class_embed.weight": torch.zeros(1, 1)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="activation_function"):
        vit_jax.load(tmp_path)
