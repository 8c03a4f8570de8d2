import collections
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.tabular import contents, images, opened, write
from vit_jax.errors import UserError
from vit_jax.io.outputs import writing_file

PETS = {0: "cat", 1: "dog", 2: "cat", 3: "dog"}
FOUR = images("images/{}.png", range(4))
FOLDERS = {f"{name}/{x}.png": x for x, name in PETS.items()}
CLEAN = "image,label\n0.png,cat\n1.png,dog\n2.png,cat\n3.png,dog\n"


def rows(heading, pattern, labels):
    return heading + "\n" + "".join(pattern.format(*item) + "\n" for item in labels.items())


def table(root, heading, values, **keys):
    labels = dict(enumerate(values))
    text = rows(f"image,{heading}", "{}.png,{}", labels)
    return opened(write(root, {"t.csv": text, **images("{}.png", labels)}), **keys)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n,\n  \n"),
        'Pets\n"Labelled, in May",\n\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.partition("\n")[2],
        CLEAN.replace(".png", ""),
        CLEAN.replace(".png", ".PNG").replace("image,label", "File Name,CLASS"),
        rows("a,b", "{1},{0}", PETS),
        rows(",id,width,Label", "{0},{0},9,{1}", PETS),
        rows("path,label", "images\\{}.png,{}", PETS),
        rows("path,label", "/kaggle/input/pets/images/{}.png,{}", PETS),
        rows("filename,filepath,label", "{0}.png,./images/{0}.png,{1}", PETS),
        CLEAN + "0.png,cat\n",
        rows(",label", "{},{}", PETS),
        rows(",0,1", "{0},{0}.png,{1}", PETS),
        rows("path,label", "/{}.png,{}", PETS),
        rows("image,breed,kfold", "{0}.png,{1},3", PETS),
    ],
    ids=range(23),
)
def test_tables_as_people_save_them(tmp_path, text):
    write(tmp_path, {"labels.csv": text, "._labels.csv": b"\xff", "ids.csv": "n,x\n7,a\n", **FOUR})
    for path in (tmp_path, tmp_path / "labels.csv"):
        assert contents(opened(path)) == PETS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\n9.png,dog\n", r"'9.png' on line 7 of .*labels.csv is missing"),
        (CLEAN + "other/1.png,dog\n", "'other/1.png' on line 6 .* is missing"),
        (CLEAN + "images/0.png,dog\n", "two labels, on line 2 of .* and line 6"),
        (CLEAN + "0.png,a,b\n", "Line 6 of .* has 3 cell"),
        (CLEAN.replace("3.png,dog", "3.png,Dog"), "one class or two"),
        ("image,label\n0.png,a b\n1.png,a\u00a0b\n", "one class or two"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("label", "image"), "two columns called 'image'"),
        (rows("image,a,b", "{0}.png,{1},{1}", PETS), "any of a, b; set label_column"),
        (rows("a,b,label", "{0}.png,{0}.png,{1}", PETS), "any of a, b; set image_column"),
        ("image,label,split\n0.png,a,train\n0.png,a,test\n", "two splits, on line 2"),
        ("image,label,split\n0.png,a,train\n1.png,a,\n", "split '' on line 3 .* is blank"),
        (CLEAN.partition("\n")[2].replace(".png", ""), "has no header"),
        ("image,label\n", "lists no images"),
        ("", "is empty"),
    ],
    ids=range(15),
)
def test_a_bad_table_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        opened(write(tmp_path, {"labels.csv": text, **FOUR}) / "labels.csv")


def test_kaggle(tmp_path, caplog):
    files = {
        "train.csv": rows("id,age,target", "{0:03},4{0},{1}", {0: 10, 1: 2, 2: 10, 3: 2}),
        "test.csv": "id,age\n000,40\n",
        "sample_submission.csv": "id,target\n000,2\n",
        "test_images/000.png": 9,
        **images("train_images/{:03}.png", range(4)),
    }
    dataset = opened(write(tmp_path, files))
    assert (dataset.classes, dataset.holds_out) == (("2", "10"), True)
    assert contents(dataset) == {0: "10", 1: "2", 2: "10", 3: "2"}
    assert "test_images have no label" in caplog.text
    with pytest.raises(UserError, match="form for answers"):
        opened(tmp_path / "sample_submission.csv")
    (tmp_path / "train_images/000.png").unlink()
    with pytest.raises(UserError, match=r"'000' on line 2 .* is missing"):
        opened(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "val.csv"),
        ("Train_Labels.TSV", "valid_labels.tsv"),
        ("train/metadata.csv", "validation/metadata.csv"),
        ("labels/trainLabels.csv", "labels/valLabels.csv"),
    ],
)
def test_a_table_for_each_split_keeps_to_its_own_images(tmp_path, names):
    files = {names[0]: CLEAN, names[1]: "Label,image\ndog,0.png\n", "validation/0.png": 7}
    dataset = opened(write(tmp_path, files | images("train/{}.png", range(4))))
    assert (dataset.split_names, dataset.holds_out) == (("train", "validation"), False)
    assert contents(dataset, "train") == PETS
    assert contents(dataset, dataset.evaluation_split()) == {7: "dog"}


def test_splits_from_a_column_or_from_folders(tmp_path, caplog):
    text = "image,label,split\n0,a,Train\n1,b,train\n2,a,val\n3,-1,test\n4,,test\n"
    dataset = opened(write(tmp_path / "a", {"all.csv": text, **FOUR}))
    assert contents(dataset, dataset.evaluation_split()) == {2: "a"}
    assert "2 row(s) have no label" in caplog.text
    files = images("train/{}.png", range(3)) | {"test/3.png": 3, "labels.csv": CLEAN}
    assert contents(opened(write(tmp_path / "b", files)), "test") == {3: "dog"}
    only = opened(write(tmp_path / "c", {"test.csv": CLEAN, **FOUR}))
    assert (only.split_names, contents(only, "test")) == (("test",), PETS)


def test_two_files_of_one_name_need_the_image_folder(tmp_path):
    write(tmp_path, {"t.csv": CLEAN, **FOUR, **{f"masks/{x}.png": 9 for x in range(4)}})
    with pytest.raises(UserError, match=r"images/0.png or masks/0.png .* set image_folder"):
        opened(tmp_path)
    assert contents(opened(tmp_path, image_folder="images")) == PETS


def test_roboflow(tmp_path):
    files = {
        "train/_classes.csv": "filename, nut, bolt\n0.png, 1, 0\n1.png, 0, 1\n",
        "valid/_classes.csv": "filename, bolt\n2.png, 1\n",
        "README.roboflow.txt": "Exported.",
        "valid/2.png": 2,
    }
    dataset = opened(write(tmp_path, files | images("train/{}.png", range(2))))
    assert (dataset.problem, dataset.classes) == ("multi_label", ("nut", "bolt"))
    assert contents(dataset, "train+valid") == {0: [1, 0], 1: [0, 1], 2: [0, 1]}
    single = opened(tmp_path, problem="single_label")
    assert contents(single, "train+valid") == {0: "nut", 1: "bolt", 2: "bolt"}


@pytest.mark.parametrize("both", ["a b", '"a, b"', "a|b", "b;a", "\"['a', 'b']\""])
def test_tags(tmp_path, both):
    with pytest.raises(UserError, match=r"line 4 .* looks like tags; set problem=multi_label"):
        table(tmp_path, "tags", ["a", "b", both, ""])
    dataset = opened(tmp_path, problem="multi_label")
    assert contents(dataset) == {0: [1, 0], 1: [0, 1], 2: [1, 1]}
    split = dataset.split("all")
    assert (split.class_sizes, split.read_label(0).dtype) == ((2, 2), np.float32)


def test_parquet_with_names_and_lists(tmp_path):
    columns = {"id": [0, 1, 2, 3], "labels": [["sea lion", "a,b"], [], None, ["a,b"]]}
    pq.write_table(pa.table(columns), write(tmp_path, FOUR) / "train.parquet")
    dataset = opened(tmp_path)
    assert dataset.classes == ("a,b", "sea lion")
    assert contents(dataset) == {0: [1, 1], 1: [0, 0], 3: [1, 0]}


def test_regression(tmp_path):
    dataset = table(tmp_path, "x,y", ['"1,5",-1', "2,1e2", ","], problem="regression")
    assert (dataset.classes, dataset.split("all").class_sizes) == (("x", "y"), None)
    assert contents(dataset) == {0: [1.5, -1], 1: [2, 100]}
    for keys in ({"label_column": "Y"}, {"model_classes": ("y",)}):
        assert contents(opened(tmp_path, problem="regression", **keys)) == {0: [-1], 1: [100]}


@pytest.mark.parametrize(
    ("heading", "values", "problem", "message"),
    [
        ("v", ["1", "2.5"], None, "'2.5' on line 3 .* set problem=regression"),
        ("v", ["a", "b", "2.5"], None, "'2.5' on line 4 .* set problem=regression"),
        ("v,age", ["1,5", "x,6", "x,7"], "regression", "'x' on line 3 .* set label_column"),
        ("v", range(100, 130), None, "30 rows have 30 values; set problem=regression"),
        ("v", ["1", "2", "x"], "regression", "'x' on line 4 .* not a number"),
        ("v", ['"1,234"', "2"], "regression", "decimal comma or one for thousands"),
        ("blur,score", ["0,33", "1,40"], "regression", "any of blur, score; set label_column"),
        ("v", ["1e99", "2"], "regression", "too large"),
        ("a,b", ["1,", "2,3"], "regression", "b '' on line 2"),
        ("a,b", ["1,", "0,1"], None, "b '' on line 2"),
        ("a,b", ["1,0", "1,1"], "single_label", "line 3 of .* has 2"),
        ("v", ["0 1 0", "1 0"], "multi_label", "flags, and not as many"),
        ("v", ["a", "b", "a c b", "d"], None, "'a c b' on line 4 .* looks like tags"),
        ("v", ["9 0", "7 1 2", "5"], None, "looks like tags"),
        ("label,site", [",3", ",4"], None, "No row of .* has a label"),
        ("tags", ["a b", "c d"], None, "looks like tags"),
        ("a,b,target", ["0,1,1", "1,1,0"], None, "any of a, b, target; set label_column"),
        ("a,b,fold", ["0,1,1", "1,1,0"], "multi_label", "set label_column"),
        ("age,width", ["3,640", "4,480"], "regression", "set label_column"),
        ("label,note", ['a,"6 wide', "b,x"], None, "Line 2 .* opens a quote"),
        ("label,split", ["cat,train", "0,test"], None, "none of the classes of train"),
    ],
)
def test_labels_that_would_be_misread(tmp_path, heading, values, problem, message):
    with pytest.raises(UserError, match=message):
        table(tmp_path, heading, values, problem=problem)


def test_a_models_classes_settle_the_column(tmp_path):
    dataset = table(tmp_path, "a,b", ["x,cat", "y,dog"], model_classes=("cat", "dog", "eel"))
    assert contents(dataset) == {0: "cat", 1: "dog"}


@pytest.mark.parametrize(
    ("heading", "pair", "problem"),
    [("c", "ab", None), ("a,b", ("1,0", "1,1"), None), ("v", (1.5, 9), "regression")],
)
def test_order_hold_out_and_fingerprint(tmp_path, heading, pair, problem):
    root = tmp_path / "a"
    dataset = table(root, heading, [pair[0]] * 60 + [pair[1]] * 20, problem=problem)
    for spec, sizes in {"test": [2, 6], "train[:12]": [3, 9], "train[-50%:]": [9, 27]}.items():
        assert (
            sorted(collections.Counter(map(str, contents(dataset, spec).values())).values())
            == sizes
        )
    assert dataset.overlap("train", "test") == 0
    expected = [*contents(dataset, "train")], dataset.split("train").fingerprint

    root = root.rename(tmp_path / "b")
    first, *lines = (root / "t.csv").read_text().splitlines()
    random.Random(0).shuffle(lines)
    moved = opened(write(root, {"t.csv": "\n".join([first, *lines])}), problem=problem)
    assert ([*contents(moved, "train")], moved.split("train").fingerprint) == expected
    swapped = table(root, heading, [pair[1]] * 60 + [pair[0]] * 20, problem=problem)
    assert swapped.split("all").fingerprint != moved.split("all").fingerprint


def test_test_targets_have_no_say_in_the_training_order(tmp_path):
    names = [f"{n}.png" for n in range(120)]
    write(tmp_path, images("{}.png", range(120)))

    def training_order(shift):
        lines = [
            f"{x},train,{n}.5" if n < 80 else f"{x},test,{shift + n}.5" for n, x in enumerate(names)
        ]
        (tmp_path / "t.csv").write_text("\n".join(["file,split,size", *lines]))
        return opened(tmp_path / "t.csv", problem="regression").split("train").fingerprint

    assert training_order(0) == training_order(-1000)


def test_the_hold_out_never_splits_a_group(tmp_path):
    table(tmp_path, "label,patient", [f"{'ab'[x >= 80]},p{x // 4}" for x in range(120)])
    dataset = opened(tmp_path, group_column="patient")
    train, test = ({x // 4 for x in contents(dataset, spec)} for spec in ("train", "test"))
    assert (len(train), len(test), train & test) == (27, 3, set())
    assert sum(x >= 20 for x in test) == 1
    assert len({*dataset.split("test").groups}) == 3


@pytest.mark.parametrize(
    "stray",
    [
        {"notes.csv": b"\xff\xfe"},
        {"train.csv": "a,b\n1,2,3\n"},
        {"labels.csv": "id,name\n0,cat\n1,dog\n"},
        {"labels.csv": rows("image,label", "{}.png,{}", {0: 5, 1: 6, 2: 5, 3: 6})},
        {"labels.csv": CLEAN.replace("3.png,dog", "3.png,") + "9.png,cat\n"},
        {"metadata.csv": rows("file_name,author", "{}.png,{}", dict(enumerate("xxyy")))},
        {"quality.csv": rows("file,label", "{}.png,{}", dict(enumerate("xxyy")))},
        {"train.txt": "cat/0.png 0\ndog/1.png 1\n", "test.txt": "9.png\n"},
        {"cat/labels.csv": CLEAN, "backup.tar.gz": "x"},
        {"metadata.csv": rows("file_name,category", "{}.png,{}", dict(enumerate("xxyy")))},
        {"metadata.csv": rows("file_name,blurry,dark", "{}.png,{},1", dict(enumerate("0011")))},
        {"labels.csv": rows("image,label", "{}.png,pet", PETS)},
        {"train.txt": "cat/0.png\ndog/1.png\n"},
    ],
    ids=range(13),
)
def test_class_folders_with_a_stray_table_stay_as_they_are(tmp_path, stray):
    clean = opened(write(tmp_path, FOLDERS))
    messy = opened(write(tmp_path, stray))
    assert (messy.layout, messy.classes) == (clean.layout, clean.classes)
    assert messy.split("train").fingerprint == clean.split("train").fingerprint


def test_labels_overrule_folders_whose_names_say_nothing(tmp_path):
    write(tmp_path, {f"images_{x // 2}/{x}.png": x for x in PETS} | {"labels.csv": CLEAN})
    assert contents(opened(tmp_path)) == PETS
    with pytest.raises(UserError, match="is missing"):
        opened(write(tmp_path, {"labels.csv": CLEAN + "9.png,cat\n"}))


@pytest.mark.parametrize("agreeing", [20, 35, 39])
def test_any_disagreement_with_the_folders_asks_for_the_label_column(tmp_path, agreeing):
    towns = {x: ("Oslo", "Bergen")[x % 2] for x in range(40)}
    labels = {x: str((x + (x >= agreeing)) % 2) for x in towns}
    files = {f"{town}/{x}.png": x for x, town in towns.items()}
    write(tmp_path, files | {"labels.csv": rows("image,label", "{}.png,{}", labels)})
    with pytest.raises(UserError, match=r"label_column=label .* label_column=folder"):
        opened(tmp_path)
    assert contents(opened(tmp_path, label_column="label")) == labels
    assert contents(opened(tmp_path, label_column="folder")) == towns


@pytest.mark.parametrize("labelled", [{"train.csv": CLEAN, **FOUR}, FOLDERS])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("predictions.csv", "file,label\n0.png,dog"),
        ("test_preds.csv", "file,label\n0.png,dog"),
        ("test_out.csv", "file,label,probability,label_2,probability_2\n0.png,dog,0.9,cat,0.1"),
        ("labels.csv", "\ufefffile;label;probability\r\n0.png;dog;0,9"),
        ("val.csv", "file,label,probability\n0.png,dog,0.9".encode("utf-16")),
        ("val.csv", "image,label,predicted,label_probability,predicted_probability\n0.png,a,b,0,1"),
        ("val.csv", "image,label/a,predicted/a\n0.png,1,0.2"),
        ("test.jsonl", '{"file": "0.png", "predictions": [{"index": 1, "label": "dog"}]}'),
    ],
    ids=range(8),
)
def test_predictions_are_never_taken_for_labels(tmp_path, labelled, name, text):
    dataset = opened(write(tmp_path, labelled | {name: text}))
    assert (contents(dataset), dataset.holds_out) == (PETS, True)
    for keys in ({}, {"label_column": "label", "model_classes": ("cat", "dog")}):
        with pytest.raises(UserError, match="holds a model's predictions"):
            opened(tmp_path / name, **keys)


def test_predictions_can_be_trained_on_by_name(tmp_path):
    write(
        tmp_path, {"predictions.csv": rows("file,label,probability", "{}.png,{},1", PETS), **FOUR}
    )
    assert contents(opened(tmp_path / "predictions.csv", label_column="label")) == PETS


def test_tables_that_a_command_wrote_are_not_read(tmp_path):
    write(tmp_path, {"train.csv": CLEAN, **FOUR})
    with writing_file(tmp_path / "test.csv", "eval") as path:
        path.write_text("image,label\n0.png,dog")
    assert contents(opened(tmp_path)) == PETS


def test_numbered_classes_are_not_batches_of_images(tmp_path):
    text = rows("file_name,author", "{}.png,{}", dict(enumerate("xxyy")))
    write(tmp_path, {f"class_{x % 2}/{x}.png": x for x in PETS} | {"metadata.csv": text})
    assert opened(tmp_path).classes == ("class_0", "class_1")


def test_a_list_of_classes_does_not_label_numbered_images(tmp_path):
    write(tmp_path, {"_classes.csv": "Pixel Value, Class\n0, ground\n1, nut\n", **FOUR})
    with pytest.raises(UserError, match="can't be classes"):
        opened(tmp_path)


def test_plain_lists(tmp_path):
    files = {
        "TRAIN.txt": '\ufeffa b/0.png 1\r\n\r\n"a b\\1.png"\t0\r\n',
        "val.txt": "a b/2.png 1",
        "test.txt": "a b/3.png\n",
        **images("a b/{}.png", range(4)),
    }
    assert contents(opened(write(tmp_path, files)), "train+val") == {0: "1", 1: "0", 2: "1"}
    dataset = opened(write(tmp_path, {"classes.txt": "sea lion\nant\n"}))
    assert (dataset.classes, dataset.evaluation_split()) == (("sea lion", "ant"), "validation")
    assert contents(dataset, "train") == {0: "ant", 1: "sea lion"}
    with pytest.raises(UserError, match=r"'2' on line 1 of .*val.txt has no name"):
        opened(write(tmp_path, {"val.txt": "a b/2.png 2"}))
    write(tmp_path, {"TRAIN.txt": "a b/0.png sea lion\na b/1.png ant", "val.txt": "2.png ant"})
    assert contents(opened(tmp_path), "train+val") == {0: "sea lion", 1: "ant", 2: "ant"}
