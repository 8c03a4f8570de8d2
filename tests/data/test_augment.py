"""The augmentations, beside Pillow's and timm's. docs/pretraining.md states these tolerances."""

import functools
import random

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_sample_image

from vit_jax.config.preprocessing import PVT_AUTHORS, Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data.augment import batch_augment, crops, randaugment
from vit_jax.data.augment.randaugment import OPERATIONS
from vit_jax.ops import hardware

SIDES = [32, 224]
WARPS = OPERATIONS[:5]
TABLES = ("Equalize", "Invert", "Posterize", "Solarize", "SolarizeAdd", "Cutout")
GREY = (128, 128, 128)


@functools.cache
def photo(side):
    """With less than the full range of levels, so that AutoContrast has work to do."""
    image = Image.fromarray(load_sample_image("china.jpg")).resize((side, side))
    return image.point(lambda level: 20 + level * 3 // 4)


@functools.cache
def compiled(form):
    return jax.jit(functools.partial(randaugment.apply, form, PVT_AUTHORS))


def ours(form, image, name, strength):
    drawn = np.int32([OPERATIONS.index(name)]), np.float32([strength]), np.float32([[0.5, 0.25]])
    return np.asarray(compiled(form)(np.asarray(image, np.float32), *drawn))


def assert_matches(actual, expected, name):
    """A warp may differ where a pixel's centre falls on a boundary, to within rounding."""
    beyond = np.abs(actual - np.asarray(expected)) > (0 if name in TABLES else 1)
    assert beyond.mean() <= (0.01 if name in WARPS else 0)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("name", OPERATIONS[: OPERATIONS.index("Cutout")])
def test_timms_form_matches_timm(monkeypatch, name, side):
    theirs = pytest.importorskip("timm.data.auto_augment")
    (their_name,) = [x for x in theirs._RAND_INCREASING_TRANSFORMS if plain(x) == name]
    options = {"img_mean": (124, 116, 104), "interpolation": Image.Resampling.BICUBIC}
    for magnitude, sign in [(0, 1), (2.3, -1), (8.7, 1), (9.4, -1), (10, 1)]:
        monkeypatch.setattr(theirs, "_randomly_negate", lambda value, sign=sign: sign * value)
        expected = theirs.AugmentOp(their_name, 1.0, magnitude, options)(photo(side))
        assert_matches(ours("timm", photo(side), name, sign * magnitude / 10), expected, name)


def plain(timm_name):
    return timm_name.removesuffix("Increasing").removesuffix("Rel")


def by_pillow(image, name, f):
    """big_vision's meaning of a strength f."""

    def affine(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=GREY)

    def cut_out():
        x, y, half = side // 2, side // 4, int(40 * abs(f)) * side // 224
        copy = image.copy()
        copy.paste(GREY, (x - half, max(y - half, 0), x + half, y + half))
        return copy

    if hasattr(ImageEnhance, name):
        return getattr(ImageEnhance, name)(image).enhance(1.8 * abs(f) + 0.1)
    side = image.width
    return {
        "Rotate": lambda: image.rotate(30 * f, fillcolor=GREY),
        "ShearX": lambda: affine(1, 0.3 * f, 0, 0, 1, 0),
        "ShearY": lambda: affine(1, 0, 0, 0.3 * f, 1, 0),
        "TranslateX": lambda: affine(1, 0, 100 * f * side / 224, 0, 1, 0),
        "TranslateY": lambda: affine(1, 0, 0, 0, 1, 100 * f * side / 224),
        "AutoContrast": lambda: ImageOps.autocontrast(image),
        "Equalize": lambda: ImageOps.equalize(image),
        "Invert": lambda: ImageOps.invert(image),
        "Posterize": lambda: ImageOps.posterize(image, max(int(4 * abs(f)), 1)),
        "Solarize": lambda: ImageOps.solarize(image, int(256 * abs(f))),
        "SolarizeAdd": lambda: image.point(lambda x: min(x + (x < 128) * int(110 * abs(f)), 255)),
        "Cutout": cut_out,
    }[name]()


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("name", OPERATIONS[:-1])
def test_big_visions_form_matches_pillow(name, side):
    for strength in (0, 0.5, -1, 1.5, -2):
        if "Shear" in name:  # Round ones put whole rows exactly between two nearest pixels.
            strength *= 1.001
        actual = ours("big_vision", photo(side), name, strength)
        assert_matches(actual, by_pillow(photo(side), name, strength), name)


@pytest.mark.parametrize("name", ["AutoContrast", "Equalize"])
def test_a_flat_image_is_left_alone(name):
    assert (ours("timm", Image.new("RGB", (32, 32), GREY), name, 1) == 128).all()


def test_how_each_form_draws():
    rng = np.random.default_rng(0)
    timm = randaugment.draw(AugmentSettings("timm", magnitude=9), 30_000, rng)
    shares = np.bincount(timm["operations"].ravel()) / 60_000
    assert shares == pytest.approx([1 / 30] * 15 + [0, 0.5], abs=0.005)
    magnitudes = 10 * abs(timm["strengths"])
    assert (magnitudes.mean(), magnitudes.std(), magnitudes.max()) == pytest.approx(
        (9, 0.5, 10), abs=0.02
    )
    google = randaugment.draw(AugmentSettings("big_vision", magnitude=15), 30_000, rng)
    shares = np.bincount(google["operations"].ravel()) / 60_000
    assert shares == pytest.approx([1 / 16] * 16, abs=0.005)
    assert set(google["strengths"].ravel()) == {-1.5, 1.5}


def augmented(aug, images, seed=0, **changes):
    count, size = len(images), images.shape[1:3]
    batch = batch_augment.draw(aug, count, size, np.random.default_rng(seed))
    batch |= {"image": images, "mask": np.ones(count, bool)} | changes
    run = functools.partial(batch_augment.apply, aug=aug, preprocessing=Preprocessing(size))
    return *map(np.asarray, jax.jit(run)(batch, np.eye(count, dtype=np.float32))), batch


def noise(count, side):
    return np.random.default_rng(1).integers(256, size=(count, side, side, 3), dtype=np.uint8)


def assert_same_spread(actual, expected, tolerance):
    """Compares the quartiles of each column."""
    np.testing.assert_allclose(
        *(np.quantile(x, [0.25, 0.5, 0.75], axis=0) for x in (actual, expected)), atol=tolerance
    )


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixing_matches_timm(monkeypatch, kind, side):
    theirs, torch = pytest.importorskip("timm.data.mixup"), pytest.importorskip("torch")
    pixels = noise(2, side)
    images, targets, batch = augmented(AugmentSettings(**{kind: 1.0}), pixels)
    x1, y1, x2, y2 = batch["pasted"][0]
    assert targets[0, 1] > 0.01

    mixer = theirs.Mixup(label_smoothing=0, num_classes=2)
    weight = 0.5 if kind == "cutmix" else 1 - float(batch["blend"][0])
    monkeypatch.setattr(mixer, "_params_per_batch", lambda: (weight, kind == "cutmix"))
    monkeypatch.setattr(theirs, "rand_bbox", lambda *_, **__: (y1, y2, x1, x2))
    inputs = torch.tensor(pixels / 127.5 - 1).permute(0, 3, 1, 2)
    their_images, their_targets = mixer(inputs, torch.arange(2))
    np.testing.assert_allclose(images, their_images.permute(0, 2, 3, 1), atol=1e-5)
    np.testing.assert_allclose(targets, their_targets, atol=1e-5)


@pytest.mark.parametrize("side", SIDES)
def test_boxes_are_drawn_as_timm_draws_them(side):
    pytest.importorskip("timm")
    import torch
    from timm.data import mixup, random_erasing, transforms

    rng, draws, size = np.random.default_rng(0), range(16_000), (side, side)
    random.seed(0)
    np.random.seed(0)
    tolerance = max(0.02 * side, 1)

    aug = AugmentSettings(cutmix=1.0)
    pasted = [batch_augment.draw(aug, 2, size, rng)["pasted"][0] for _ in draws]
    expected = np.array([mixup.rand_bbox(size, np.random.beta(1, 1)) for _ in draws])
    assert_same_spread(pasted, expected[:, [2, 0, 3, 1]], tolerance)

    def erased_by_timm():
        erased = random_erasing.RandomErasing(1.0, device="cpu")(torch.ones(1, *size))[0] == 0
        x, y = (np.flatnonzero(erased.numpy().any(axis)) for axis in (0, 1))
        return x[0], y[0], x[-1] + 1, y[-1] + 1

    erased = batch_augment.draw(AugmentSettings(erase=1.0), len(draws), size, rng)["erased"]
    assert_same_spread(erased, [erased_by_timm() for _ in draws], tolerance)

    image = Image.new("RGB", (side, side * 3 // 4))
    pixels, pp = np.asarray(image), ImageSettings(augment="resized_crop", min_area=0.08, flip=False)
    boxes = [crops.training_view(pixels, PVT_AUTHORS, pp, rng).box for _ in draws]
    choose = transforms.RandomResizedCropAndInterpolation.get_params
    y, x, height, width = np.array([choose(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in draws]).T
    assert_same_spread(boxes, np.stack([x, y, x + width, y + height], axis=1), tolerance)


def test_erasing_fills_one_box_with_unit_noise():
    images, _, batch = augmented(AugmentSettings(erase=0.25), np.zeros((400, 32, 32, 3), np.uint8))
    expected = np.zeros(images.shape, bool)
    for mask, (x1, y1, x2, y2) in zip(expected, batch["erased"], strict=True):
        mask[y1:y2, x1:x2] = True
    np.testing.assert_array_equal(images != -1, expected)
    assert expected.any((1, 2, 3)).mean() == pytest.approx(0.25, abs=0.05)
    assert (images[expected].mean(), images[expected].std()) == pytest.approx((0, 1), abs=0.02)


def test_mixup_and_cutmix_have_even_odds():
    aug, rng = AugmentSettings(mixup=0.8, cutmix=1.0), np.random.default_rng(0)
    draws = [batch_augment.draw(aug, 2, (32, 32), rng) for _ in range(2000)]
    assert not any(x["blend"].any() and x["pasted"].any() for x in draws)
    assert np.mean([x["blend"].any() for x in draws]) == pytest.approx(0.5, abs=0.03)


def test_an_unreadable_image_is_not_mixed_into_its_partner():
    pixels, mask = noise(4, 8), np.array([True, False, True, True])
    images, targets, _ = augmented(AugmentSettings(mixup=5.0), pixels, mask=mask)
    np.testing.assert_allclose(images[0], pixels[0] / 127.5 - 1, atol=1e-6)
    assert targets[0, 0] == 1 > targets[2, 2]


def test_the_accelerators_batched_form_gives_the_same_images(monkeypatch):
    aug, pixels = AugmentSettings("timm", erase=0.5), noise(64, 16)
    one_by_one = augmented(aug, pixels)[0]
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    assert (abs(augmented(aug, pixels)[0] - one_by_one) > 0.01).mean() < 0.001


def test_on_an_accelerator_an_operation_takes_only_the_images_that_drew_it(monkeypatch):
    seen, images = [], noise(37, 8).clip(0, 250).astype(np.float32)  # Pixels can't pass 255.
    drawn = randaugment.draw(AugmentSettings("big_vision"), 37, np.random.default_rng(0))
    drawn["operations"][:] = OPERATIONS.index("Identity")
    drawn["operations"][[0, 5, 6, 36], 0] = drawn["operations"][5, 1] = OPERATIONS.index("Color")

    def counted(image, *_, **__):
        jax.debug.callback(seen.append, image)
        return image + 1

    for name in ("warp", "autocontrast", "equalize", "color", "contrast", "sharpness"):
        monkeypatch.setattr(randaugment.pixels, name, counted)
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    run = jax.jit(functools.partial(randaugment.apply_to_batch, "big_vision", PVT_AUTHORS))
    changes = np.asarray(run(images, *drawn.values())) - images
    jax.effects_barrier()
    assert (np.bincount([0, 5, 5, 6, 36]) == changes.T).all()
    assert len(seen) == 9  # Groups of three: two in the first layer, and one in the second.
