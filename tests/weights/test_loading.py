import logging
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest

import vit_jax
from tests.samples import google_arrays, random_images, random_params, save_npz, tiny_vit
from vit_jax import checkpoint, models
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten
from vit_jax.weights.augreg import augreg_filename
from vit_jax.weights.labels import imagenet, match_classes

BLOCK = "Transformer/encoderblock_"
TABLE = "Transformer/posembed_input/pos_embedding"


def assert_params(model, expected):
    actual = flatten(model.variables["params"])
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array)


@pytest.mark.parametrize(
    "module",
    [
        tiny_vit(num_layers=11, representation_size=5),
        tiny_vit(classifier="gap", num_classes=0),
        tiny_vit(resnet_layers=(2, 1), resnet_width_factor=0.5, patch_size=1),
    ],
)
def test_the_architecture_is_read_from_old_and_linen_names(tmp_path, module):
    expected = flatten(random_params(module))
    for arrays in (google_arrays(module), expected):
        model = vit_jax.load(save_npz(tmp_path / "w.npz", arrays))
        assert model.module == module
        assert model.preprocessing.squash
        assert_params(model, expected)


def test_big_visions_scanned_bfloat16_training_state(tmp_path):
    params = flatten(random_params(tiny_vit()))
    params = {name: x.astype(ml_dtypes.bfloat16) for name, x in params.items()}
    params[TABLE][:, 0] = 0
    arrays = {name: x for name, x in params.items() if BLOCK not in name}
    arrays["pos_embedding"] = arrays.pop(TABLE)[:, 1:]
    for leaf in (name.removeprefix(f"{BLOCK}0/") for name in params if f"{BLOCK}0/" in name):
        layers = [params[f"{BLOCK}{index}/{leaf}"] for index in range(3)]
        arrays[f"Transformer/encoderblock/{leaf}"] = np.stack(layers)
    arrays = {f"params/{name}": x.view("V2") for name, x in arrays.items()} | {"opt/count": 7}
    model = vit_jax.load(save_npz(tmp_path / "w.npz", arrays))
    assert_params(model, {name: x.astype(np.float32) for name, x in params.items()})
    assert (model.preprocessing.filter, model.preprocessing.crop_fraction) == ("area", 0.875)


def test_upstreams_pair_of_calls(tmp_path):
    path = save_npz(tmp_path / "w.npz", google_arrays(models.get_model("testing", image_size=32)))
    params, images = checkpoint.load(str(path)), random_images(2, 32, 32)
    params["pre_logits"] = {}
    module = models.get_model("testing", num_classes=1000)
    logits = module.apply({"params": params}, inputs=images, train=False)
    np.testing.assert_allclose(logits, vit_jax.load(path)(images), atol=1e-5)


@pytest.mark.parametrize(
    "lost",
    [f"{BLOCK}0/", f"{BLOCK}1/", f"{BLOCK}2/LayerNorm_2/bias", "cls", TABLE, "head/kernel"],
)
def test_a_missing_array_is_named(tmp_path, lost):
    arrays = {key: x for key, x in google_arrays(tiny_vit()).items() if not key.startswith(lost)}
    with pytest.raises(UserError, match=f"missing: {lost}"):
        vit_jax.load(save_npz(tmp_path / "w.npz", arrays))


@pytest.mark.parametrize(
    ("key", "array", "fault"),
    [
        ("stray/kernel", np.ones(3), "extra"),
        (f"{BLOCK}0/MlpBlock_3/Dense_0/kernel", np.ones((16, 23)), "misshapen"),
        (f"{BLOCK}0/MultiHeadDotProductAttention_1/query/kernel", np.ones((16, 4, 4)), "misshapen"),
        (f"{BLOCK}0/MultiHeadDotProductAttention_1/query/bias", np.ones(16), "misshapen"),
        ("embedding/kernel", np.ones((192, 16)), "misshapen"),
        ("embedding/bias", np.full(16, np.nan), "not finite"),
    ],
)
def test_a_bad_array_is_named(tmp_path, key, array, fault):
    with pytest.raises(UserError, match=f"{fault}: {key}"):
        vit_jax.load(save_npz(tmp_path / "w.npz", google_arrays(tiny_vit()) | {key: array}))


def test_a_published_hybrid_without_its_last_unit(tmp_path, caplog):
    module = models.get_model(
        "R26+ViT-S_32", num_layers=1, resnet_layers=(2, 2, 2, 1), image_size=32
    )
    with pytest.raises(UserError, match="block4/unit2 is missing"):
        vit_jax.load(save_npz(tmp_path / "w.npz", google_arrays(module)))
    assert "No published model of this width has num_layers=1" in caplog.text


def test_a_published_architecture_without_its_last_block(tmp_path):
    module = models.get_model("ViT-Ti_16", num_layers=11, image_size=32)
    path = save_npz(tmp_path / "w.npz", google_arrays(module))
    with pytest.raises(UserError, match="encoderblock_11 is missing"):
        vit_jax.load(path)
    assert vit_jax.load(path, num_layers=11).module == module


@pytest.mark.parametrize("name", ["w.npz", "w.pth", "w.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04 and no more"])
def test_a_file_that_is_not_a_checkpoint(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name} is cut off, damaged or not a checkpoint"):
        vit_jax.load(tmp_path / name)


def test_a_pickle_runs_no_code(tmp_path):
    class Creates:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    with zipfile.ZipFile(tmp_path / "w.pth", "w") as archive:
        archive.writestr("w/data.pkl", pickle.dumps({"model": {"x": Creates()}}))
    with pytest.raises(UserError, match="no state dict"):
        vit_jax.load(tmp_path / "w.pth")
    assert not (tmp_path / "created").exists()


def test_adapting_is_logged(tmp_path, caplog):
    path = save_npz(tmp_path / "w.npz", google_arrays(tiny_vit(representation_size=5)))
    with caplog.at_level(logging.INFO, "vit_jax"):
        model = vit_jax.load(path, num_classes=4, image_size=(24, 32))
    for change in ("from 2x2 to 3x4", "Dropped the head", "Dropped pre_logits", "new head for 4"):
        assert change in caplog.text
    assert model.preprocessing.size == (24, 32)
    np.testing.assert_array_equal(model(random_images(1, 24, 32)), np.zeros((1, 4)))
    assert vit_jax.load(path, num_classes=3).variables["params"]["head"]["kernel"].any()


def test_overrides_supply_what_a_file_cannot_say(tmp_path):
    path = save_npz(tmp_path / "w.npz", google_arrays(tiny_vit()))
    model = vit_jax.load(path, gelu="exact", labels="abc")
    assert (model.module.gelu, model.labels) == ("exact", ("a", "b", "c"))
    with pytest.raises(UserError, match="2 label names for 3 classes"):
        vit_jax.load(path, labels="ab")


def test_a_thousand_unnamed_classes_are_imagenets(tmp_path):
    path = save_npz(tmp_path / "w.npz", google_arrays(tiny_vit(num_classes=1000)))
    labels = vit_jax.load(path).labels
    classes = ["n01443537", "Tench", "golden_retriever"]
    assert match_classes(classes, labels, 1000, ordered=False) == [1, 0, 207]
    assert match_classes(list(imagenet()), labels, 1000, ordered=True) == list(range(1000))
    with pytest.raises(UserError, match="'crane' matches several"):
        match_classes(["crane"], labels, 1000, ordered=False)


def test_a_model_without_names_never_guesses_a_folders_order():
    assert match_classes(["1", "10", "2"], None, 11, ordered=True) == [1, 10, 2]
    assert match_classes(["1", "9", "2"], None, 10, ordered=False) == [1, 9, 2]
    with pytest.raises(UserError, match="#class_order=data if their order is dog, cat"):
        match_classes(["dog", "cat"], None, 2, ordered=True)
    with pytest.raises(UserError, match="by number"):
        match_classes(["cat", "dog"], None, 2, ordered=False)


def test_the_best_augreg_run(tmp_path):
    best = "R_Ti_16-i21k-300ep-lr_0.001-aug_none-wd_0.03-do_0.0-sd_0.0"
    assert augreg_filename("R_Ti_16", "gs://vit_models/augreg") == best
    assert augreg_filename("Ti_16-any.npz", str(tmp_path)) == "Ti_16-any"
    rows = "DS, final_val,filename\n\ni21k,0.5,Ti_16-b\ni21k,0.4,Ti_16-a\ni1k,0.9,Ti_16-c\n,,\n"
    rows += "i21k,nan,Ti_16-diverged\n"
    (tmp_path / "index.csv").write_text(rows, "utf-8-sig", newline="\r\n")
    assert augreg_filename("Ti_16", str(tmp_path)) == "Ti_16-b"
    (tmp_path / "index.csv").write_text(rows.replace(",", ";"))
    with pytest.raises(UserError, match="first line names the columns"):
        augreg_filename("Ti_16", str(tmp_path))
