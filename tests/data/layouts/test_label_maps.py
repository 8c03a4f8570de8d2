"""Folders of label maps, their crops and mIoU, with no model."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

from tests.samples import COLOURS
from tests.scenes import MIXED, checked_split, label_folder
from vit_jax.config.settings import ImageSettings
from vit_jax.data.dense import restore
from vit_jax.data.dense.examples import Crops
from vit_jax.data.dense.loader import DenseLoader
from vit_jax.data.layouts.label_maps.label_maps import LabelMaps
from vit_jax.errors import UserError
from vit_jax.metrics.miou import MeanIouScorer
from vit_jax.weights.labels import require_same_order


@pytest.fixture
def maps(tmp_path):
    return label_folder(tmp_path / "maps", MIXED)


def test_label_maps_follow_their_pixels_through_the_augmentation(maps):
    split = LabelMaps(maps, 4, 255).split("train")
    pp = ImageSettings(min_scale=0.5, max_scale=2, crop_width=80)
    loader = DenseLoader(split, (64, 256), stretch=True, examples=Crops((64, 256)))
    colours = np.array([*COLOURS.values(), (128, 128, 128)])
    (batch,) = (x.arrays for x in loader.training(16, pp, 0, range(1)))
    assert batch["labels"].shape == (16, 64, 80) and len(np.unique(batch["size"])) > 2
    for image, labels, (height, width) in zip(
        batch["image"], batch["labels"], batch["size"], strict=True
    ):
        assert (labels[height:] == -1).all() and (labels[:, width:] == -1).all()
        nearest = abs(image[..., None, :] - colours).sum(-1).argmin(-1)
        assert (nearest == labels)[labels >= 0].mean() > 0.98
    (jittered,) = loader.training(16, dataclasses.replace(pp, jitter=True), 0, range(1))
    np.testing.assert_array_equal(jittered.arrays["labels"], batch["labels"])
    assert 1 < abs(jittered.arrays["image"].astype(int) - batch["image"]).mean() < 40


def test_palettes_16_bits_other_cases_and_stray_files(maps):
    expected = [scene.read_labels() for scene in LabelMaps(maps, 4, 255).split("train").scenes]
    folder = maps / "annotations/training"
    palette = Image.open(folder / "0.png")
    palette.putpalette([255 - n for n in range(256) for _ in "rgb"])
    palette.save(folder / "0.png")
    Image.fromarray(np.uint16(Image.open(folder / "1.png"))).save(folder / "1.png")
    (folder / "2.png").rename(folder / "2.PNG")
    (folder / "Thumbs.db").write_bytes(b"x")
    folder.rename(maps / "annotations/Training")
    (maps / "Classes.txt").write_bytes(b"\xef\xbb\xbfblue \r\ngreen\r\n\r\nred\r\ngrey")
    split = LabelMaps(maps, None, 255).split("train")
    assert split.classes == (*COLOURS, "grey")
    for scene, labels in zip(split.scenes, expected, strict=True):
        np.testing.assert_array_equal(scene.read_labels(), labels)


def test_ade20k_needs_no_keys(real_data):
    dataset = LabelMaps(real_data("ade20k"), None, None)
    scene = dataset.split("val").scenes[0]
    assert (len(dataset.classes), dataset.classes[0], dataset.ignore_label) == (150, "wall", 0)
    raw = Image.open(scene.name.replace("images", "annotations").replace(".jpg", ".png"))
    np.testing.assert_array_equal(scene.read_labels(), np.asarray(raw).astype(int) - 1)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.full((45, 60), 7), r"0\.png has the label 7, but the classes are 0 to 3"),
        (np.zeros((40, 60)), r"0\.png is 60x45 pixels, but its label map is 60x40"),
        (np.full((45, 60, 3), (9, 0, 0)), r"0\.png is in colours, .* class_table"),
        (np.zeros((45, 60, 4)), r"label map .*0\.png: it is partly transparent"),
    ],
)
def test_a_wrong_label_map_is_named(maps, pixels, message):
    Image.fromarray(pixels.astype(np.uint8)).save(maps / "annotations/training/0.png")
    with pytest.raises(UserError, match=message):
        checked_split(LabelMaps(maps, 4, 255), "train")


def test_a_split_whose_foreground_would_be_ignored_is_refused(maps):
    for path in (maps / "annotations/training").iterdir():
        Image.open(path).point(lambda x: 255 * (x == 3)).save(path)
    with pytest.raises(UserError, match="train hold only 0 and 255, and ignoring 255 leaves one"):
        LabelMaps(maps, 4, 255).split("train")


def test_a_list_that_starts_with_the_background_must_fit_an_ignored_zero(maps):
    (maps / "classes.txt").write_text("_background_\ncat\ndog\nbird\n")
    with pytest.raises(UserError, match=r"'_background_' in .* would name the label 1"):
        LabelMaps(maps, None, 0)
    (maps / "classes.txt").write_text("_background_\ncat\ndog\n")
    assert LabelMaps(maps, None, 0).classes == ("_background_", "cat", "dog")


def test_a_segmenters_classes_must_be_in_the_datas_order():
    require_same_order(("Wall", "building, edifice"), ("wall ", "building"))
    require_same_order(("0", "1"), ("wall", "building"))
    require_same_order(("wall", "house"), ("output 0", "output 1"))
    with pytest.raises(UserError, match=r"house for its building.*#class_order=data"):
        require_same_order(("wall", "house"), ("wall", "building"))
    with pytest.raises(UserError, match="different numbers"):
        require_same_order(("building", "wall"), ("wall", "building"))


def test_missing_files_and_keys_are_named(maps):
    (maps / "images/training/3.png").unlink()
    (maps / "annotations/validation/4.png").unlink()
    for split, message in {
        "train": r"no image for .*3\.png",
        "val": r"no label map for .*4\.png",
    }.items():
        with pytest.raises(UserError, match=message):
            LabelMaps(maps, 4, 255).split(split)
    with pytest.raises(UserError, match=r"head\.ignore_label"):
        LabelMaps(maps, 4, None)


def test_miou_pools_the_pixels_of_all_images(maps):
    from sklearn.metrics import jaccard_score

    split, rng, pairs = LabelMaps(maps, 5, 255).split("val"), np.random.default_rng(0), []
    scorers = [MeanIouScorer(split), MeanIouScorer(split)]
    for index, scene in enumerate(split.scenes):
        logits = rng.normal(size=(16, 24, 5)).astype("f") - [0, 0, 0, 0, 99]
        scorers[index % 2].add({"index": [index], "size": [(64, 64)]}, {"logits": [logits]}, [0])
        truth = scene.read_labels()
        pairs.append(
            (truth[truth >= 0], restore.label_map(logits, (64, 64), scene.size)[truth >= 0])
        )
    expected = jaccard_score(*np.concatenate(pairs, axis=1), average=None)
    metrics = scorers[0].metrics([scorer.totals() for scorer in scorers], 6)
    assert [metrics[f"iou/{n}"] for n in range(4)] == pytest.approx(expected)
    assert metrics["miou"] == pytest.approx(expected.mean()) and "iou/4" not in metrics


def test_label_maps_are_resized_twice_and_without_the_padding():
    torch = pytest.importorskip("torch", reason="`make reference` installs torch")
    logits = np.random.default_rng(0).normal(size=(16, 24, 5)).astype("f")
    x = torch.tensor(logits[:, :16]).permute(2, 0, 1)[None]
    for size in ((64, 64), (45, 50)):
        x = torch.nn.functional.interpolate(x, size, mode="bilinear")
    np.testing.assert_array_equal(restore.label_map(logits, (64, 64), (45, 50)), x[0].argmax(0))
