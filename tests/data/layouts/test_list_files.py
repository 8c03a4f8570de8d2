import shutil

import pytest

from tests.samples import list_folder
from vit_jax.data.datasets import open_dataset
from vit_jax.data.layouts.list_files import SPLITS, ListDataset
from vit_jax.errors import UserError


@pytest.fixture
def folder(tmp_path):
    return list_folder(tmp_path / "cifar", sizes=(6, 3, 3))


def contents(folder):
    splits = [*map(ListDataset(folder, 100).split, SPLITS)]
    images = [x.read_encoded(index) for x in splits for index in range(x.size)]
    return [x.fingerprint for x in splits], [(image.data, image.label) for image in images]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "  \n \t\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace(".png ", ".png\t"),
        lambda text: text.replace(".png ", ".png  \t 0"),
        lambda text: text.replace("/", "\\"),
        lambda text: text.replace("images", ' "images').replace(".png", '.png"'),
    ],
)
def test_lists_as_people_save_them_give_the_clean_result(folder, change):
    clean = contents(folder)
    assert [label for _, label in clean[1]] == [0, 1, 2] * 7
    for path in [*folder.glob("*.txt")]:
        text = path.read_text()
        path.unlink()
        path.with_name(path.name.upper()).write_bytes(change(text).encode())
    (folder / "README.txt").write_text("A stray file.")
    assert contents(folder) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("images/gone.png 1", "The image 'images/gone.png' on {place} is missing"),
        ("x" * 5000 + " 1", "on {place} is missing"),
        ("images/test set/0.png 100", "The label '100' on {place} is not .* from 0 to 99"),
        ("images/test set/0.png -1", "The label '-1' on {place}"),
        ("images/test set/0.png cat", "The label 'cat' on {place}"),
        ("images/0.png,1", "a path, a space and a label on {place}"),
        ("./images/val200 set/1.png 1", "on both line 2 of .*val200.txt and {place}"),
        ("link.png 2", "on both line 3 of .*train800.txt and {place}"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named(folder, line, message):
    (folder / "link.png").symlink_to(folder / "images/train800 set/2.png")
    with (folder / "test.txt").open("a") as stream:
        stream.write(f"\n{line}\n")
    with pytest.raises(UserError, match=message.format(place=f"line 5 of {folder}/test.txt")):
        ListDataset(folder, 100)


def test_bad_lists_are_named(folder):
    path = folder / "val200.txt"
    for data, message in [
        (path.read_text().encode("utf-16"), "val200.txt is not UTF-8"),
        (b"\n", "val200.txt lists no images"),
        ((folder / "train800.txt").read_bytes(), "train800.txt and line 1 of .*val200.txt"),
    ]:
        path.write_bytes(data)
        with pytest.raises(UserError, match=message):
            ListDataset(folder)
    path.unlink()
    with pytest.raises(UserError, match=r"lacks val200\.txt"):
        ListDataset(folder)


def test_a_folder_of_lists_is_a_data_set_like_any_other(folder):
    dataset = open_dataset(str(folder))
    assert dataset.classes == ("0", "1", "2")
    assert dataset.split("train").labels() == [0, 1, 2] * 3
    assert dataset.overlap("train", "val200[:2]") == 2
    shutil.rmtree(folder / "images")
    with pytest.raises(UserError, match=r"line 2 of .*test\.txt"):
        dataset.split(dataset.evaluation_split()).read(1)


def test_an_image_with_two_labels(folder):
    with (folder / "test.txt").open("a") as stream:
        stream.write("\nimages/test set/0.png 2\n")
    with pytest.raises(UserError, match="has two labels, on line 1 of"):
        ListDataset(folder)
