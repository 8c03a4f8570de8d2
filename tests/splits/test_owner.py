"""No image, copy or group is on two sides of a split, and no score is on images that were seen."""

import dataclasses
import io
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vit_jax
import vit_jax.cli
from tests.samples import TINY_RUN, flags_of, read_results
from tests.scenes import label_folder, tiny_run
from vit_jax.data.dense.source import Scene, Scenes
from vit_jax.data.layouts.sequences import SequenceDataset
from vit_jax.errors import UserError
from vit_jax.ops.image_hashes import perceptual_hash
from vit_jax.splits import owner as owner_module
from vit_jax.splits.hashing import hash_images
from vit_jax.splits.owner import SplitOwner
from vit_jax.splits.screen import Screen
from vit_jax.weights.seen import SeenImages

CLASSES = "abcd"
# Long enough for this model to learn random labels by heart, so any leak shows in the score.
MEMORISING = [
    *TINY_RUN,
    *("--config.pp.augment=none", "--config.pp.flip=False", "--config.base_lr=0.01"),
    *("--config.total_steps=300", "--config.batch=32", "--config.progress_every=100"),
    *("--config.checkpoint_every=300", "--config.eval_every=0", "--config.seed=1"),
]
CHANCE_OR_SO = 0.55  # Chance is 0.25, and a hold-out has as few as 16 different pictures.


def picture(number):
    """A smooth random picture, which has nothing to do with its label."""
    coarse = np.random.default_rng(number).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((32, 32), Image.Resampling.BICUBIC)


def encoded(number, form):
    """The same picture as a `png`, a `bmp`, or a `jpg` of another size."""
    image, file = picture(number), io.BytesIO()
    if form == "jpg":
        image.resize((27, 27)).save(file, "JPEG", quality=80)
    else:
        image.save(file, form)
    return file.getvalue()


def write(folder, numbers, forms=("png",), name="{number}_{copy}"):
    for number in numbers:
        (place := folder / CLASSES[number % 4]).mkdir(parents=True, exist_ok=True)
        for copy, form in enumerate(forms):
            stem = name.format(number=number, copy=copy)
            (place / f"{stem}.{form}").write_bytes(encoded(number, form))
    return folder


@pytest.fixture
def memorise(command, tmp_path):
    def run(data, *flags, workdir="run"):
        place = f"--workdir={tmp_path / workdir}"
        return command(*MEMORISING, f"--config.dataset={data}", place, *flags)

    return run


@pytest.fixture(scope="module")
def memorised(made_once):
    """160 pictures with no splits, and a run that knows its training images by heart."""

    def make(root):
        flags = [f"--config.dataset={write(root / 'data', range(160))}", f"--workdir={root}/run"]
        assert vit_jax.cli.run([*MEMORISING, *flags]) == 0

    return made_once("memorised", make)


def evaluate(command, model, data, *flags):
    return command(
        "eval", f"--model={model}", f"--dataset={data}", "--precision=float32", "--json", *flags
    )


def test_the_perceptual_hash_never_changes():
    """Workdirs and exports store it."""
    pixels = (np.arange(32 * 32 * 3).reshape(32, 32, 3) ** 2 // 977 % 256).astype(np.uint8)
    stored = "6dd4a5b54fe2027a7f593ae8973afb28d6279abeb9420cac865cf5153daa52f8"
    assert perceptual_hash(pixels)[0].tobytes().hex() == stored
    np.testing.assert_allclose(perceptual_hash(pixels)[1][:3], [-27.64, 119.75, 45.94], atol=0.02)


@pytest.mark.parametrize("copy", ["png", "jpg"])
@pytest.mark.slow
def test_copies_stay_on_one_side_of_the_hold_out(memorise, command, tmp_path, copy):
    data = write(tmp_path / "data", range(160), ("png", copy))
    assert memorise(data).status == 0
    results = read_results(tmp_path / "run")
    assert results["examples"] == 32 and results["top1"] < CHANCE_OR_SO
    assert "train_copies_left_out" not in results
    again = evaluate(command, tmp_path / "run", data).json()
    assert (again["examples"], again["top1"]) == (32, results["top1"])


@pytest.mark.parametrize("copy", ["bmp", "jpg"])
@pytest.mark.parametrize("checked_at_start", [1000, 0], ids=["at_the_start", "as_read"])
@pytest.mark.slow
def test_copies_of_a_given_test_split_are_left_out_of_training(
    memorise, monkeypatch, tmp_path, copy, checked_at_start
):
    monkeypatch.setattr(owner_module, "CHECKED_AT_START", checked_at_start)
    write(tmp_path / "data/train", range(160))
    write(tmp_path / "data/test", range(32), [copy])
    assert memorise(tmp_path / "data").status == 0
    results = read_results(tmp_path / "run")
    assert (results["examples"], results["train_copies_left_out"]) == (32, 32)
    assert results["top1"] < CHANCE_OR_SO and results["train_images_skipped"] == 0


def test_a_table_with_patients_asks_for_the_group_column_and_keeps_them_whole(memorise, tmp_path):
    rows = ["image,label,patient_id"]
    (data := tmp_path / "data").mkdir()
    for number in range(240):
        patient = number // 3  # A patient's pictures are alike, and none is a copy.
        Image.blend(picture(patient), picture(1000 + number), 0.35).save(data / f"{number}.png")
        rows.append(f"{number}.png,{CLASSES[patient % 4]},p{patient}")
    (data / "labels.csv").write_text("\n".join(rows))
    assert "group_column=patient_id" in memorise(data).refusal()
    assert memorise(data, "--config.group_column=patient_id").status == 0
    results = read_results(tmp_path / "run")
    assert results["examples"] % 3 == 0 and results["top1"] < CHANCE_OR_SO


@pytest.mark.parametrize(("name", "format"), [("model.npz", "npz"), ("folder", "timm")])
def test_an_export_is_scored_on_its_hold_out_under_any_names(
    memorised, command, tmp_path, name, format
):
    vit_jax.load(memorised / "run").export(tmp_path / name, format)
    renamed = write(tmp_path / "renamed", range(160), ["bmp"], "other{number}")
    results = read_results(memorised / "run")
    for data in (memorised / "data", renamed):
        scores = evaluate(command, tmp_path / name, data).json()
        assert (scores["examples"], scores["top1"]) == (16, results["top1"])
    assert results["top1"] < CHANCE_OR_SO
    resized = write(tmp_path / "resized", range(160), ["jpg"])
    assert "trained on 144 of the 160" in evaluate(command, tmp_path / name, resized).refusal()
    unseen = write(tmp_path / "unseen", range(200, 216))
    assert "examples_seen_in_training" not in evaluate(command, tmp_path / name, unseen).json()


def test_a_score_on_training_images_is_marked(memorised, memorise, command, tmp_path):
    scores = evaluate(command, memorised / "run", memorised / "data", "--split=train").json()
    assert scores["examples_seen_in_training"] == scores["examples"] == 144
    assert scores["top1"] > 0.9, "The other tests can only show a leak if the model memorises."
    flags = "--config.pp.test=train[:32]", "--config.total_steps=1"
    assert "trained on 32 of them" in memorise(memorised / "data", *flags).err
    assert read_results(tmp_path / "run")["examples_seen_in_training"] == 32


@pytest.mark.parametrize("exported", [False, True], ids=["workdir", "export"])
def test_training_on_holds_out_only_what_the_weights_have_not_seen(
    memorised, memorise, tmp_path, exported
):
    source = memorised / "run"
    if exported:
        vit_jax.load(source).export(source := tmp_path / "model.npz", "npz")
    renamed = write(tmp_path / "renamed", range(160), name="other{number}")
    start = f"--config.pretrained={source}", "--config.total_steps=1", "--config.base_lr=0"
    assert memorise(renamed, *start).status == 0
    first, second = (vit_jax.load(x).to_weights().seen for x in (source, tmp_path / "run"))
    np.testing.assert_array_equal(second.scored, first.scored)
    # The weights have not moved, so the same hold-out must give the same loss.
    before, after = (read_results(x / "run") for x in (memorised, tmp_path))
    assert after["loss"] == pytest.approx(before["loss"], rel=1e-4)
    assert after["top1"] < CHANCE_OR_SO

    write(tmp_path / "given/train", range(200, 240))
    write(tmp_path / "given/test", range(32))
    assert "already been trained on" in memorise(tmp_path / "given", *start, workdir="b").refusal()


def test_a_workdir_with_no_record_is_still_kept_from_its_training_images(
    memorised, command, tmp_path
):
    without_record = shutil.ignore_patterns("seen.npz")
    run = shutil.copytree(memorised / "run", tmp_path / "run", ignore=without_record)
    assert evaluate(command, run, memorised / "data").json()["examples"] == 16
    renamed = write(tmp_path / "renamed", range(160), name="other{number}")
    assert "trained on 144 of the 160" in evaluate(command, run, renamed).refusal()


def test_a_run_that_began_on_a_leaking_split_loads_but_does_not_resume(memorise, tmp_path):
    data = write(tmp_path / "data", range(40), ("png", "png"))
    assert memorise(data, "--config.leaks=allow", "--config.total_steps=1").status == 0
    (tmp_path / "run/seen.npz").unlink()
    config = json.loads((tmp_path / "run/config.json").read_text())
    (tmp_path / "run/config.json").write_text(json.dumps(config | {"leaks": "refuse"}))
    assert "its split leaks" in memorise(data, "--config.total_steps=1").refusal()
    assert vit_jax.load(tmp_path / "run").labels == tuple(CLASSES)


@pytest.mark.slow
def test_a_resume_refuses_masks_that_were_corrected_in_place(command, tmp_path):
    data = label_folder(tmp_path / "maps")
    flags = [*tiny_run("semantic_fpn", data), f"--workdir={tmp_path}/run"]
    assert command(*flags).status == 0
    shutil.rmtree(tmp_path / "run/checkpoints/4")
    (tmp_path / "run/results.json").unlink()
    labels = np.array(Image.open(path := data / "annotations/training/1.png"))
    labels[-1, -1] = 0
    Image.fromarray(labels).save(path)
    assert "the training labels" in command(*flags).refusal()


@pytest.mark.slow
def test_fine_tuning_learns_a_label_that_mirroring_would_change(command, backbone, tmp_path):
    for number in range(200):
        side = ("left", "right")[number % 2]
        pixels = np.array(picture(number)) // 4
        pixels[:, slice(8) if side == "left" else slice(24, None)] += 128
        (tmp_path / "data" / side).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "data" / side / f"{number}.png")
    keys = flags_of(pretrained=backbone, dataset=tmp_path / "data", total_steps=150, batch=32)
    keys += flags_of(base_lr=0.003, pp__crop=32, precision="float32")
    assert command("--config=finetune", f"--workdir={tmp_path}/run", *keys).status == 0
    assert read_results(tmp_path / "run")["top1"] == 1


def pairs(numbers, form="png"):
    return [(encoded(number, form), number % 4) for number in numbers]


def test_validation_loses_what_is_trained_on_or_scored():
    splits = {"train": pairs(range(40)), "test": pairs(range(40, 60))}
    for extra, size in ((range(60, 68), 8), ((), None)):
        validation = pairs(range(36, 50), "bmp") + pairs(extra)
        owner = SplitOwner(dataset := SequenceDataset(splits | {"val": validation}))
        train, test = owner.separate(dataset.split("train"), dataset.split("test"))
        train, validation = owner.own_validation(None, train, test)
        assert (train.size, test.size, validation and validation.size) == (40, 20, size)
    with pytest.raises(UserError, match="can't choose a setting fairly"):
        owner.own_validation("val", train, test)


@pytest.mark.parametrize("form", ["jpeg", "gif"])
def test_a_lossy_copy_in_a_lossless_file_of_the_same_size_is_found(form):
    def copy(number):
        picture(number).save(lossy := io.BytesIO(), form)
        Image.open(lossy).convert("RGB").save(file := io.BytesIO(), "png")
        return file.getvalue(), number % 4

    dataset = SequenceDataset({"train": pairs(range(40)), "test": [*map(copy, range(8))]})
    owner = SplitOwner(dataset)
    train, test = owner.separate(dataset.split("train"), dataset.split("test"))
    assert (train.size, owner.left_out) == (32, 8)
    screen = Screen(test, owner.hashes(test))
    assert [bool(screen(np.asarray(picture(n)))) for n in range(16)] == [True] * 8 + [False] * 8


def test_one_texture_in_two_colours_is_no_copy():
    def tinted(number, colour):
        Image.fromarray(np.asarray(picture(number)) // 4 + colour).save(file := io.BytesIO(), "png")
        return file.getvalue(), number % 4

    train, test = ([tinted(n, np.uint8(x)) for n in range(20)] for x in ([150, 0, 0], [0, 150, 0]))
    owner = SplitOwner(dataset := SequenceDataset({"train": train, "test": test}))
    assert owner.separate(dataset.split("train"), dataset.split("test"))[0].size == 20


def test_a_test_split_that_copies_all_of_training_is_refused():
    dataset = SequenceDataset({"train": pairs(range(8)), "test": pairs(range(8), "bmp")})
    with pytest.raises(UserError, match="nothing is left to train on"):
        SplitOwner(dataset).separate(dataset.split("train"), dataset.split("test"))


def test_images_from_a_fixed_camera_are_not_taken_for_copies():
    def frame(label, seed):
        noise = np.random.default_rng(seed).integers(-6, 7, (32, 32, 3))
        pixels = (np.asarray(picture(label)) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        return file.getvalue(), label

    frames = [frame(seed % 2, seed) for seed in range(40)]
    for splits in ({"train": frames[:36], "test": frames[36:]}, {"train": frames}):
        owner = SplitOwner(dataset := SequenceDataset(splits))
        train, test = owner.separate(dataset.split("train"), dataset.split("test"))
        assert (train.size, test.size) == (36, 4)


def frame(number, form="png"):
    """One scene from a fixed camera, in which a small square has another place and colour."""
    rng, file = np.random.default_rng(number), io.BytesIO()
    pixels, (y, x) = np.array(picture(0).resize((96, 96))), rng.integers(80, size=2)
    pixels[y : y + 16, x : x + 16] = rng.integers(256, size=3)
    side = 80 if form == "jpeg" else 96
    Image.fromarray(pixels).resize((side, side)).save(file, form, quality=85)
    return file.getvalue(), number % 4


def test_resized_copies_from_a_fixed_camera_are_found():
    frames, copies = [*map(frame, range(120))], [frame(n, "jpeg") for n in range(120)]
    new = [frame(n, "jpeg") for n in range(200, 240)]

    owner = SplitOwner(dataset := SequenceDataset({"train": frames + copies}))
    number_of = {file: n % 120 for n, (file, _) in enumerate(frames + copies)}
    train, test = (
        {number_of[split.read_stored(n)[0]] for n in range(split.size)}
        for split in owner.separate(dataset.split("train"), dataset.split("test"))
    )
    assert len(test) >= 8 and not train & test

    owner = SplitOwner(dataset := SequenceDataset({"train": frames, "test": copies[:40] + new}))
    train, test = owner.separate(dataset.split("train"), dataset.split("test"))
    assert owner.left_out == 40
    screen, whole = Screen(test, owner.hashes(test)), dataset.split("train")
    assert [bool(screen(whole.read(n)[0])) for n in range(80)] == [True] * 40 + [False] * 40

    record = SeenImages.from_bytes(SeenImages(owner.hashes(whole)).to_bytes(), "here")
    assert record.trained_on(owner.hashes(test)).tolist() == [True] * 40 + [False] * 40


def test_a_sampled_ancestor_does_not_keep_new_images_out_of_the_hold_out():
    def hashes(numbers):
        return hash_images(SequenceDataset({"train": pairs(numbers)}).split("all"))

    ancestor = SeenImages(hashes(range(500, 520)), is_complete=False)
    parent = SeenImages.union([SeenImages(hashes(range(40))), ancestor])
    parent = SeenImages.from_bytes(parent.to_bytes(), "here")
    assert parent.may_omit_some_of(hashes(range(510, 530)))
    owner = SplitOwner(dataset := SequenceDataset({"train": pairs(range(80))}), parent)
    _, test = owner.separate(dataset.split("train"), dataset.split("test"))
    assert test.size == 8 and not parent.trained_on(owner.hashes(test)).any()


def test_a_checkpoint_that_is_copied_elsewhere_keeps_its_record(memorised, command, tmp_path):
    shutil.copytree(memorised / "run/checkpoints/300", tmp_path / "copy/checkpoints/300")
    resized = write(tmp_path / "resized", range(40), ["jpg"])
    assert "would flatter the score" in evaluate(command, tmp_path / "copy", resized).refusal()


def test_a_record_survives_its_file_and_names_damage():
    dataset = SequenceDataset({"train": pairs(range(20)), "test": pairs(range(20, 24))})
    owner = SplitOwner(dataset)
    train, test = owner.separate(dataset.split("train"), dataset.split("test"))
    contents = owner.record(train, test).to_bytes()
    record = SeenImages.from_bytes(contents, "here")
    assert record.trained_on(owner.hashes(train)).all()
    assert not record.trained_on(owner.hashes(test)).any()
    with pytest.raises(UserError, match="in here is damaged"):
        SeenImages.from_bytes(contents[:100] + b"?" + contents[101:], "here")


class Grouped(SequenceDataset):
    """Pairs whose splits have groups. The hold-out ignores them, so the owner must not."""

    def __init__(self, splits, group_of):
        super().__init__(splits)
        self._group_of = group_of

    def split(self, spec):

        split = super().split(spec)
        groups = [self._group_of[split.read_stored(n)[0]] for n in range(split.size)]
        return dataclasses.replace(split, groups=np.array(groups))


class Dense:
    def __init__(self, splits):
        self._splits, self.split_names = splits, tuple(splits)

    def split(self, spec):
        scenes = [
            Scene(f"{spec}/{n}", Image.open(io.BytesIO(file)).size[::-1], lambda file=file: file)
            for n, (file, _) in enumerate(self._splits[spec])
        ]
        return Scenes(spec, scenes, tuple(CLASSES), spec)


@given(
    seed=st.integers(0, 2**16),
    kind=st.sampled_from(["plain", "grouped", "dense"]),
    given_splits=st.sampled_from([("train",), ("train", "test"), ("train", "val", "test")]),
    at_random=st.booleans(),
)
def test_no_picture_or_group_is_on_two_sides(seed, kind, given_splits, at_random):
    rng, number_of = np.random.default_rng(seed), {}
    names = ("train", "test") if kind == "dense" and len(given_splits) == 1 else given_splits
    splits = {name: [] for name in names}
    for number in range(seed, seed + 90):
        for form in rng.choice(["png", "bmp", "jpg"], rng.integers(1, 4)):
            number_of[file := encoded(number, form)] = number
            name = rng.choice(names[1:]) if names[1:] and rng.random() < 0.15 else "train"
            splits[name].append((file, number % 4))
    group_of = {
        file: n // 8 * 4 + n % 4 if kind == "grouped" else n for file, n in number_of.items()
    }
    makers = {"plain": SequenceDataset, "grouped": lambda x: Grouped(x, group_of), "dense": Dense}
    owner = SplitOwner(dataset := makers[kind](splits))

    train, test = owner.separate(dataset.split("train"), named := dataset.split("test"))
    train, validation = owner.own_validation(None, train, test)
    if not validation:
        train, validation = (
            owner.set_aside_at_random(train, 12) if at_random else owner.set_aside(train, 5)
        )
    sides = [
        {group_of[split.read_stored(n)[0]] for n in range(split.size)}
        for split in (train, validation, test)
    ]
    assert sum(map(len, sides)) == len(set().union(*sides))
    assert test is named or len(names) == 1
