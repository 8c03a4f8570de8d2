"""transformers' models and image processors, each against a tiny twin."""

import json

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.twins import assert_close, images_of, nchw, peer, randomised
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data.dense import canvas
from vit_jax.data.image_files import batches
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten
from vit_jax.weights.formats.transformers.processor import to_preprocessing
from vit_jax.weights.sources import read_weights

torch, transformers = peer("torch"), peer("transformers")

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY |= {"intermediate_size": 24, "image_size": 32, "patch_size": 8}
TEXT = {**TINY, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
DECODER = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "mask_ratio": 0.0}
slow = pytest.mark.slow


def twin(name, **options):
    kind = getattr(transformers, name)
    if kind.config_class.model_type in ("clip", "siglip"):
        config = kind.config_class(vision_config=TINY, text_config=TEXT, **options)
    else:
        config = kind.config_class(**TINY | options)
    return randomised(kind(config))


def output_of(model, images):
    inputs = {"pixel_values": nchw(images)}
    if "dinov2" not in model.config.model_type:
        inputs["interpolate_pos_encoding"] = True
    if model.config.model_type == "vit_mae":
        return model.vit(**inputs).last_hidden_state[:, 0]
    outputs = getattr(model, "get_image_features", model)(**inputs)
    return next(outputs[x] for x in ("logits", "image_embeds", "pooler_output") if x in outputs)


def assert_in_memory_names_load(model, folder):
    expected = flatten(read_weights(str(folder), {}).params)
    torch.save(model.state_dict(), folder / "state.pt")
    np.testing.assert_equal(flatten(read_weights(str(folder / "state.pt"), {}).params), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DeiTForImageClassificationWithTeacher", {}),
        ("Dinov2WithRegistersModel", {"use_swiglu_ffn": True, "num_register_tokens": 2}),
        ("Dinov2Model", {"mlp_ratio": 2}),
        ("ViTMAEForPreTraining", DECODER),
        ("CLIPModel", {"projection_dim": 6}),
        ("SiglipModel", {}),
        pytest.param("ViTForImageClassification", {"qkv_bias": False}, marks=slow),
        pytest.param("DeiTForImageClassification", {}, marks=slow),
        pytest.param("Dinov2WithRegistersForImageClassification", {}, marks=slow),
        pytest.param("DeiTModel", {"hidden_act": "gelu_new"}, marks=slow),
        pytest.param("Dinov2WithRegistersModel", {"num_register_tokens": 0}, marks=slow),
        pytest.param("CLIPVisionModel", {}, marks=slow),
        pytest.param("CLIPVisionModelWithProjection", {"hidden_act": "gelu"}, marks=slow),
        pytest.param("CLIPForImageClassification", {}, marks=slow),
        pytest.param("SiglipVisionModel", {}, marks=slow),
        pytest.param("SiglipForImageClassification", {}, marks=slow),
    ],
)
def test_a_vit_at_its_own_size_and_another(tmp_path, name, options):
    theirs = twin(name, **options)
    theirs.save_pretrained(tmp_path)
    model = vit_jax.load(tmp_path)
    for size in ((32, 32), (24, 56)):
        assert_close(model(images_of(*size)), output_of(theirs, images_of(*size)))
    assert_in_memory_names_load(theirs, tmp_path)


@pytest.mark.parametrize("backbone", ["resnet", pytest.param("timm_backbone", marks=slow)])
def test_detr_on_a_padded_batch(tmp_path, backbone):
    own = {"embedding_size": 4, "hidden_sizes": [16, 32, 64, 128], "depths": [1, 2, 1, 1]}
    config = transformers.DetrConfig(
        backbone_config={"model_type": backbone, "out_indices": [4]}
        | (own if backbone == "resnet" else {"backbone": "resnet18"}),
        **{"d_model": 16, "num_queries": 5, "encoder_layers": 1, "decoder_layers": 2},
        **{f"{part}_ffn_dim": 24 for part in ("encoder", "decoder")},
        **{f"{part}_attention_heads": 2 for part in ("encoder", "decoder")},
        id2label={0: "nut", 1: "bolt"},
    )
    theirs = randomised(transformers.DetrForObjectDetection(config))
    theirs.save_pretrained(tmp_path)
    model, images, sizes = vit_jax.load(tmp_path), images_of(64, 96), [(64, 96), (60, 50)]
    mask = torch.ones(2, 64, 96)
    mask[1, 60:] = mask[1, :, 50:] = 0
    expected = transformers.DetrImageProcessorPil().post_process_object_detection(
        theirs(nchw(images), pixel_mask=mask), 0, sizes
    )
    for ours, wanted, size in zip(model.detect(images, sizes), expected, sizes, strict=True):
        order, extent = wanted["scores"].argsort(descending=True), np.array(size[::-1] * 2)
        assert_close(ours["scores"], wanted["scores"][order])
        assert_close(ours["labels"], wanted["labels"][order])
        assert_close(ours["boxes"] / extent, (wanted["boxes"][order].numpy() / extent).clip(0, 1))
    assert (model.labels, model.preprocessing.size) == (("nut", "bolt"), (800, 1333))
    assert_in_memory_names_load(theirs, tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *(
            (kind, {})
            for kind in ("ViT", "DeiT", "Bit", "CLIP", "Siglip", "Pvt", "ConvNext", "Beit")
        ),
        ("ViT", {"size": 40, "crop_pct": 0.5, "do_normalize": False}),
        ("ViT", {"size": [24, 40], "do_rescale": False, "image_mean": 100, "image_std": 50}),
        ("ViT", {"size": {"shortest_edge": 40}, "do_center_crop": True, "crop_size": 32}),
        ("Pvt", {"size": 32, "do_normalize": None, "rescale_factor": 0.01}),
        ("Bit", {"size": 40, "crop_size": 32, "do_convert_rgb": False}),
        ("CLIP", {"use_square_size": True}),
        ("ConvNext", {"size": 32, "crop_pct": 0.79}),
    ],
)
def test_a_processor(kind, settings):
    theirs = getattr(transformers, f"{kind}ImageProcessorPil").from_dict(settings)
    processor = settings | {"image_processor_type": f"{kind}ImageProcessor"}
    pp = to_preprocessing(processor, "vit", (16, 16))
    pixels = np.random.default_rng(0).integers(256, size=(60, 91, 4), dtype=np.uint8)
    pixels[..., 3] = 255 * (pixels[..., 3] > 99)
    image = Image.fromarray(pixels if theirs.do_convert_rgb else pixels[..., :3])
    (_, batch), *_ = batches(pp, [image], None)
    expected = theirs(image)["pixel_values"][0].transpose(1, 2, 0)
    assert_close((batch[0] / 255 - pp.mean) / pp.std, expected)


@pytest.mark.parametrize("shape", [(50, 77), (301, 200), (40, 131), (64, 70), (90, 90)])
def test_detrs_processor(shape):
    settings = {"size": {"shortest_edge": 64, "longest_edge": 107}}
    pp = to_preprocessing(settings, "detr", None)
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    view = canvas.for_evaluation(pixels, pp.size, stretch=False, like=pp)
    ours = view["image"][: view["size"][0], : view["size"][1]]
    expected = transformers.DetrImageProcessorPil(**settings)(pixels)["pixel_values"][0]
    assert_close((ours / 255 - pp.mean) / pp.std, expected.transpose(1, 2, 0))


@pytest.fixture
def folder(tmp_path):
    twin("ViTForImageClassification", num_labels=1).save_pretrained(tmp_path)
    return tmp_path


def edit(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"do_resize": False},
        {"resample": 1},
        {"resample": [2]},
        {"size": {"shortest_edge": 32}},
        {"size": {"max_height": 32, "max_width": 32}},
        {"crop_size": 300, "do_center_crop": True},
        {"pad_size": 300, "do_pad": True},
    ],
)
def test_a_processor_that_cannot_be_reproduced_refuses_images(folder, settings):
    edit(folder / "preprocessor_config.json", **settings)
    model = vit_jax.load(folder, image_size=24)
    assert model.preprocessing.size == (24, 24)
    with pytest.raises(UserError, match=next(iter(settings))):
        model.preprocess([np.zeros((32, 32, 3), np.uint8)])
    own = Preprocessing((32, 32))
    assert vit_jax.load(folder, preprocessing=own).preprocessing == own


def test_the_processors_file_is_the_one_that_transformers_reads(folder):
    edit(folder / "preprocessor_config.json", size=24)
    edit(folder / "processor_config.json", processor_class="CLIPProcessor")
    assert vit_jax.load(folder).preprocessing.size == (24, 24)
    edit(folder / "processor_config.json", image_processor={"size": 40})
    assert transformers.ViTImageProcessorPil.from_pretrained(folder).size.height == 40
    assert vit_jax.load(folder).preprocessing.size == (40, 40)
    edit(folder / "processor_config.json", image_processor={"image_processor_type": "Mine"})
    with pytest.raises(UserError, match="the class Mine"):
        vit_jax.load(folder).predict([np.zeros((32, 32, 3), np.uint8)])


def test_a_model_with_such_a_processor_runs_on_arrays(folder):
    expected = vit_jax.load(folder)(images_of(32, 32))
    edit(folder / "preprocessor_config.json", do_resize=False, image_mean=0.25)
    model = vit_jax.load(folder)
    assert_close(model(images_of(32, 32)), expected)
    assert model.preprocessing.mean == (0.25,) * 3


def test_the_wrapper_of_timms_models_keeps_its_problem_and_classes(tmp_path):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
    config = transformers.TimmWrapperConfig(
        architecture="vit_tiny_patch16_224",
        model_args=sizes,
        pretrained_cfg={"interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3},
        id2label={0: "nut", 1: "bolt"},
        problem_type="multi_label_classification",
    )
    transformers.TimmWrapperForImageClassification(config).save_pretrained(tmp_path)
    weights = read_weights(str(tmp_path), {})
    assert (weights.problem, weights.labels) == ("multi_label", ("nut", "bolt"))


def test_one_logit_gets_a_sigmoid_unless_it_is_a_regression(folder):
    model, image = vit_jax.load(folder), np.full((32, 32, 3), 40, np.uint8)
    (answer,) = model.predict([image])[0]["predictions"]
    assert_close(answer["probability"], 1 / (1 + np.exp(-model(model.preprocess([image]))[0, 0])))
    edit(folder / "config.json", problem_type="regression")
    assert vit_jax.load(folder).problem == "regression"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "swin"}, "'swin' model"),
        ({"hidden_act": "relu"}, "relu"),
        ({"head_dim": 4}, "head_dim"),
        ({"model_type": "pvt_v2", "patch_sizes": [3, 3, 3, 3]}, "patch_sizes"),
        ({"model_type": "detr", "dilation": True}, "dilation"),
        ({"model_type": "detr", "backbone": "resnet50d"}, "resnet50d"),
        ({"model_type": "detr", "position_embedding_type": "learned"}, "learned"),
    ],
)
def test_a_model_is_refused_from_its_config(folder, settings, named):
    edit(folder / "config.json", **settings)
    with pytest.raises(UserError, match=named):
        vit_jax.load(folder)


def test_dinov2s_classifier_and_its_backbone_alone(tmp_path):
    theirs = twin("Dinov2ForImageClassification", mlp_ratio=2)
    theirs.save_pretrained(tmp_path)
    images = images_of(32, 32)
    assert_close(vit_jax.load(tmp_path)(images), output_of(theirs, images))
    assert_close(vit_jax.load(f"{tmp_path}#dinov2")(images), output_of(theirs.dinov2, images))


def test_another_patch_size(folder):
    kernel = vit_jax.load(folder, patch_size=4).variables["params"]["embedding"]["kernel"]
    assert kernel.shape == (4, 4, 3, 16)


def test_an_export_keeps_the_processors_size(folder):
    edit(folder / "preprocessor_config.json", size=24)
    vit_jax.load(folder).export(folder / "timm", "timm")
    assert vit_jax.load(folder / "timm").preprocessing.size == (24, 24)
    theirs = peer("timm").create_model(f"local-dir:{folder / 'timm'}", pretrained=True).eval()
    images = images_of(24, 24)
    assert_close(vit_jax.load(folder, norm_eps=1e-6)(images), theirs(nchw(images)).detach())
