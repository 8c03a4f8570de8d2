"""SegFormer against a tiny twin in transformers."""

import jax
import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.twins import assert_close, images_of, nchw, peer, randomised
from vit_jax.models.dense import Targets
from vit_jax.models.params.tree import flatten

torch, transformers = peer("torch"), peer("transformers")

TINY = {"hidden_sizes": [8, 16, 40, 64], "depths": [1, 0, 0, 1], "decoder_hidden_size": 8}
TINY |= {"drop_path_rate": 0.0, "classifier_dropout_prob": 0.0}


def saved_twin(folder, kind, labels, **processor):
    config = transformers.SegformerConfig(**TINY, id2label=dict(enumerate(labels)))
    theirs = randomised(getattr(transformers, f"SegformerFor{kind}")(config))
    theirs.save_pretrained(folder)
    size = {"height": 32, "width": 64}
    transformers.SegformerImageProcessor(size=size, **processor).save_pretrained(folder)
    return theirs


def test_label_maps_from_a_file_and_the_losses_and_gradients(tmp_path):
    theirs = saved_twin(tmp_path, "SemanticSegmentation", "abc", do_reduce_labels=True)
    model, images = vit_jax.load(tmp_path, dropout=0.0), images_of(32, 64)
    assert (model.labels, model.module.ignore_label) == (("a", "b", "c"), 0)

    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8))
    photo = photo.resize((50, 70))
    pixels = transformers.SegformerImageProcessorPil.from_pretrained(tmp_path)(photo)[
        "pixel_values"
    ]
    assert_close(nchw(model.preprocess(photo)), np.stack(pixels))
    logits = theirs(torch.tensor(np.stack(pixels))).logits
    for size in ((32, 64), (70, 50)):
        logits = torch.nn.functional.interpolate(logits, size, mode="bilinear")
    assert (model.predict(photo)[0]["label_map"] == logits[0].argmax(0).numpy()).mean() > 0.999

    labels = np.random.default_rng(0).integers(-1, 3, (2, 32, 64))
    targets = Targets(np.array([[32, 64]] * 2), np.ones(2, bool), labels)

    def loss(params):
        variables, options = {**model.variables, "params": params}, {"mutable": "batch_stats"}
        terms, _ = model.module.apply(
            variables, images, targets, train=True, method="losses", **options
        )
        return terms["pixels"].mean()

    value, gradients = jax.jit(jax.value_and_grad(loss))(model.variables["params"])
    wanted = theirs.train().requires_grad_()(nchw(images), torch.tensor(labels % 256)).loss
    wanted.backward()
    assert_close(value, wanted.detach())
    torch.save(
        theirs.state_dict() | {x: y.grad for x, y in theirs.named_parameters()}, tmp_path / "g.pt"
    )
    expected = flatten(vit_jax.load(tmp_path / "g.pt").variables["params"])
    for name, gradient in flatten(gradients).items():
        assert_close(gradient, expected[name])


@pytest.mark.slow
def test_the_encoder_alone_and_a_single_sigmoid(tmp_path):
    images, theirs = images_of(32, 64), saved_twin(tmp_path / "a", "ImageClassification", "ab")
    assert_close(vit_jax.load(tmp_path / "a")(images), theirs(nchw(images)).logits)

    theirs = saved_twin(tmp_path / "b", "SemanticSegmentation", ["road"])
    model = vit_jax.load(tmp_path / "b")
    logits = theirs(nchw(images)).logits
    logits = torch.nn.functional.interpolate(logits, (32, 64), mode="bilinear")
    assert model.labels == ("background", "road")
    assert_close(jax.nn.softmax(model(images))[..., 1], logits[:, 0].sigmoid())
