"""Exports for transformers, and the model card."""

import dataclasses
import re

import pytest
import yaml
from PIL import ExifTags, Image

import vit_jax
from tests.paths import ROOT
from tests.samples import LABELS, model_of, read_results, tiny_pvt, tiny_resnet, tiny_vit
from tests.twins import assert_close, peer
from vit_jax import models
from vit_jax.config.preprocessing import BIG_VISION, GOOGLE_VIT, PVT_AUTHORS, Preprocessing
from vit_jax.errors import UserError

PHOTO = Image.open(ROOT / "docs/attention.jpg").resize((90, 70))
CROPPED = dataclasses.replace(PVT_AUTHORS, round_down=True)
SMALL = {"depths": (1, 0, 0, 1)}
DINO = {"num_layers": 1, "layer_scale": 1.0, "mlp_dim": 32}
slow = pytest.mark.slow


def run_the_cards_code(folder, monkeypatch, photo=PHOTO, **saving):
    peer("transformers")
    monkeypatch.chdir(folder.parent)
    photo.save("photo.jpg", **saving)
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(code.replace("FOLDER", folder.name), names := {})
    return names


@pytest.mark.parametrize(
    "module",
    [
        tiny_vit(num_layers=1),
        tiny_vit(num_layers=1, classifier="gap"),
        tiny_vit(**DINO, registers=2),
        pytest.param(
            tiny_vit(**DINO | {"mlp_dim": 24}, swiglu=True, classifier="token_gap"), marks=slow
        ),
        pytest.param(tiny_pvt("pvt_tiny", **SMALL), marks=slow),
        pytest.param(tiny_pvt("pvt_v2_b2_li", **SMALL), marks=slow),
    ],
)
def test_transformers_gives_our_logits_from_a_file(module, tmp_path, monkeypatch):
    model = model_of(module, CROPPED)
    assert model.export(tmp_path / "out", "transformers") == []
    theirs = run_the_cards_code(tmp_path / "out", monkeypatch)
    assert_close(model(model.preprocess("photo.jpg")), theirs["outputs"].logits.detach())
    assert tuple(theirs["model"].config.id2label.values()) == LABELS
    loaded = vit_jax.load(tmp_path / "out")
    assert_close(loaded(loaded.preprocess("photo.jpg")), theirs["outputs"].logits.detach())


@pytest.mark.parametrize("format", ["timm", "transformers"])
@pytest.mark.parametrize("background", [255, 128])
def test_the_cards_code_reads_a_turned_and_transparent_image_as_we_do(
    format, background, tmp_path, monkeypatch
):
    peer(format)
    preprocessing = Preprocessing(filter="bilinear", background=background)
    model = model_of(tiny_vit(num_layers=1, gelu="exact"), preprocessing)
    model.export(tmp_path / "out", format)
    photo, exif = PHOTO.convert("RGBA"), Image.Exif()
    photo.paste((0, 0, 0, 0), (0, 0, 40, 30))
    exif[ExifTags.Base.Orientation] = 6
    theirs = run_the_cards_code(tmp_path / "out", monkeypatch, photo, format="PNG", exif=exif)
    logits = getattr(theirs["outputs"], "logits", theirs["outputs"])
    assert_close(model(model.preprocess("photo.jpg")), logits.detach())


@slow
def test_a_segformer_on_our_pvt_v2_keeps_its_logits_despite_other_epsilons(tmp_path, monkeypatch):
    backbone = tiny_pvt("pvt_v2_b0", **SMALL, norm_eps=0.1, patch_norm_eps=0.5)
    module = models.with_fields(models.with_head(backbone, "segformer"), width=8, num_classes=3)
    model = model_of(module, Preprocessing(filter="bilinear", exact_size=True))
    assert model.export(tmp_path / "out", "transformers") == []
    logits = run_the_cards_code(tmp_path / "out", monkeypatch)["outputs"].logits.detach()
    images = model.preprocess("photo.jpg")
    ours = module.apply(model.variables, images, train=False, method="coarse_logits")
    assert_close(ours, logits.permute(0, 2, 3, 1))
    assert_close(vit_jax.load(tmp_path / "out")(images), model(images))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (tiny_vit(classifier="gap", class_token=True), "classifier=gap"),
        (tiny_vit(position_embedding="rotary"), "rotary"),
        (tiny_vit(layer_scale=1.0), "mlp_dim=24"),
        (tiny_resnet(), "a ResNet"),
    ],
)
def test_what_it_cannot_represent_is_refused(module, message, tmp_path):
    with pytest.raises(UserError, match=message):
        model_of(module).export(tmp_path / "out", "transformers")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["timm", "transformers"])
@pytest.mark.parametrize("preprocessing", [GOOGLE_VIT, BIG_VISION])
def test_a_filter_that_the_program_lacks_is_refused_until_it_is_replaced(
    format, preprocessing, tmp_path
):
    model, out = model_of(tiny_vit(num_layers=1), preprocessing), tmp_path / "out"
    with pytest.raises(UserError, match=rf"{preprocessing.filter}, which {format} lacks"):
        model.export(out, format)
    assert not out.exists()
    with pytest.raises(UserError, match="not 'Bicubic'"):
        model.export(out, format, filter="Bicubic")
    model.export(out, format, filter="bicubic")
    assert f"resize filter {preprocessing.filter}" in (out / "README.md").read_text()
    assert vit_jax.load(out).preprocessing.filter == "bicubic"
    assert model.preprocessing.filter == preprocessing.filter


def test_a_run_from_scratch_gives_our_logits_on_a_larger_image(
    command, trained, tmp_path, monkeypatch
):
    flags = f"--model={trained}", f"--out={tmp_path}/out"
    needless = command("export", *flags, "--format=timm", "--filter=bicubic")
    assert "keeps the model's filter, bilinear" in needless.refusal()
    assert command("export", *flags, "--format=transformers").status == 0
    theirs, model = run_the_cards_code(tmp_path / "out", monkeypatch), vit_jax.load(trained)
    assert_close(model(model.preprocess("photo.jpg")), theirs["outputs"].logits.detach())


def test_a_run_stores_the_filter_that_it_is_given(train):
    assert train("--config.pp.filter=area").status == 0
    assert vit_jax.load(train.workdir).preprocessing.filter == "area"


def test_the_card_has_the_runs_scores_and_no_local_path(command, trained, colours, tmp_path):
    flags = f"--model={trained}", "--format=timm"
    assert command("export", *flags, f"--out={tmp_path}/same").status == 0
    card = (tmp_path / "same/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "image-classification"
    assert re.search(rf"top1 \| {read_results(trained)['top1']:.4f} \| 0\.\d+ to", card)
    assert "blue, green, red" in card and "from scratch" in card
    assert not {trained.parent.parent.name, colours.name} & {*re.split(r"[\s/]", card)}

    assert command("export", *flags, f"--out={tmp_path}/larger", "--image_size=32").status == 0
    assert "No score was recorded" in (tmp_path / "larger/README.md").read_text()
