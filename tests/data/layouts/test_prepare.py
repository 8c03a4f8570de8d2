import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from tests.paths import FIXTURES
from tests.samples import params_of
from tests.tabular import contents, images, opened, write
from vit_jax.data.datasets import open_dataset
from vit_jax.data.layouts.tfds import prepare as preparing

TFRECORDS = FIXTURES / "tfds"


@pytest.fixture
def prepare(command, tmp_path):
    def run(dataset, *flags):
        arguments = [f"--dataset={dataset}", f"--out={run.out}", "--shard_images=10"]
        return command("prepare", *arguments, *flags)

    run.out = tmp_path / "out"
    return run


def examples(dataset, name):
    split = open_dataset(str(dataset), str(TFRECORDS)).split(name)
    return [split.read(index) for index in range(split.size)]


def test_a_prepared_folder_trains_to_the_same_weights(prepare, colours, train, trained):
    assert "Wrote shard 5 of 5 of train" in prepare(colours).err
    assert train(f"--config.dataset={prepare.out}").status == 0
    np.testing.assert_equal(params_of(train.workdir), params_of(trained))


def test_tfds_reads_a_copy_of_tfrecords(prepare):
    assert prepare("swatches", f"--tfds_data_dir={TFRECORDS}").status == 0
    builder = tfds.builder_from_directory(prepare.out)
    assert builder.info.features["label"].names == ["red", "green", "blue"]
    assert set(builder.info.splits) == {"train", "validation"}  # Its `test` has no labels.
    copied = [(x["image"], x["label"]) for x in builder.as_data_source("train")]
    np.testing.assert_equal(copied, examples("swatches", "train"))


def test_images_are_made_upright_and_only_shrunk(prepare, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    images = {
        "large.jpg": ((90, 60), {}),
        "rotated.jpg": ((20, 10), {"exif": exif}),
        "small.jpg": ((20, 10), {}),
        "webp.webp": ((40, 80), {}),
    }
    for name, (size, options) in images.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("RGB", size, "red").save(tmp_path / "data" / name / name, **options)
    shutil.copytree(tmp_path / "data", tmp_path / "both" / "train")
    shutil.copytree(tmp_path / "data", tmp_path / "both" / "test")
    assert prepare(tmp_path / "both", "--resize=30").status == 0

    source = tfds.builder_from_directory(prepare.out).as_data_source("test")
    shapes = {int(x["label"]): x["image"].shape[:2] for x in source}
    assert shapes == {0: (30, 45), 1: (20, 10), 2: (10, 20), 3: (60, 30)}
    split = open_dataset(str(prepare.out)).split("test")
    stored = {split.read_encoded(index).data for index in range(4)}
    assert (tmp_path / "data" / "small.jpg" / "small.jpg").read_bytes() in stored


def test_an_interrupted_copy_is_refused_and_then_finished(prepare, colours, train, monkeypatch):
    record = preparing._record

    def interrupt(split, index, **options):
        if index == 25:
            raise KeyboardInterrupt
        return record(split, index, **options)

    with monkeypatch.context() as patch:
        patch.setattr(preparing, "_record", interrupt)
        assert prepare(colours).status == 130
    assert "half prepared" in train(f"--config.dataset={prepare.out}").refusal()
    assert "other options" in prepare(colours, "--resize=4").refusal()
    log = prepare(colours).err
    assert "shard 2 of 5" not in log
    assert "shard 3 of 5" in log
    np.testing.assert_equal(examples(prepare.out, "train"), examples(colours, "train"))


def test_an_unreadable_image_is_named(prepare, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    (data / "train" / "red" / "empty.jpg").touch()
    assert "red/empty.jpg" in prepare(data).refusal()
    assert "48 images, with 1 unreadable" in prepare(data, "--skip_unreadable").err
    assert len(examples(prepare.out, "train")) == 48


def test_a_shard_may_have_no_readable_image(prepare, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    (data / "train" / "red" / "empty.jpg").touch()
    assert prepare(data, "--skip_unreadable", "--shard_images=1").status == 0
    assert len(examples(prepare.out, "train")) == 48


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_shard_is_written_again(prepare, colours, damage):
    prepare(colours)
    (shard,) = prepare.out.glob("*train*00002-of*")
    data = shard.read_bytes()
    shard.write_bytes(data[:70_000] if damage == "cut" else data.replace(b"PNG", b"GNP", 1))
    assert prepare(colours).err.count("Wrote shard") == 1
    np.testing.assert_equal(examples(prepare.out, "train"), examples(colours, "train"))


def test_a_replaced_image_is_copied_again(prepare, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    prepare(data)
    shutil.copy2(min(data.glob("train/blue/*")), min(data.glob("train/red/*")))
    assert prepare(data).err.count("Wrote shard") == 1
    np.testing.assert_equal(examples(prepare.out, "train"), examples(data, "train"))


def test_a_damaged_description_is_named_and_written_again(prepare, colours, train):
    prepare(colours)
    (prepare.out / "dataset_info.json").write_text("")
    assert "is damaged" in train(f"--config.dataset={prepare.out}").refusal()
    prepare(colours)
    assert len(examples(prepare.out, "train")) == 48


def test_a_copy_keeps_its_hold_out_and_its_overlaps(prepare, colours, train, command):
    prepare(colours / "train")
    train(f"--config.dataset={prepare.out}")
    for model in (train.workdir, train.workdir / "checkpoints" / "12"):
        log = command("eval", f"--model={model}", f"--dataset={colours}/train").err
        assert "6 images in test" in log
    log = command("eval", f"--model={train.workdir}", f"--dataset={colours}/test").err
    assert "21 images in all" in log
    copy = open_dataset(str(prepare.out))
    assert copy.overlap("train[:25]", "train[8:]+test") == 17
    assert copy.overlap("train", "test") == 0


def test_a_description_with_no_shards_is_other_work(prepare, colours):
    prepare.out.mkdir()
    (prepare.out / "features.json").write_text("mine")
    assert "holds other work" in prepare(colours).refusal()


def test_other_work_is_never_written_over(prepare, colours):
    shutil.copytree(TFRECORDS / "swatches" / "1.0.0", prepare.out)
    assert "holds other work" in prepare(colours).refusal()
    assert "within the data" in prepare(colours, f"--out={colours}/out").refusal()


def test_odd_class_names_shift_no_label(prepare, tmp_path):
    names = [" ", " a ", "b\nc", "d\re", "f\udce9", "g"]
    data = write(tmp_path / "data", {f"{names[x % 6]}/{x}.png": x for x in range(12)})
    for _ in range(2):
        assert prepare(data).status == 0
    assert contents(opened(prepare.out), "train+test") == {x: names[x % 6] for x in range(12)}


def test_deep_and_transparent_images_keep_their_bytes(prepare, tmp_path):
    data = write(tmp_path / "data", images("a/{}.png", range(2)))
    Image.new("RGBA", (9, 9)).save(data / "a/0.png")
    Image.new("I;16", (9, 9), 4000).save(data / "a/1.png")
    assert prepare(data, "--resize=4").status == 0
    split = opened(prepare.out).split("train+test")
    assert {split.read_encoded(x).data for x in (0, 1)} == {
        x.read_bytes() for x in data.glob("a/*")
    }


def test_a_table(prepare, tmp_path):
    text = "image,a,b\n" + "".join(f"{x}.png,{x % 2},{x // 2}\n" for x in range(4))
    data = write(tmp_path / "data", {"t.csv": text, **images("{}.png", range(4))})
    assert "is multi_label" in prepare(data).refusal()
    assert prepare(write(data, {"t.csv": text.replace(",b", ",label")})).status == 0
    assert contents(opened(prepare.out), "train+test") == {0: "0", 1: "0", 2: "1", 3: "1"}
