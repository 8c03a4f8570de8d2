"""What a source's suffixes, a run's flags and a config say of the weights' inputs and outputs."""

import argparse
import json
import re
import shutil

import flax.linen as nn
import numpy as np
import pytest
from safetensors.numpy import load_file

import vit_jax
from tests.twins import assert_close, peer, saved
from tests.weights.test_training_outputs import VIT
from tests.write_peer_fixtures import FOLDER
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten, param_shapes
from vit_jax.weights.formats import training_args
from vit_jax.weights.formats.timm import architectures
from vit_jax.weights.labels import match_classes
from vit_jax.weights.sources import read_weights

FOLDERS = sorted(map(str, range(12)))


@pytest.fixture
def bare(tmp_path):
    """Saves a ViT with no config, beside some notes, and returns its source."""

    def write(outputs=3, rename=str, **notes):
        arrays = load_file(FOLDER / "timm_vit/model.safetensors")
        arrays["head.weight"] = np.ones((outputs, len(arrays["norm.bias"])), np.float32)
        arrays["head.bias"] = np.ones(outputs, np.float32)
        state = {rename(key): x for key, x in arrays.items()}
        return f"{saved(tmp_path / 'vit.pth', {'model': state, **notes})}#num_heads=1"

    return write


def outputs_for(classes, source):
    weights = read_weights(source, {})
    return match_classes(classes, weights.labels, weights.module.num_classes, ordered=False)


def test_numbered_folders_need_an_order_where_the_two_differ(bare):
    source = bare(12)
    for classes in (FOLDERS, ["1", "2"]):
        with pytest.raises(UserError, match=r"#class_order=text.*#class_order=numeric"):
            outputs_for(classes, source)
    assert outputs_for(["0", "1"], source) == [0, 1]
    assert outputs_for(FOLDERS, f"{source}#class_order=text") == [*range(12)]
    assert outputs_for(["1", "2"], f"{source}#class_order=text") == [1, 4]
    assert outputs_for(FOLDERS, f"{source}#class_order=numeric") == [*map(int, FOLDERS)]
    assert outputs_for([*"abcdefghijkl"], f"{source}#class_order=data") == [*range(12)]
    with pytest.raises(UserError, match="numeric or text or data"):
        outputs_for(FOLDERS, f"{source}#class_order=mine")


def test_a_source_names_its_outputs(bare):
    assert outputs_for(["1", "cat"], f"{bare()}#labels=cat, dog,1") == [2, 0]
    assert read_weights(bare(1), {}).problem == "multi_label"
    assert read_weights(f"{bare(1)}#problem=regression", {}).problem == "regression"
    with pytest.raises(UserError, match="2 label names for 3"):
        read_weights(f"{bare()}#labels=cat,dog", {})


@pytest.mark.parametrize("notes", [{"class_to_idx": {"a": 1, "b": 0}}, {"classes": ["b", "a"]}])
def test_class_names_beside_a_state_dict(bare, notes):
    assert read_weights(bare(2, **notes), {}).labels == ("b", "a")
    assert read_weights(bare(3, **notes), {}).labels is None


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ({"eval_crop_ratio": 1.0}, "crop_fraction", 1.0),
        ({"val_resize_size": 40, "val_crop_size": 32}, "crop_fraction", 0.8),
        ({"crop_mode": "squash"}, "squash", True),
        ({"imagenet_default_mean_and_std": False}, "mean", (0.5,) * 3),
    ],
)
def test_a_runs_flags_give_the_preprocessing(bare, flags, field, value):
    weights = read_weights(bare(args=argparse.Namespace(**flags)), {})
    assert getattr(weights.preprocessing, field) == value


def test_flags_that_cannot_be_reproduced_are_refused(bare):
    with pytest.raises(UserError, match="input_img_mode is YCbCr"):
        read_weights(bare(args={"input_img_mode": "YCbCr"}), {})


def test_a_backbone_out_of_an_openmmlab_model_keeps_its_normalisation(bare):
    config = "img_norm_cfg = dict(mean=[0, 51, 102], std=[255, 255, 255], to_rgb=True)"
    meta = {"mmcv_version": "1.3.8", "config": config}
    assert read_weights(bare(meta=meta), {}).preprocessing.mean == (0, 0.2, 0.4)
    with pytest.raises(UserError, match="BGR"):
        read_weights(bare(meta=meta | {"config": config.replace("True", "False")}), {})


def test_a_run_of_timm_has_the_to_preprocessing_its_tag(tmp_path):
    timm, name = peer("timm"), "vit_small_patch16_224.dino"
    for tagged in timm.list_pretrained():
        if architectures.is_vit(tagged.partition(".")[0]):
            ours, theirs = training_args.timm_defaults(tagged), timm.get_pretrained_cfg(tagged)
            assert (ours.mean, ours.std) == (tuple(theirs.mean), tuple(theirs.std)), tagged
            assert (ours.crop_fraction, ours.filter) == (theirs.crop_pct, theirs.interpolation)
            assert ours.squash == (theirs.crop_mode == "squash")
    tree = {"arch": name, "args": {"model": name, "model_kwargs": VIT}}
    tree["state_dict"] = timm.create_model(name, **VIT).state_dict()
    pp = read_weights(str(saved(tmp_path / "last.pth.tar", tree)), {}).preprocessing
    assert (pp.size, pp.mean, pp.crop_fraction) == ((32, 32), (0.485, 0.456, 0.406), 0.9)


def test_dinov2s_chunks_of_blocks_are_joined(bare):
    expected = flatten(read_weights(bare(), {}).params)
    source = bare(rename=lambda key: re.sub(r"^blocks\.(\d+)", r"blocks.\1.\1", key))
    np.testing.assert_equal(flatten(read_weights(source, {}).params), expected)
    with pytest.raises(UserError, match="same number"):
        read_weights(bare(rename=lambda key: re.sub(r"^blocks\.\d+", r"\g<0>.0", key)), {})


@pytest.mark.parametrize(
    "setting",
    [
        {"problem_type": "multilabel"},
        {"is_causal": True},
        {"auto_map": {"AutoModel": "mine.MyViT"}},
        {"transformers_weights": "other.safetensors"},
    ],
)
def test_settings_of_transformers_that_change_the_model_are_refused(tmp_path, setting):
    path = shutil.copytree(FOLDER / "transformers_vit", tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises(UserError, match=next(iter(setting))):
        read_weights(str(path.parent), {})


def test_a_loss_that_training_would_not_add_is_refused():
    class Balanced(nn.Module):
        @nn.compact
        def __call__(self, images, *, train):
            self.sow("notes", "balance_loss", images.mean())
            return images

    with pytest.raises(UserError, match="notes/balance_loss, which would not be added"):
        param_shapes(Balanced(), (8, 8))


def test_the_reported_classifiers(real_data, command):
    root = real_data("reports")
    folder = root / "dinov2_chunked_blocks"
    io = np.load(folder / "io.npz")
    model = vit_jax.load(folder / "teacher_checkpoint.pth", num_heads=2)
    assert_close(model.embed(io["image"]), io["embedding"])
    folder = root / "numbered_folders"
    flags = (f"--model={folder}/vit.pth#num_heads=2#class_order=text", f"--dataset={folder}/data")
    assert command("eval", *flags, "--json").json()["top1"] == 1
