"""Label maps as tools write them give the classes that were drawn."""

from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.scenes import voc_xml
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import ImageSettings
from vit_jax.data.datasets import open_source
from vit_jax.data.dense.examples import Crops
from vit_jax.data.dense.loader import DenseLoader
from vit_jax.data.layouts.label_maps.map_coding import Coding
from vit_jax.data.layouts.label_maps.map_files import PixelValue
from vit_jax.data.layouts.voc import voc_maps
from vit_jax.data.pixel_range_survey import with_pixel_range
from vit_jax.data.source import Address
from vit_jax.errors import UserError

NAMES = ("ground", "nut", "bolt")
COLOURS = np.uint8([(0, 0, 0), (220, 40, 40), (40, 60, 220)])
# Nine maps of the first class alone, then one without the second, and one with all.
MAPS = [np.resize(np.uint8(x), (4, 6)) for x in [[0]] * 9 + [[2, 0], [1, 2, 0]]]
ADE = "images/{split}/{n}.jpg", "annotations/{split}/{n}.png"
VOC = "JPEGImages/{split}.{n}.jpg", "SegmentationClass/{split}.{n}.png"
COLOUR_TABLES = {
    "class_dict.csv": "name,r,g,b\nground,0,0,0\nnut, 220, 40, 40\n\nbolt,40,60,220\n",
    "labelmap.txt": "# label:color_rgb:parts:actions\nground:0,0,0::\nnut:220,40,40::\n"
    "bolt:40,60,220::\n",
    "label_colors.txt": "0 0 0\tground\r\n220 40 40\tnut\r\n40 60 220\tbolt\r\n",
    "_classes.csv": "\ufeffID;Name;R;G;B\n9;bolt;40;60;220\n0;ground;0;0;0\n4;nut;220;40;40",
}


def with_palette(indices, colours):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colours).tobytes())
    return image


def packed(labels, colours):
    """With a palette of its own, as an optimiser writes."""
    used, indices = np.unique(-labels.astype(int), return_inverse=True)
    return with_palette(indices, np.uint8(colours)[-used])


def write(root, draw=Image.fromarray, paths=ADE, maps=MAPS):
    for split in ("train", "val"):
        for n, labels in enumerate(maps):
            image, label_map = (root / x.format(split=split, n=f"{n:02}") for x in paths)
            for path, picture in ((image, Image.new("RGB", (6, 4))), (label_map, draw(labels))):
                path.parent.mkdir(parents=True, exist_ok=True)
                picture.save(path)
    return root


def opened(root, **keys):
    return open_source(Address(str(root), **keys), "pixels")


def assert_reads(dataset, expected=MAPS, split="val"):
    found = dataset.split(split)
    found.check()
    np.testing.assert_array_equal([scene.read_labels() for scene in found.scenes], expected)


@pytest.mark.parametrize(
    "paths",
    [
        ("images/{split}/{n}.jpg", "annotations/{split}/{n}_mask.png"),
        ("Images/{split}/{n}.jpg", "Masks/{split}/{n}.jpg.png"),
        ("{split}/images/{n}.jpg", "{split}/masks/{n}.png"),
        ("{split}/{n}.png", "{split}_labels/{n}_L.png"),
        ("{split}/{n}.jpg", "{split}/{n}_mask.png"),
        ("{split}_images/{n}.jpg", "{split}_masks/{n}_mask.png"),
    ],
)
def test_maps_pair_with_their_images(tmp_path, paths):
    dataset = opened(write(tmp_path, paths=paths), num_classes=3)
    assert_reads(dataset)
    assert dataset.split("val").class_sizes == (11, 1, 2)
    (tmp_path / paths[1].format(split="val", n="10")).unlink()
    with pytest.raises(UserError, match=r"no label map for .*10\."):
        opened(tmp_path, num_classes=3).split("val")


def test_roboflows_tables_name_the_classes_and_must_agree(tmp_path):
    write(tmp_path, paths=("{split}/{n}.jpg", "{split}/{n}_mask.png"))
    for split in ("train", "val"):
        text = "Pixel Value, Class\n0, ground\n1, nut\n2, bolt"
        (tmp_path / split / "_classes.csv").write_text(text)
    assert opened(tmp_path).classes == NAMES
    assert_reads(opened(tmp_path))
    assert opened(tmp_path, ignore_label=0).classes == NAMES[1:]
    assert_reads(opened(tmp_path, ignore_label=0), np.int16(MAPS) - 1)
    (tmp_path / "val/_classes.csv").write_text("Pixel Value, Class\n0, ground\n1, bolt\n2, nut")
    with pytest.raises(UserError, match=r"train/_classes\.csv and .*val/_classes\.csv differ"):
        opened(tmp_path)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: Image.fromarray(x).convert("RGB"),
        lambda x: Image.fromarray(x).convert("RGBA"),
        lambda x: Image.fromarray(np.uint16(x)),
        lambda x: packed(x, [(n, n, n) for n in range(3)]),
        lambda x: with_palette(x, COLOURS[[0, 1, 1]]),
        lambda x: with_palette(x, [0] * 768),
        lambda x: with_palette(x, [0] * 3 + [1] * 765),
    ],
)
def test_numbers_however_they_are_stored(tmp_path, draw):
    assert_reads(opened(write(tmp_path, draw), num_classes=3, ignore_label=255))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: Image.fromarray(x * 255),
        lambda x: Image.fromarray(x * 255).convert("RGB"),
        lambda x: Image.fromarray(x > 0) if x[0, 1] else Image.fromarray(x * 255),
        lambda x: packed(x, [(0, 0, 0), (255, 255, 255)]),
    ],
)
def test_white_is_the_foreground_though_the_first_masks_are_empty(tmp_path, draw):
    maps = [np.minimum(x, 1) for x in MAPS]
    dataset = opened(write(tmp_path / "all", draw, maps=maps))
    assert (dataset.classes, dataset.ignore_label) == (("0", "1"), None)
    assert_reads(dataset, maps)
    for count in (2, None):
        with pytest.raises(UserError, match="ignoring 255 leaves one class"):
            opened(tmp_path / "all", num_classes=count, ignore_label=255)
    for name, part in {"empty": maps[:2], "marked": maps[9:10]}.items():
        root = write(tmp_path / name, draw, maps=part)
        assert_reads(opened(root, num_classes=2, model_classes=dataset.classes), part)


def test_a_model_that_ignores_white_is_scored_only_with_another_ignored_label(tmp_path):
    write(tmp_path, lambda x: Image.fromarray(np.uint8(x > 0) * 255))
    keys = {"num_classes": 2, "model_classes": ("0", "1")}
    with pytest.raises(UserError, match=r"leaves one class.*--ignore_label"):
        opened(tmp_path, ignore_label=255, **keys)
    assert_reads(opened(tmp_path, ignore_label=254, **keys), np.array(MAPS) > 0)


@pytest.mark.parametrize("paths", [ADE, VOC])
@pytest.mark.parametrize(
    "keys", [{}, {"ignore_label": 255}, {"ignore_label": 255, "model_classes": ("0", "1")}]
)
def test_masks_that_mix_1_and_255_are_refused(tmp_path, paths, keys):
    write(tmp_path, paths=paths, maps=[np.resize(np.uint8([0, x]), (4, 6)) for x in (1, 255)])
    with pytest.raises(UserError, match=r"with 1, as .*00\.png does, .* 255, as .*01\.png"):
        opened(tmp_path, num_classes=2, **keys)


def test_ignoring_the_background_of_binary_masks_is_refused(tmp_path):
    write(tmp_path, maps=[np.minimum(x, 1) for x in MAPS])
    with pytest.raises(UserError, match="only 0 and 1, and ignoring 0 leaves one class"):
        opened(tmp_path, num_classes=2, ignore_label=0)


def test_a_named_model_needs_a_table_unless_the_maps_are_plain_numbers(tmp_path):
    keys = {"num_classes": 3, "model_classes": NAMES}
    assert_reads(opened(write(tmp_path), **keys))
    with pytest.raises(UserError, match="--class_table"):
        opened(tmp_path, ignore_label=1, **keys)
    write(tmp_path, lambda x: with_palette(2 - x, COLOURS[::-1]))
    with pytest.raises(UserError, match="--class_table"):
        opened(tmp_path, **keys)
    (table := tmp_path / "mine.csv").write_text(COLOUR_TABLES["class_dict.csv"])
    assert_reads(opened(tmp_path, class_table=str(table), **keys))


def test_pages_rotations_and_mappings_of_label_maps_are_refused(tmp_path):
    path, picture = write(tmp_path) / "annotations/val/10.png", Image.fromarray(MAPS[10])
    (tags := Image.Exif())[0x0112] = 3
    for message, how in {
        "2 pages": {"format": "TIFF", "save_all": True, "append_images": [picture.copy()]},
        "EXIF rotation": {"exif": tags},
    }.items():
        picture.save(path, **how)
        with pytest.raises(UserError, match=rf"10\.png: it has .*{message}"):
            opened(tmp_path, num_classes=3).split("val")
    (tmp_path / "data.yaml").write_text("label_mapping:\n  1: 2\n  2: 1\n")
    with pytest.raises(UserError, match="has a label_mapping"):
        opened(tmp_path, num_classes=3)


def test_a_list_of_names_may_have_comments_but_no_name_twice(tmp_path):
    (names := write(tmp_path) / "classes.txt").write_text("# Classes\nground\n#parts\nnut\nbolt")
    assert opened(tmp_path).classes == NAMES
    names.write_text("ground\nRed Nut\nred  nut")
    with pytest.raises(UserError, match="have the same name"):
        opened(tmp_path)


@pytest.mark.parametrize("name", COLOUR_TABLES)
def test_a_table_gives_each_colour_one_class(tmp_path, name):
    for kind, draw in {
        "colours": lambda x: Image.fromarray(COLOURS[x]),
        "palettes": lambda x: packed(x, COLOURS),
    }.items():
        root = write(tmp_path / kind, draw)
        fault = r"09\.png is in colours" if kind == "colours" else r"00\.png and .*09\.png disagree"
        with pytest.raises(UserError, match=f"{fault}.*class_table"):
            opened(root, num_classes=3, ignore_label=255).split("val")
        (table := root / name).write_text(COLOUR_TABLES[name], "utf-8")
        assert opened(root, num_classes=3, ignore_label=255).classes == NAMES
        assert_reads(opened(root))
        assert_reads(opened(root, class_table=str(table.rename(tmp_path / f"my_{name}"))))


@pytest.mark.parametrize("second", [(220, 40, 40), (1, 1, 1), (255, 255, 255)])
def test_colours_are_never_ignored_for_want_of_a_table(tmp_path, second):
    write(tmp_path, lambda x: Image.fromarray(np.uint8([COLOURS[0], second, COLOURS[2]])[x]))
    with pytest.raises(UserError, match=r"09\.png is in colours, such as \(40, 60, 220\)"):
        opened(tmp_path, num_classes=2)


def test_a_tables_rows_may_be_ignored_or_be_numbers_and_a_stray_colour_is_named(tmp_path):
    (write(tmp_path) / "class_dict.csv").write_text(COLOUR_TABLES["class_dict.csv"])
    assert_reads(opened(tmp_path))
    # A run that these two keys describe keeps its classes.
    assert opened(tmp_path, num_classes=3, ignore_label=255).classes == ("0", "1", "2")
    write(tmp_path, lambda x: Image.fromarray(COLOURS[x]))
    assert opened(tmp_path, ignore_label=1).classes == ("ground", "bolt")
    assert_reads(opened(tmp_path, ignore_label=1), np.array([0, -1, 1])[MAPS])
    Image.new("RGB", (6, 4), (1, 2, 3)).save(tmp_path / "annotations/val/10.png")
    with pytest.raises(UserError, match=r"10\.png has the colour \(1, 2, 3\), which .*class_dict"):
        opened(tmp_path).split("val")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "must start with the header"),
        ("name,r,g,b\na,0,0,256", "Line 2 of .* has '256'"),
        ("name,r,g,b\na,0,0,0\nb,0,0,0", r"two classes the colour \(0, 0, 0\)"),
    ],
)
def test_a_wrong_table_is_named(tmp_path, text, message):
    (write(tmp_path) / "class_dict.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_cvats_table_may_have_no_colours_but_not_malformed_ones(tmp_path):
    (table := write(tmp_path) / "labelmap.txt").write_text("# label\nground:::\nnut:::\nbolt:::")
    assert opened(tmp_path).classes == NAMES
    table.write_text("ground:0;0;0::")
    with pytest.raises(UserError, match=r"Line 1 of .* is not name:R,G,B::"):
        opened(tmp_path)


def test_classes_with_a_gap_are_listed_and_not_given_as_a_range():
    coding = Coding(NAMES, 255, "number", {0: 0, 1: 1, 3: 2})
    summary = mock.Mock(values=[PixelValue(2, (2, 2, 2))], path="a.png")
    with pytest.raises(UserError, match="has the label 2, but the classes are 0, 1"):
        coding.labels_of(summary)


def test_a_late_wrong_value_is_refused_at_the_start(tmp_path):
    with pytest.raises(UserError, match=r"09\.png has the label 2, but the classes are 0 to 1"):
        opened(write(tmp_path), num_classes=2, ignore_label=255).split("train")
    with pytest.raises(UserError, match=r"values 0, 1, 2, .*head\.num_classes"):
        opened(tmp_path)


def test_masks_are_found_beside_other_annotations(tmp_path):
    write(tmp_path, paths=("images/{split}/{n}.jpg", "masks/{split}/{n}_mask.png"))
    (tmp_path / "annotations/val").mkdir(parents=True)
    (tmp_path / "annotations/val/00.xml").touch()
    assert_reads(opened(tmp_path, num_classes=3))


def test_a_folder_of_masks_is_no_split(tmp_path):
    write(tmp_path, paths=("{split}/{n}.jpg", "{split}_masks/{n}_mask.png"))
    assert {*opened(tmp_path, num_classes=3).split_names} == {"train", "val"}


@pytest.mark.parametrize("shown", [COLOURS, COLOURS * 0])
def test_a_palettes_black_padding_is_not_the_black_class(tmp_path, shown):
    maps, palette = (
        [MAPS[0], np.resize(np.uint8([255, 1, 2, 0]), (4, 6))],
        [*shown.flat] + [0] * 759,
    )
    write(tmp_path, lambda x: with_palette(x, palette), VOC, maps)
    (tmp_path / "labelmap.txt").write_text(COLOUR_TABLES["labelmap.txt"])
    assert_reads(opened(tmp_path), np.int8(np.array(maps * 2)), "train")


@pytest.mark.parametrize("paths", [ADE, VOC])
def test_soft_edges_are_no_classes(tmp_path, paths):
    write(tmp_path, paths=paths, maps=[MAPS[0], np.resize(np.uint8([0, 40, 200, 255]), (4, 6))])
    for keys in ({}, {"num_classes": 2, "ignore_label": 255}):
        with pytest.raises(UserError, match="soft edges"):
            opened(tmp_path, **keys).split("train")


def test_vocs_maps_have_a_void_and_lists(tmp_path):
    maps, palette = [*MAPS, np.resize(np.uint8([255, 1]), (4, 6))], np.arange(768) % 251
    root = write(tmp_path / "VOCdevkit/VOC2012", lambda x: with_palette(x, palette), VOC, maps)
    (lists := root / "ImageSets/Segmentation").mkdir(parents=True)
    (lists / "val.txt").write_text("# Maps\n" + "".join(f"val.{n:02}\n" for n in range(12)))
    (lists / "test.txt").write_text("unlabelled")
    dataset = opened(tmp_path)
    assert (dataset.classes, dataset.ignore_label) == (("0", "1", "2"), 255)
    assert_reads(dataset, np.int8(np.array(maps)))
    with pytest.raises(UserError, match=r"test\.txt lists images with no map: unlabelled"):
        dataset.split("test")

    with_palette(np.full((4, 6), 20), palette).save(root / "SegmentationClass/val.00.png")
    (root / "Annotations").mkdir()
    objects = [(name, (1, 1, 2, 2), 0) for name in voc_maps._CLASSES[1:]]
    (root / "Annotations/val.00.xml").write_text(voc_xml((4, 6), objects))
    assert opened(root).classes[::10] == ("background", "cow", "tvmonitor")


@pytest.mark.parametrize("kind", ["twelve bits", "transparent"])
def test_dense_images_are_read_in_the_models_tones(tmp_path, kind):
    write(tmp_path, paths=("images/{split}/{n}.png", ADE[1]))
    marks = np.resize([0, 1], (4, 6))
    stored = np.uint16(marks * 4095)
    if kind == "transparent":
        stored = np.uint8(np.dstack([0 * marks] * 3 + [255 - marks * 255]))
    for path in (tmp_path / "images/val").iterdir():
        Image.fromarray(stored).save(path)
    split, pp = opened(tmp_path, num_classes=3).split("val"), ImageSettings(flip=False)
    split = split.with_pixel_options(
        with_pixel_range(Preprocessing((32, 64)), pp, [split]).pixel_options
    )
    np.testing.assert_array_equal(split.read(0)[0][..., 0], marks * 255)
    loader = DenseLoader(split, (32, 64), stretch=True, examples=Crops((32, 64)))
    for batches in (loader.training(2, pp, 0, range(1)), loader.evaluation(11)):
        (batch,) = batches
        assert batch.arrays["image"].max() > 200
