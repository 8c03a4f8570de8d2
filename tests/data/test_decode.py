import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import sklearn.datasets
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from vit_jax.config.preprocessing import FILTERS, Preprocessing
from vit_jax.config.settings import ImageSettings
from vit_jax.data.augment import crops
from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.decode import decode_image
from vit_jax.data.images import pixels_of
from vit_jax.ops.resize import crop_and_resize

# Four flat quarters, which lossy formats keep well.
PICTURE = np.kron(
    np.array([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [90, 90, 90]]], np.uint8),
    np.ones((32, 48, 1), np.uint8),
)


def encoded(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def assert_shows(data, expected, needed_side=None):
    pixels = decode_image(data, "x", needed_side)
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    assert abs(pixels.astype(int) - expected).mean() < 4


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGB", "GIF")],
)
def test_colour_modes(mode, kind):
    assert_shows(encoded(Image.fromarray(PICTURE).convert(mode), kind), PICTURE)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_alpha_is_dropped(mode, kind):
    opaque = Image.fromarray(PICTURE).convert(mode)
    image = opaque.copy()
    image.putalpha(64)
    assert_shows(encoded(image, kind), np.asarray(opaque.convert("RGB")))


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_grey_in_8_and_16_bits(kind):
    grey = PICTURE[..., 0]
    for pixels in (grey, grey.astype(np.uint16) * 257):
        assert_shows(encoded(Image.fromarray(pixels), kind), np.dstack([grey] * 3))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_rotation(kind):
    exif = Image.Exif()
    exif[274] = 6
    assert_shows(encoded(Image.fromarray(np.rot90(PICTURE)), kind, exif=exif), PICTURE)


@pytest.mark.parametrize(("needed_side", "step"), [(4, 8), (16, 4), (17, 2), (33, 1), (99, 1)])
@pytest.mark.parametrize("kind", ["JPEG", "MPO"])
def test_a_reduced_jpeg_is_upright_in_colour_and_large_enough(kind, needed_side, step):
    image, exif = Image.fromarray(np.rot90(PICTURE)), Image.Exif()
    exif[274] = 6
    frames = {"save_all": True, "append_images": [image]} if kind == "MPO" else {}
    data = encoded(image, kind, exif=exif, subsampling=0, **frames)
    assert_shows(data, PICTURE[::step, ::step], needed_side)
    with pytest.raises(UnreadableImageError):
        decode_image(data[: len(data) // 3], "x", needed_side)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
@pytest.mark.parametrize("kept", [0, 0.05, 0.9])
def test_a_cut_off_file_is_named(tmp_path, kind, kept):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    data = encoded(Image.fromarray(noise), kind)
    (tmp_path / "cut.jpg").write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(UnreadableImageError, match=str(tmp_path / "cut.jpg")):
        pixels_of(tmp_path / "cut.jpg", "x")


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(monkeypatch, side):
    data = encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    monkeypatch.setattr(cv2, "imdecode", lambda *_: pytest.fail("It was decoded."))
    with pytest.raises(UnreadableImageError, match="limit of 80,000,000 pixels"):
        decode_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], "x")


def test_real_files(real_data):
    folder = real_data("image_formats")
    images = {path.name: pixels_of(path, "x") for path in folder.glob("*/*.*")}
    assert len(images) == 36
    for turned in (3, 6, 8):
        name = f"Landscape_{turned}.jpg"
        upright = ImageOps.exif_transpose(Image.open(folder / "exif" / name))
        np.testing.assert_array_equal(images[name], upright)
    assert 100 < images["basn0g16.png"].mean() < 200


@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    augment=st.sampled_from(["inception", "resize_crop", "shift", "none"]),
    name=st.sampled_from(FILTERS),
    squash=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_crop_of_any_image_fills_the_models_input(shape, augment, name, squash, seed):
    preprocessing = Preprocessing((12, 20), squash, 0.875, name)
    pp, rng = ImageSettings(augment=augment, resize=25), np.random.default_rng(seed)
    view = crops.training_view(np.full((*shape, 3), 77, np.uint8), preprocessing, pp, rng)
    np.testing.assert_array_equal(crops.render(view, preprocessing), np.full((12, 20, 3), 77))


def test_a_thin_strip_is_not_enlarged_whole():
    strip, preprocessing = np.full((1, 4_000_000, 3), 9, np.uint8), Preprocessing(squash=False)
    assert (crops.render(crops.evaluation_view(strip, preprocessing), preprocessing) == 9).all()


def test_inception_crops_and_flips():
    rng, pp = np.random.default_rng(0), ImageSettings(min_area=0.3)
    views = [crops.training_view(PICTURE, Preprocessing(), pp, rng) for _ in range(300)]
    x1, y1, x2, y2 = np.array([view.box for view in views]).T
    areas, aspects = (x2 - x1) * (y2 - y1) / (64 * 96), (x2 - x1) / (y2 - y1)
    assert 0.29 < areas.min() < 0.33 < 0.8 < areas.max()
    assert 0.73 < aspects.min() < 0.78 < 1.3 < aspects.max() < 1.35
    assert 120 < sum(view.pixels[0, 0, 0] == 0 for view in views) < 180


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "tolerance"), [((224, 200), 1), ((224, 100), 0), ((50, 60), 0)])
def test_a_training_crop_is_pillows_or_if_enlarged_within_a_grey_level(name, size, tolerance):
    photo = sklearn.datasets.load_sample_image("flower.jpg")
    view = crops.View(photo, (200, 100, 380, 250), crop_first=True)
    part = Image.fromarray(photo).crop(view.box)
    expected = np.asarray(part.resize(size[::-1], Image.Resampling[name.upper()]), int)
    assert abs(crops.render(view, Preprocessing(size, filter=name)) - expected).mean() <= tolerance


@pytest.mark.parametrize("name", FILTERS)
def test_the_device_enlarges_as_the_host_does(name):
    pixels = np.random.default_rng(0).integers(256, size=(9, 14, 3), dtype=np.uint8)
    preprocessing = Preprocessing((28, 28), False, 0.875, name)
    view = crops.evaluation_view(pixels, preprocessing)
    enlarged = crop_and_resize(pixels[None], np.array([view.box], np.float32), (28, 28), name)
    assert abs(enlarged[0] - crops.render(view, preprocessing)).max() <= 1
