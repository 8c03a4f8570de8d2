"""Classifying by text, against tiny twins of CLIP and SigLIP 2, and the real SigLIP."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.samples import COLOURS, read_results
from tests.twins import assert_close, images_of, nchw, peer, randomised
from vit_jax.config.class_lists import class_names
from vit_jax.errors import UserError

torch, transformers, tokenizers = map(peer, ("torch", "transformers", "tokenizers"))

TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
WORDS = ["<pad>", "<unk>", "<bos>", "a", "photo", "of", ".", *COLOURS, "dark", "<eos>"]
IDS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 11}


def save_twin(folder, family):
    """Returns the model, and a function that tokenises texts as its authors do."""
    kind = getattr(transformers, f"{family}Model")
    config = kind.config_class(
        vision_config=TINY | {"image_size": 16, "patch_size": 8},
        text_config=TINY | IDS | {"max_position_embeddings": 10},
    )
    theirs = randomised(kind(config))
    theirs.logit_scale.fill_(2.0)
    theirs.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A <eos>" if family == "CLIP" else "$A <eos>", None, [("<bos>", 2), ("<eos>", 11)]
    )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>"
    )
    wrapped.save_pretrained(folder)
    padding = {"padding": True} if family == "CLIP" else {"padding": "max_length", "max_length": 10}
    return theirs, lambda texts: torch.tensor(wrapped(texts, **padding)["input_ids"])


@pytest.fixture(scope="module")
def siglip(made_once):
    return made_once("siglip", lambda folder: save_twin(folder, "Siglip"))


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_a_twin_gives_transformers_logits_and_probabilities(tmp_path, family):
    (theirs, tokenise), images = save_twin(tmp_path, family), images_of(16, 16)
    model = vit_jax.load(tmp_path, classes=["Red", "dark_blue"])
    tokens = tokenise(["a photo of a red.", "a photo of a dark blue."])
    outputs = theirs(input_ids=tokens, pixel_values=nchw(images))
    assert_close(model(images), outputs.logits_per_image)
    assert_close(model.embed_text("A photo of a RED."), outputs.text_embeds[:1])

    photo = Image.new("RGB", (16, 16), "red")
    logits = theirs(input_ids=tokens, pixel_values=nchw(model.preprocess(photo))).logits_per_image
    chances = logits.softmax(-1) if family == "CLIP" else logits.sigmoid()
    found = [x["probability"] for x in model.predict(photo)[0]["predictions"]]
    assert_close(found, chances[0].sort(descending=True).values)

    both = vit_jax.load(tmp_path, classes=["red", "blue"], prompt=["{}", "a {}"])
    mean = model.embed_text(["red", "a red"]).mean(axis=0)
    row = np.asarray(both.variables["params"]["head"]["kernel"])[:, 0]
    assert_close(row, np.exp(2) * mean / np.linalg.norm(mean))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "red"}, "a list of names"),
        ({"classes": ["red", "red"]}, "more than once"),
        ({"classes": ["red"], "prompt": "a photo"}, "needs {}"),
        ({"prompt": "a {}"}, "needs the classes"),
        ({"classes": ["red " * 9]}, "reads at most 10"),
    ],
)
def test_refusals(siglip, options, message):
    with pytest.raises(UserError, match=message):
        vit_jax.load(siglip, **options)


def test_the_commands_take_classes_or_the_folders_names(command, siglip, colours, tmp_path):
    files = sorted((colours / "test").glob("*/*"))
    assert "--classes=" in command("predict", f"--model={siglip}", files[0]).refusal()
    (tmp_path / "names.TXT").write_text("\ufeffred\r\n\r\n green\r\nblue\r\n")
    flags = f"--model={siglip}", "--precision=float32", "--json", "--prompt=a {}"
    lines = command("predict", *flags, f"--classes={tmp_path}/names.TXT", *files).out.splitlines()
    found = [json.loads(line)["predictions"][0]["label"] for line in lines]
    right = np.mean([label == file.parent.name for label, file in zip(found, files, strict=True)])
    for classes in ([], ["--classes=green, red,blue"]):
        scores = command("eval", *flags, f"--dataset={colours}", *classes).json()
        assert scores["top1"] == pytest.approx(right)

    for index, name in enumerate(COLOURS):
        shutil.copytree(colours / "test" / name, tmp_path / "numbers" / str(index))
    refused = command("eval", f"--model={siglip}", f"--dataset={tmp_path}/numbers")
    assert "are numbers" in refused.refusal()


def test_classes_that_could_only_give_a_confident_wrong_answer_are_refused(tmp_path):
    save_twin(tmp_path / "clip", "CLIP")
    with pytest.raises(UserError, match="one alone would get 100%"):
        vit_jax.load(tmp_path / "clip", classes=["red"])
    (tmp_path / "names.csv").write_text("red,green")
    with pytest.raises(UserError, match=r"must be a \.txt file"):
        class_names(str(tmp_path / "names.csv"))


def test_weights_with_no_text_tower_say_so(backbone):
    with pytest.raises(UserError, match="can't read text"):
        vit_jax.load(backbone, classes=["red"])


def test_fine_tuning_starts_from_the_texts_head(siglip, colours, tmp_path):
    model = vit_jax.load(siglip, classes=["red", "green", "blue"], prompt="a {}")
    keys = {"dataset": str(colours), "total_steps": 1, "batch": 4, "base_lr": 0.0}
    vit_jax.train("finetune", tmp_path, keys | {"calibrate": False}, model=model)
    tuned = vit_jax.load(tmp_path)
    assert (tuned.labels, tuned.problem) == (("blue", "green", "red"), "single_label")
    assert_close(tuned(images_of(16, 16))[:, ::-1], model(images_of(16, 16)))


@pytest.mark.slow
def test_a_student_learns_from_images_that_have_no_labels(train, siglip, colours, tmp_path):
    (tmp_path / "images").mkdir()
    for index, file in enumerate(sorted(colours.glob("*/*/*"))):
        shutil.copy(file, tmp_path / "images" / f"{index}{file.suffix}")
    flags = f"--config.teacher={siglip}", "--config.distillation.classes=red,green,blue,dark"
    done = train(*flags, f"--config.dataset={tmp_path}/images", "--config.total_steps=40")
    assert done.status == 0, done.err
    results = read_results(train.workdir)
    assert results["labels_from_teacher"] and results["top1"] > 0.8
    assert vit_jax.load(train.workdir).labels == ("red", "green", "blue", "dark")


@pytest.mark.slow
@pytest.mark.hub
def test_the_real_siglip_on_photographs(real_data):
    name, classes = (
        "google/siglip-base-patch16-224",
        ["beetle", "Vase", "bull mastiff/dog", "chair"],
    )
    photos = [Image.open(path) for path in sorted(real_data("photos").glob("*.png"))[:2]]
    model = vit_jax.load(name, classes=classes)
    # This is what transformers' own tokenizer does, which needs the library sentencepiece.
    texts = [f"a photo of a {x.lower().replace('/', '')}" for x in classes]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    tokens = tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt")
    pixels = transformers.SiglipImageProcessorPil.from_pretrained(name)(photos, return_tensors="pt")
    with torch.no_grad():
        theirs = transformers.SiglipModel.from_pretrained(name)(tokens["input_ids"], **pixels)
    np.testing.assert_allclose(model(model.preprocess(photos)), theirs.logits_per_image, 0, 0.02)
