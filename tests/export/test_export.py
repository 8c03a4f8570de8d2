import dataclasses
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import vit_jax
from tests.samples import LABELS, model_of, random_images, tiny_pvt, tiny_resnet, tiny_vit
from vit_jax.config.preprocessing import GOOGLE_VIT, PVT_AUTHORS
from vit_jax.errors import UserError

HYBRID = {"resnet_layers": (1,), "resnet_width_factor": 0.5, "patch_size": 1}
SINCOS = {"classifier": "gap", "position_embedding": "sincos2d"}


def golden(reference, case):
    folder = reference / "golden" / case
    io = np.load(folder / "io.npz")
    source = next(folder.glob("weights.*"), folder)
    return vit_jax.load(source, image_size=io["image"].shape[1:3]), io


def in_timm(folder):
    timm = pytest.importorskip("timm", reason="`make reference` installs timm")
    import torch

    peer = timm.create_model(f"local-dir:{folder}", pretrained=True).eval().requires_grad_(False)
    return peer, lambda images: peer(torch.tensor(np.array(images)).permute(0, 3, 1, 2)).numpy()


def in_onnxruntime(model, path):
    pytest.importorskip("jax2onnx", reason="`make test-install` runs this with the onnx extra")
    import onnxruntime

    assert model.export(path, "onnx") == []
    session = onnxruntime.InferenceSession(path)
    return session, lambda images: session.run(["logits"], {"images": images})[0]


@pytest.mark.parametrize(
    "case", ["vit_google", "vit_google_gap", "vit_hybrid", "vit_hybrid_stem", "vit_big_vision"]
)
def test_golden_cases_as_npz(reference, tmp_path, case):
    model, io = golden(reference, case)
    model.export(tmp_path / "a.npz", "npz")
    arrays = np.load(tmp_path / "a.npz")
    np.savez(tmp_path / "bare.npz", **arrays)  # All that another loader sees.
    for name in ("a.npz", "bare.npz"):
        loaded = vit_jax.load(tmp_path / name)
        np.testing.assert_allclose(loaded(io["image"]), io["logits"], 0, 1e-4)
    if case == "vit_google":
        np.testing.assert_equal(
            {**arrays}, {**np.load(reference / "golden" / case / "weights.npz")}
        )


@pytest.mark.parametrize(
    "case",
    ["vit_timm", "vit_google_gap", "pvt_v2_timm", "pvt_v2_official", "pvt_v2_linear_official"],
)
def test_golden_cases_in_timm(reference, tmp_path, case):
    model, io = golden(reference, case)
    model.export(tmp_path, "timm", filter="bilinear" if "google" in case else None)
    np.testing.assert_allclose(in_timm(tmp_path)[1](io["image"]), io["logits"], 0, 1e-4)


@pytest.mark.parametrize("case", ["vit_google", "vit_hybrid", "pvt_official", "pvt_v2_official"])
def test_golden_cases_in_onnxruntime(reference, tmp_path, case):
    model, io = golden(reference, case)
    _, run = in_onnxruntime(model, tmp_path / "a.onnx")
    np.testing.assert_allclose(run(io["image"]), io["logits"], 0, 1e-4)
    np.testing.assert_allclose(run(io["image"][:1]), io["logits"][:1], 0, 1e-4)


@pytest.mark.parametrize(
    "module",
    [
        tiny_vit(stem_widths=(4, 8), patch_size=1, precision="bfloat16", remat=True, **SINCOS),
        tiny_pvt("pvt_v2_b2_li", image_size=(32, 48)),
        tiny_resnet(),
    ],
    ids=["stem", "linear", "resnet"],
)
def test_onnx_has_a_free_batch_and_the_metadata(tmp_path, module):
    session, run = in_onnxruntime(model_of(module), tmp_path / "a.onnx")
    images = random_images(5, *module.image_size)
    exact = model_of(vit_jax.models.with_fields(module, precision="float32"))
    np.testing.assert_allclose(run(images), exact(images), 0, 1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == [*LABELS]
    assert json.loads(metadata["preprocessing"])["filter"] == "bicubic"


@pytest.mark.parametrize(
    "module",
    [
        tiny_vit(hidden_size=49, num_heads=7, mlp_dim=1, image_size=(16, 24)),
        tiny_vit(**SINCOS),
        tiny_vit(position_embedding="none", gelu="exact"),
        tiny_pvt("pvt_v2_b1", mlp_ratios=(1.1, 2, 2, 2)),
        tiny_resnet(width=64, inner_width=64),
    ],
    ids=["odd", "sincos", "no_positions", "pvt_v2", "resnet"],
)
def test_timm_gets_the_logits_labels_and_preprocessing(tmp_path, module):
    model, images = model_of(module), random_images(2, *module.image_size)
    differences = model.export(tmp_path / "new" / "folder", "timm")
    assert len(differences) == (getattr(module, "position_embedding", "") == "sincos2d")
    loaded, expected = vit_jax.load(tmp_path / "new" / "folder"), np.asarray(model(images))
    assert (loaded.labels, loaded.preprocessing) == (LABELS, model.preprocessing)
    peer, run = in_timm(tmp_path / "new" / "folder")
    for logits in (loaded(images), run(images)):
        np.testing.assert_allclose(logits, expected, 0, 1e-5 * max(abs(expected).max(), 10))
    config = peer.pretrained_cfg
    assert (config["label_names"], config["crop_pct"]) == ([*LABELS], 0.875)
    assert (tuple(config["std"]), config["interpolation"]) == (PVT_AUTHORS.std, "bicubic")


@pytest.mark.parametrize("num_classes", [0, 3])
def test_timm_gets_clips_epsilon_and_projection(tmp_path, num_classes):
    clip = {"pre_norm": True, "patch_bias": False, "norm_eps": 1e-5, "projection_size": 5}
    module = tiny_vit(num_layers=1, num_classes=num_classes, **clip)
    model, images = model_of(module, labels=None), random_images(2, 16, 16)
    assert model.export(tmp_path, "timm") == []
    np.testing.assert_allclose(in_timm(tmp_path)[1](images), model(images), 0, 1e-4)


def test_timm_reads_the_npz(tmp_path):
    timm = pytest.importorskip("timm", reason="`make reference` installs timm")
    model, images = model_of(tiny_vit(), GOOGLE_VIT), random_images(2, 16, 16)
    assert model.export(tmp_path / "a.npz", "npz") == []
    model_of(tiny_vit()).export(tmp_path / "folder", "timm")
    peer, run = in_timm(tmp_path / "folder")
    for parameter in peer.parameters():
        parameter.zero_()
    timm.models.load_checkpoint(peer, str(tmp_path / "a.npz"))
    np.testing.assert_allclose(run(images), model(images), 0, 1e-4)


@pytest.mark.parametrize("format", ["npz", "timm", "onnx"])
def test_a_trained_model_keeps_its_predictions(command, trained, colours, tmp_path, format):
    model, out = vit_jax.load(trained), tmp_path / f"model.{format}"
    images = model.preprocess(colours / "test")
    if format == "onnx":
        session, run = in_onnxruntime(model, out)
        labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    else:
        flags = [f"--model={trained}", f"--format={format}", f"--out={out}"]
        assert command("export", *flags).status == 0
        run = vit_jax.load(out)
        labels = run.labels
    np.testing.assert_allclose(run(images), model(images), 0, 1e-4)
    assert [labels[n] for n in np.argmax(run(images), -1)[::7]] == ["blue", "green", "red"]


@pytest.mark.parametrize("format", ["npz", "timm"])
@pytest.mark.parametrize("has_zero_head", [False, True])
def test_numerics_that_move_the_outputs_are_refused(tmp_path, format, has_zero_head):
    model = model_of(tiny_vit(norm_eps=0.1))
    if has_zero_head:
        model.variables["params"]["head"]["kernel"] *= 0
    with pytest.raises(UserError, match=r"norm_eps 1e-0. where the model has 0.1.*by 1"):
        model.export(tmp_path / "new" / "a.npz", format)
    assert not [*tmp_path.iterdir()]


def test_harmless_numerics_pass_without_a_warning(tmp_path, caplog):
    assert model_of(tiny_vit(norm_eps=1e-12)).export(tmp_path / "timm", "timm") == []
    assert not caplog.text


def test_what_another_program_must_be_told_is_returned(tmp_path):
    module = tiny_vit(gelu="exact", norm_eps=1e-12, position_resize="bicubic", **SINCOS)
    model, images = model_of(module), random_images(1, 24, 16)
    assert "mean (0.485" in " ".join(model.export(tmp_path / "a.npz", "npz"))
    loaded = vit_jax.load(tmp_path / "a.npz")
    assert (loaded.module, loaded.labels) == (module, LABELS)
    assert loaded.preprocessing == model.preprocessing
    np.testing.assert_array_equal(loaded(images), model(images))

    said = " ".join(model.export(tmp_path / "timm", "timm"))
    assert "only at 16x16 px" in said
    assert said in (tmp_path / "timm" / "config.json").read_text()


@pytest.mark.parametrize("format", ["npz", "timm", "onnx"])
@pytest.mark.parametrize(
    ("problem", "word"), [("multi_label", "sigmoid"), ("regression", "values")]
)
def test_the_problem_and_the_tones_travel_and_are_told(tmp_path, format, problem, word):
    if format == "onnx":
        pytest.importorskip("jax2onnx", reason="`make test-install` runs this with the onnx extra")
    preprocessing = dataclasses.replace(PVT_AUTHORS, background=0, levels=(0, 4095))
    weights = model_of(tiny_vit(num_layers=1, **SINCOS), preprocessing).to_weights()
    model, out = vit_jax.Model(dataclasses.replace(weights, problem=problem)), tmp_path / "a.npz"
    said = " ".join(model.export(out, format))
    assert word in said and "grey level 0" in said and "4095 white" in said
    if format == "onnx":
        import onnxruntime

        metadata = onnxruntime.InferenceSession(out).get_modelmeta().custom_metadata_map
        stored = json.loads(metadata["problem"]), json.loads(metadata["preprocessing"])
        assert (stored[0], type(preprocessing)(**stored[1])) == (problem, model.preprocessing)
        return
    loaded = vit_jax.load(out, image_size=16)
    assert (loaded.problem, loaded.preprocessing) == (problem, model.preprocessing)


@pytest.mark.parametrize("format", ["npz", "timm", "onnx"])
def test_a_grey_model_takes_one_channel(tmp_path, format):
    if format == "onnx":
        pytest.importorskip("jax2onnx", reason="`make test-install` runs this with the onnx extra")
    grey = dataclasses.replace(PVT_AUTHORS, mean=(0.5,), std=(0.5,))
    model, out = model_of(tiny_vit(num_layers=1, in_channels=1), grey), tmp_path / "a.npz"
    (said,), images = model.export(out, format), random_images(2, 16, 16)[..., :1]
    assert "one channel" in said
    if format == "onnx":
        import onnxruntime

        logits = onnxruntime.InferenceSession(out).run(None, {"images": images})[0]
    else:
        assert vit_jax.load(out).preprocessing == model.preprocessing
        logits = (in_timm(out)[1] if format == "timm" else vit_jax.load(out))(images)
    np.testing.assert_allclose(logits, model(images), 0, 1e-4)


def test_more_names_than_an_npz_holds(tmp_path):
    model = model_of(tiny_vit(), GOOGLE_VIT, labels=("a" * 70_000, "b", "c"))
    with pytest.raises(UserError, match="class names take more than the 64 KB"):
        model.export(tmp_path / "a.npz", "npz")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("module", "format", "message"),
    [
        (tiny_pvt("pvt_v2_b0"), "npz", "not PVT"),
        (tiny_vit(stem_widths=(4,)), "npz", "convolutional stem"),
        (tiny_pvt("pvt_tiny"), "timm", "PVT v1"),
        (tiny_vit(**HYBRID), "timm", "hybrids"),
        (tiny_vit(representation_size=4), "timm", "pre_logits"),
        (tiny_vit(classifier="token_gap"), "timm", "classifier=token_gap"),
        (tiny_vit(patch_bias=False), "timm", "patch_bias=False"),
        (tiny_resnet(), "timm", "these widths"),
        (vit_jax.models.with_head(tiny_resnet(), "semantic_fpn"), "timm", "use onnx"),
        (tiny_vit(), "torch", "npz, timm, transformers, onnx"),
    ],
)
def test_models_that_a_format_cannot_hold(tmp_path, module, format, message):
    with pytest.raises(UserError, match=message):
        model_of(module, labels=None).export(tmp_path / f"a.{format}", format)
    assert not [*tmp_path.iterdir()]


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(UserError, match=r"vit_jax\[onnx]"):
        model_of(tiny_vit()).export(tmp_path / "a.onnx", "onnx")


def test_nothing_is_replaced_unasked(command, trained, tmp_path):
    def export(format, out, *flags):
        return command("export", f"--model={trained}", f"--format={format}", f"--out={out}", *flags)

    for format, out in (("NPZ", tmp_path / "a.NPZ"), ("timm", tmp_path / "folder")):
        assert export(format, out).status == 0
        assert export(format, out).status == 0
        with pytest.raises(UserError, match="another model"):
            model_of(tiny_vit()).export(out, format.lower())
        model_of(tiny_vit()).export(out, format.lower(), overwrite=True)
        assert "--overwrite" in export(format, out).refusal()
        assert export(format, out, "--overwrite").status == 0
        assert vit_jax.load(out).labels == ("blue", "green", "red")
    assert "holds other files" in export("timm", trained, "--overwrite").refusal()
    assert "is a folder" in export("onnx", tmp_path).refusal()
    assert "name it a.npz" in export("npz", tmp_path / "a").refusal()
    assert "local path" in export("npz", "hf://me/a.npz").refusal()


def test_a_folder_or_a_link_stays_itself(tmp_path, monkeypatch):
    folder, link = tmp_path / "folder", tmp_path / "link"
    (folder / "lost+found").mkdir(parents=True)
    (folder / ".DS_Store").touch()
    link.symlink_to(folder)
    monkeypatch.chdir(folder)
    for out, labels in ((".", "abc"), (".", "def"), (link, "ghi")):
        model_of(tiny_vit(), labels=(*labels,)).export(out, "timm", overwrite=labels != "abc")
        assert vit_jax.load(".").labels == (*labels,)
    assert (
        link.is_symlink() and (folder / ".DS_Store").exists() and len([*Path().glob("[!.]*")]) == 4
    )

    (tmp_path / "link.npz").symlink_to("a.npz")
    model_of(tiny_vit()).export(tmp_path / "link.npz", "npz")
    assert (tmp_path / "link.npz").is_symlink() and (tmp_path / "a.npz").is_file()
    os.mkfifo(tmp_path / "pipe.npz")
    with pytest.raises(UserError, match="a pipe"):
        model_of(tiny_vit()).export(tmp_path / "pipe.npz", "npz", overwrite=True)


@pytest.mark.parametrize("failing", range(5))
def test_a_failed_replacement_leaves_the_earlier_export(tmp_path, monkeypatch, failing):
    def replace(source, target, real=Path.replace, moves=iter(range(99))):  # noqa: B008
        if next(moves) == failing:
            raise OSError("The disk has gone.")
        return real(source, target)

    model_of(tiny_vit()).export(tmp_path, "timm")
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(OSError, match="has gone"):
        model_of(tiny_vit(num_layers=1)).export(tmp_path, "timm", overwrite=True)
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("format", "writer"),
    [("npz", "numpy.lib.format.write_array"), ("timm", "safetensors.numpy.save")],
)
def test_an_interrupted_export_leaves_nothing(command, trained, tmp_path, format, writer):
    def interrupt(*_, **__):
        patch.undo()
        signal.raise_signal(signal.SIGTERM)

    flags = [f"--model={trained}", f"--format={format}", f"--out={tmp_path}/a.{format}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, interrupt)
        assert command("export", *flags).status == 130
    assert not [*tmp_path.iterdir()]
