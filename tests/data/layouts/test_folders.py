import collections
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from tests.samples import COLOURS, colour_folders
from tests.tabular import opened, write
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import ImageSettings
from vit_jax.data.layouts.class_folders.folders import FolderDataset
from vit_jax.data.pipeline.loader import Loader
from vit_jax.data.source import Split, select
from vit_jax.errors import UserError


def contents(dataset, spec):
    split = dataset.split(spec)
    examples = map(split.read, range(split.size))
    return [(dataset.classes[label], pixels.tobytes()) for pixels, label in examples]


def counts(dataset, spec):
    return collections.Counter(name for name, _ in contents(dataset, spec))


def test_a_class_missing_from_one_split_shifts_no_label(colours, tmp_path):
    root = shutil.copytree(colours, tmp_path / "data")
    shutil.rmtree(root / "test" / "blue")
    dataset = FolderDataset(root)
    assert dataset.classes == ("blue", "green", "red")
    assert counts(dataset, "test") == {"green": 7, "red": 7}


def test_a_folder_as_people_really_have_it(colours, tmp_path):
    root = shutil.copytree(colours, tmp_path / "my [data] é")
    red = root / "train" / "red"
    for number, name in enumerate(["A.PNG", "über all.JPEG", "no ending", "x.txt", "deep/er.png"]):
        (red / name).parent.mkdir(exist_ok=True)
        (red / f"{number}.png").rename(red / name)
    for junk in ("._0.png", ".ipynb_checkpoints/0.png", "../__MACOSX/red/0.png", "../.git/0.png"):
        (red / junk).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(red / "9.png", red / junk)
    for stray in ("Thumbs.db", "notes.txt", "../README", "../../LICENSE.txt"):
        (red / stray).write_text("not an image")
    (red / "loop").symlink_to(red)
    (root / "train" / "empty").mkdir()
    (root / "train" / "workdir").mkdir()
    for name in ("config.json", "metrics.jsonl", "curves.png"):
        (root / "train" / "workdir" / name).touch()
    (root / "test" / "red").rename(root / "test" / "RED")
    (root / "test").rename(root / "Val")

    messy, clean = FolderDataset(root), FolderDataset(colours)
    assert messy.classes == clean.classes
    assert sorted(contents(messy, "train")) == sorted(contents(clean, "train"))
    assert contents(messy, messy.evaluation_split()) == contents(clean, "test")


def test_accents_match_however_they_are_encoded(tmp_path):
    for split, form in (("train", "NFD"), ("test", "NFC")):
        name = unicodedata.normalize(form, "crème brûlée")
        colour_folders(tmp_path / split, 1, colours={name: COLOURS["red"]})
    assert FolderDataset(tmp_path).classes == ("crème brûlée",)


def test_train_can_be_a_class(tmp_path):
    colour_folders(tmp_path, 2, colours={"train": COLOURS["red"], "bus": COLOURS["blue"]})
    assert FolderDataset(tmp_path).classes == ("bus", "train")


def test_the_hold_out_is_stratified_and_stable(tmp_path):
    root = colour_folders(tmp_path / "a", 30)
    colour_folders(root, 2, colours={"rare": (99, 99, 99)})
    dataset = FolderDataset(root)
    held_out = set(contents(dataset, "test"))
    assert counts(dataset, "test") == {"blue": 3, "green": 3, "red": 3, "rare": 1}
    assert held_out == set(contents(dataset, "all")) - set(contents(dataset, "train"))

    moved = root.rename(tmp_path / "b")
    colour_folders(moved, 1, colours={"amber": (200, 150, 20)})
    assert set(contents(FolderDataset(moved), "test")) == held_out


def test_slices_are_stratified_and_disjoint(colours):
    dataset = FolderDataset(colours)
    assert counts(dataset, "train[75%:]") == dict.fromkeys(COLOURS, 4)
    assert contents(dataset, "train[:75%]+train[75%:]") == contents(dataset, "train")


def test_split_strings():
    splits = {"train": range(10), "test": [99]}
    assert select("train[-2:] + test", splits) == [8, 9, 99]
    assert select("train[:-80%]", splits) == [0, 1]
    assert select("train[-1%:]", splits) == []
    for spec, message in {"valid": "use one of train, test", "train[:11]": "only 10"}.items():
        with pytest.raises(UserError, match=message):
            select(spec, splits)


def test_ambiguous_and_empty_folders(tmp_path):
    with pytest.raises(UserError, match="no class folders"):
        FolderDataset(tmp_path)
    colour_folders(tmp_path, 1, colours={"Red": COLOURS["red"], "red ": COLOURS["red"]})
    with pytest.raises(UserError, match="one class or two"):
        FolderDataset(tmp_path)


def test_splits_with_other_names_do_not_become_classes(tmp_path):
    for split in ("seg_train", "seg_test"):
        colour_folders(tmp_path / split, 1)
    with pytest.raises(UserError, match="seg_test looks like a split"):
        FolderDataset(tmp_path)


def numbered_split(size, odd_one=None):
    def read(index):
        side = 40 if index == odd_one else 4
        return np.asarray(Image.effect_noise((side, side), 0).convert("RGB")), index

    return Split("train", size, read, "")


def test_batches_depend_only_on_the_seed_and_the_step(colours):
    loader = Loader(FolderDataset(colours).split("train"), Preprocessing((16, 16)))

    def boxes(seed, steps):
        batches = loader.training(10, ImageSettings(), seed, steps)
        return np.array([batch.arrays["box"] for batch in batches])

    np.testing.assert_array_equal(boxes(0, range(12))[7:], boxes(0, range(7, 12)))
    assert (boxes(0, range(1)) != boxes(1, range(1))).any()


def test_each_epoch_has_every_image_once_in_a_new_order():
    loader = Loader(numbered_split(15), Preprocessing((8, 8)))
    batches = loader.training(10, ImageSettings(), 0, range(3))
    first, second = np.concatenate([batch.arrays["label"] for batch in batches]).reshape(2, 15)
    assert sorted(first) == sorted(second) == list(range(15))
    assert (first != second).any()


def test_small_images_are_shipped_small_unless_a_large_one_is_among_them():
    loader = Loader(numbered_split(50, odd_one=30), Preprocessing((32, 32)))
    batches = [batch.arrays for batch in loader.evaluation(20)]
    assert [batch["image"].shape[1] for batch in batches] == [4, 32, 4]
    assert ["box" in batch for batch in batches] == [True, False, True]
    assert all(batch["image"].dtype == np.uint8 for batch in batches)
    assert all((batch["image"][batch["mask"]] == 128).all() for batch in batches)
    assert [batch["mask"].sum() for batch in batches] == [20, 20, 10]


def test_the_order_and_fingerprint_that_workdirs_store_do_not_change(tmp_path):
    fingerprint = FolderDataset(colour_folders(tmp_path, 12)).split("train").fingerprint
    assert fingerprint == "3b2b4d47a964e4024d78d88d4d9d66a00838e9f8b943b8ab8e7dde4fa672570b"


@pytest.mark.parametrize(
    "names",
    [
        "train_images/0.png test_images/1.png",
        "xray_train/0.png xray_test/1.png extras/2.png",
        "train/ant/0.png train/bee/1.png val/images/2.png val/val_annotations.txt",
        "train/ant/0.png train/bee/1.png val/pics/2.png val/answers.json",
        "train/images/0.png train/labels/0.txt valid/images/1.png",
        "images/train/0.png images/val/1.png labels/train/0.txt",
        "JPEGImages/0.png SegmentationClass/0.png Annotations/0.xml",
        "train2017/0.png val2017/1.png annotations/instances.json",
        "images/training/0.png annotations/training/0.png previews/0.png",
        "train/data/0.png val/data/1.png",
        "train/train/ant/0.png test/test/ant/1.png",
    ],
)
def test_folders_that_are_not_classes_are_refused(tmp_path, names):
    write(tmp_path, {name: 0 if name.endswith("png") else "" for name in names.split()})
    with pytest.raises(UserError, match=r"can't be classes|not classes|not a class|like a split"):
        opened(tmp_path)


@pytest.mark.parametrize("names", ["mask no_mask", "real_images fake_images", "test1 test2", "0 1"])
def test_classes_with_such_words_in_their_names(tmp_path, names):
    write(tmp_path, {f"{name}/0.png": 0 for name in names.split()})
    assert opened(tmp_path).classes == tuple(sorted(names.split()))


def test_a_test_folder_with_no_labels_is_never_scored(tmp_path, caplog):
    colour_folders(tmp_path / "train", 2)
    dataset = opened(write(tmp_path, {"test/unknown/0.png": 0, "test/README.txt": "Hello"}))
    assert (dataset.classes, dataset.holds_out) == (tuple(COLOURS), True)
    assert "never scored" in caplog.text


@pytest.mark.parametrize("link", ["train/red/link", "train/red/deep/link"])
@pytest.mark.parametrize("target", ["..", ".", "train", "train/blue", "test", "test/red"])
def test_a_link_out_of_a_class_is_not_followed(colours, tmp_path, caplog, link, target):
    root = shutil.copytree(colours, tmp_path / "data")
    (root / link).parent.mkdir(exist_ok=True)
    (root / link).symlink_to(root / target)
    for part in ("", "train"):
        messy, clean = (FolderDataset(x / part).split("train") for x in (root, colours))
        assert messy.fingerprint == clean.fingerprint
    assert "a link out of its class" in caplog.text


def test_links_to_single_images(colours, tmp_path, caplog):
    root = shutil.copytree(colours, tmp_path / "data")
    (root / "train/red/leak.png").symlink_to("../../test/red/0.png")
    (root / "train/red/blue.png").symlink_to(root / "train/blue/0.png")
    (root / "train/red/1.png").rename(root / "train/pooled.png")
    (root / "train/red/1.png").symlink_to("../pooled.png")
    messy, clean = (FolderDataset(x).split("train") for x in (root, colours))
    assert messy.fingerprint == clean.fingerprint
    assert "Ignored blue.png, leak.png" in caplog.text


def test_other_links(colours, tmp_path):
    root = colour_folders(tmp_path / "data", 1)
    (root / "red" / "more").symlink_to(colours / "test" / "red")
    (root / "up").symlink_to(tmp_path)
    (root / "red" / "itself").symlink_to("itself")
    assert counts(FolderDataset(root), "all") == {"blue": 1, "green": 1, "red": 8}
    (root / "scarlet").symlink_to("red")
    with pytest.raises(UserError, match="one folder, so its images have two classes"):
        FolderDataset(root)
