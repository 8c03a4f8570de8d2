"""Transparent and deep images: one choice for a set, and what happens to an image outside it."""

import io
import json
import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps, TiffImagePlugin

import vit_jax
from tests.data.test_decode import PICTURE, encoded
from tests.samples import TINY_RUN, colour_folders, model_of, read_results, tiny_vit
from vit_jax.config.preprocessing import PixelOptions, Preprocessing
from vit_jax.config.settings import ImageSettings
from vit_jax.data import pixel_range, pixel_range_survey
from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.decode import decode_image, decode_layers
from vit_jax.data.images import pixels_of
from vit_jax.data.source import Split
from vit_jax.errors import UserError

RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)
STROKE = np.zeros((32, 32), bool)
STROKE[12:18, 2:30] = True
DRAWN = [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("WEBP", "RGBA"), ("GIF", "P")]
DRAWN += [("TIFF", "RGBA"), ("TIFF", "LA")]


@pytest.fixture(autouse=True)
def _nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(pixel_range, "_warned", {})


def drawing(ink, kind="PNG", mode="RGBA", stroke=STROKE, **options):
    """The ink's colour lies under the transparent ground too."""
    if mode == "P":
        image = Image.fromarray(stroke.astype(np.uint8))
        image.putpalette([ink] * 6)
        return encoded(image, kind, transparency=0, optimize=False, **options)
    layers = np.dstack([np.full(stroke.shape, ink), stroke * 255]).astype(np.uint8)
    return encoded(Image.fromarray(layers).convert(mode), kind, lossless=True, **options)


def stored(values, ending=".tif"):
    return cv2.imencode(ending, values[..., ::-1] if values.ndim == 3 else values)[1].tobytes()


def chosen(*images, start=None, **keys):
    split = Split("x", len(images), None, "", read_stored=lambda n: (images[n], f"image {n}", 0))
    return pixel_range_survey.with_pixel_range(
        start or Preprocessing(), ImageSettings(**keys), [split]
    ).pixel_options


def seen(image, choice):
    return pixels_of(image, "that image", pixel_options=choice).astype(int)


@pytest.mark.parametrize(("kind", "mode"), DRAWN)
@pytest.mark.parametrize(
    ("inks", "key", "ground"), [([0], None, 255), ([255], "black", 0), ([0, 255], "grey", 128)]
)
def test_ink_shows_on_white_or_the_key_is_asked_for(caplog, kind, mode, inks, key, ground):
    files = [drawing(ink, kind, mode) for ink in inks]
    if key:
        with pytest.raises(UserError, match=r"wouldn't show on white.*pp\.background"):
            chosen(*files)
    choice = chosen(*files, encoded(Image.fromarray(PICTURE), "JPEG"), background=key)
    assert choice == PixelOptions(ground, None)
    for ink, data in zip(inks, files, strict=True):
        image = Image.open(io.BytesIO(data))
        for form in (data, image, np.asarray(image.convert("RGBA") if mode == "P" else image)):
            np.testing.assert_array_equal(seen(form, choice)[..., 1], np.where(STROKE, ink, ground))
    assert "WARNING" not in caplog.text


def test_ink_of_both_kinds_in_one_image_needs_the_key():
    layers = np.dstack([(RAMP > 0.45) * 255, STROKE * 255]).astype(np.uint8)
    with pytest.raises(UserError, match=r"image 0 .*pp\.background"):
        chosen(layers)


def test_faint_and_deep_drawings_show():
    faint = np.dstack([np.zeros((32, 32)), RAMP * 200 + 10]).astype(np.uint8)
    np.testing.assert_array_equal(seen(faint, chosen(faint))[..., 0], 255 - faint[..., 1])
    deep = np.dstack([np.full((32, 32, 3), 4095), STROKE * 65535]).astype(np.uint16)
    for data in (cv2.imencode(ending, deep)[1].tobytes() for ending in (".png", ".tif")):
        choice = chosen(data, background="black")
        np.testing.assert_array_equal(seen(data, choice)[..., 0], STROKE * 255)


@pytest.mark.parametrize(("kind", "mode"), [x for x in DRAWN if x[0] != "GIF"])
def test_transparency_is_turned_with_its_image(kind, mode):
    exif = Image.Exif()
    exif[274] = 6
    data = drawing(0, kind, mode, np.rot90(STROKE[:20]), exif=exif)
    np.testing.assert_array_equal(seen(data, PixelOptions(255))[..., 0], ~STROKE[:20] * 255)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_image_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encoded(Image.fromarray((RAMP[:20] * 4095).astype(np.uint16)), kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(decode_layers(data, "x").colour[..., 0], upright)


@pytest.mark.parametrize("alpha", [0, 255, RAMP * 200 + 20])
def test_a_uniform_alpha_is_dropped_and_a_possible_band_needs_the_key(caplog, alpha):
    colour = np.dstack([RAMP * 255, RAMP.T * 255, RAMP * 99]).astype(np.uint8)
    data = encoded(Image.fromarray(np.dstack([colour, RAMP * 0 + alpha]).astype(np.uint8)), "PNG")
    key = "none" if np.ndim(alpha) else None
    if key:
        with pytest.raises(UserError, match=r"infrared.*pp\.background=none"):
            chosen(data)
    np.testing.assert_array_equal(seen(data, chosen(data, background=key)), colour)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("colour", [False, True], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("low", "high", "dtype", "ending"),
    [
        (0, 4095, np.uint16, ".png"),
        (0, 4095, np.uint16, ".tif"),
        (64, 1000, np.uint16, ".png"),
        (0, 65535, np.uint16, ".png"),
        (30_000, 30_200, np.uint16, ".tif"),
        (-1000, 3000, np.int16, ".tif"),
        (-100, 100, np.int8, ".tif"),
        (0, 10**6, np.int32, ".tif"),
        (0, 1, np.float32, ".tif"),
        (1.301, 1.302, np.float32, ".tif"),
        (-40, 55, np.float32, ".tif"),
        (1e9, 1e9 + 1, np.float64, ".tif"),
    ],
)
def test_deep_values_fill_the_models_range(caplog, low, high, dtype, ending, colour):
    shares = np.dstack([RAMP, RAMP.T, 1 - RAMP]) if colour else RAMP
    values = (low + shares * (high - low)).astype(dtype)
    choice = chosen(data := stored(values, ending))
    pixels = seen(data, choice)
    assert np.ptp(pixels) > 200
    expected = (np.atleast_3d(values.astype(float)) - choice.levels[0]) / np.ptp(choice.levels)
    assert abs(pixels - 255 * expected).max() < 0.52
    np.testing.assert_array_equal(seen(values, choice), pixels)
    if not colour and dtype not in (np.float64, np.int8):
        np.testing.assert_array_equal(seen(Image.open(io.BytesIO(data)), choice), pixels)
    if dtype in (np.uint16, np.int16) or 0 <= low < high <= 1:
        assert chosen(values) == choice
    assert "WARNING" not in caplog.text


def test_one_range_serves_the_set_and_hot_pixels_need_the_key():
    images = [(RAMP * top).astype(np.uint16) for top in (4000, 1000, 0)]
    assert chosen(*map(stored, images)).levels == (0, 4000)
    for image in images:
        image[5, 5] = 65535
    with pytest.raises(UserError, match=r"between 0 and 65535.*pp\.levels=0,38\d\d"):
        chosen(*map(stored, images))
    choice = chosen(*map(stored, images), levels="0,4095")
    assert [seen(stored(x), choice)[-1, -1, 0] for x in images] == [249, 62, 0]
    spot = np.zeros((64, 64), np.uint16)
    spot[3, 3] = 900
    assert chosen(spot).levels == (0, 900)


@pytest.mark.parametrize("values", [np.where(STROKE, -9999, RAMP * 50), 0.301 + RAMP / 1000])
def test_floats_that_would_lose_their_contrast_need_the_key(values):
    with pytest.raises(UserError, match=r"pp\.levels"):
        chosen(stored(values.astype(np.float32)))


def test_real_files_need_no_key(real_data):
    folder = real_data("users") / "data"
    for name, expected in {
        "transparent-drawings": PixelOptions(255, None),
        "twelve-bit-images": PixelOptions(None, (0, 4095)),
        "float-tiff": PixelOptions(None, (0, 1)),
    }.items():
        assert chosen(*(folder / name).rglob("*.*")) == expected
    files = sorted(real_data("image_formats").glob("*/*.*"))
    assert chosen(*files) == PixelOptions(255, (0, 65535))
    for file in files:
        seen(file, PixelOptions(255, (0, 65535)))


def test_missing_values_are_black():
    values = np.where(STROKE, np.nan, RAMP * 50 + 100).astype(np.float32)
    values[0, 0] = np.inf
    choice = chosen(data := stored(values), empty := stored(values * np.nan))
    values[0, 0] = 150  # Infinity is white.
    assert abs(seen(data, choice)[..., 0] - np.where(STROKE, 0, (values - 100) * 5.1)).max() < 1
    assert not seen(data, choice)[STROKE].any()
    with pytest.raises(UnreadableImageError, match="that image: all its values are NaN"):
        seen(empty, choice)


def test_the_keys_decide_and_plain_data_keeps_the_weights_choice():
    deep, plain = stored((RAMP * 4095).astype(np.uint16)), encoded(Image.fromarray(PICTURE), "PNG")
    assert chosen(deep, drawing(0), levels="5,9000", background="grey") == PixelOptions(
        128, (5, 9000)
    )
    assert chosen(drawing(0), background="none") == chosen(plain, PICTURE / 255) == PixelOptions()
    assert chosen(plain, start=Preprocessing(background=0, levels=(1, 2))) == PixelOptions(
        0, (1, 2)
    )


@pytest.mark.parametrize(
    ("image", "choice"),
    [
        (drawing(0), PixelOptions()),
        (drawing(255, "GIF", "P"), PixelOptions(255)),
        (
            np.dstack([np.where(RAMP > 0.48, 200, 0) * STROKE, STROKE * 255]).astype("u1"),
            PixelOptions(),
        ),
        (np.dstack([RAMP * 255, RAMP * 0]).astype(np.uint8), PixelOptions(255)),
        (stored((RAMP * 4095).astype(np.uint16)), PixelOptions()),
        ((RAMP * 4095).astype(np.uint16), PixelOptions()),
        (stored((RAMP * 200 + 30_000).astype(np.uint16), ".png"), PixelOptions()),
        (stored((RAMP * 60_000 - 30_000).astype(np.int16)), PixelOptions()),
        (stored((RAMP / 100).astype(np.float32)), PixelOptions()),
    ],
    ids=lambda x: str(x) if isinstance(x, PixelOptions) else "",
)
def test_an_image_that_the_choice_spoils_is_refused(image, choice):
    with pytest.raises(UnreadableImageError, match=r"that image: .*pp\."):
        seen(image, choice)


@pytest.mark.parametrize(
    ("image", "choice"),
    [
        (stored((RAMP * 4095).astype(np.uint16), ".png"), PixelOptions(None, (0, 65535))),
        (stored(RAMP.astype(np.float32)), PixelOptions(None, (0, 4095))),
    ],
    ids=["integers", "floats"],
)
def test_an_image_that_is_dark_in_the_weights_own_range_is_named_once(caplog, image, choice):
    for _ in range(2):
        seen(image, choice)
    (record,) = caplog.records
    assert "that image" in record.message and "pp." in record.message


def test_pillows_narrowed_colour_is_refused():
    data = stored(np.dstack([RAMP * 4095] * 3).astype(np.uint16), ".png")
    with pytest.raises(UserError, match="give the file"):
        seen(Image.open(io.BytesIO(data)), PixelOptions(None, (0, 4095)))


def test_a_stack_of_bands_is_refused_and_a_preview_is_ignored():
    page = Image.fromarray(PICTURE)
    with pytest.raises(UnreadableImageError, match="several pages, such as the bands"):
        seen(encoded(page, "TIFF", save_all=True, append_images=[page.copy()]), PixelOptions())
    with_preview = encoded(page, "TIFF", save_all=True, append_images=[page.resize((2, 2))])
    np.testing.assert_array_equal(seen(with_preview, PixelOptions()), PICTURE)


@pytest.mark.parametrize(
    ("image", "levels", "message"),
    [
        (stored((RAMP * 65535).astype(np.uint16)), (0, 4095), "from 0 to 65535, and the model"),
        (
            stored((RAMP * 255).astype(np.float32)),
            None,
            "from 0 to 255, and the model takes 0 to 1",
        ),
        (RAMP * 2 - 1, (0, 1), "from -1 to 1"),
        (RAMP * 2 - 1, (-1000, 3000), "not normalised"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_image_outside_the_levels_is_refused(image, levels, message):
    with pytest.raises(UserError, match=f"that image.* {message}"):
        seen(image, PixelOptions(None, levels))


def test_odd_tiffs_are_right_or_refused():
    values = (RAMP * 65535).astype(np.uint16)
    white_is_zero = encoded(Image.fromarray(values), "TIFF", tiffinfo={262: 0})
    expected = cv2.imdecode(np.frombuffer(white_is_zero, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert abs(seen(white_is_zero, PixelOptions(None, (0, 65535))) - expected).max() <= 1

    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 32, 257: 32, 258: (16,) * 3, 259: 1, 262: 2, 277: 3, 278: 32, 284: 2})
    tags.update({273: (0, 2048, 4096), 279: (2048,) * 3})
    planes = b"II*\0\x08\0\0\0" + tags.tobytes(8) + values.tobytes() * 3
    for choice in (PixelOptions(), PixelOptions(None, (0, 65535))):
        with pytest.raises(UnreadableImageError, match="interleaved"):
            seen(planes, choice)


@pytest.mark.parametrize("ending", [".png", ".tif"])
def test_weights_without_levels_see_the_high_byte(ending):
    noise = np.random.default_rng(0).integers(65536, size=(9, 7, 4), dtype=np.uint16)
    high = (noise >> 8).astype(np.uint8)
    for values in (noise, noise[..., :3], noise[..., 0], high):
        data = cv2.imencode(ending, values)[1].tobytes()
        expected = high[..., [2, 1, 0] if values.ndim == 3 else [0, 0, 0]]
        for choice in (None, PixelOptions()):
            np.testing.assert_array_equal(decode_image(data, "x", pixel_options=choice), expected)


def test_a_damaged_pillow_image_is_named():
    data = encoded(Image.fromarray((RAMP * 255).astype(np.uint8)), "BMP")
    with pytest.raises(UnreadableImageError, match="that image: it is damaged"):
        seen(Image.open(io.BytesIO(data[:-200])), PixelOptions())


def test_heic_is_upright_or_names_its_extra(monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    exif, stream = Image.Exif(), io.BytesIO()
    exif[274] = 6
    turned = pillow_heif.from_pillow(Image.fromarray(np.rot90(PICTURE)))
    turned.save(stream, quality=95, chroma=444, exif=exif.tobytes())
    assert abs(seen(stream.getvalue(), PixelOptions()) - PICTURE).mean() < 4
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImageError, match=r"that image: HEIC needs .*vit_jax\[heic]"):
        seen(stream.getvalue(), PixelOptions())


def test_a_very_long_png_is_predicted():
    model = model_of(tiny_vit(num_layers=1), Preprocessing(levels=(0, 4095)))
    long = encoded(Image.new("RGB", (2_000_000, 4), (9, 99, 199)), "PNG")
    deep = encoded(Image.new("I;16", (1_100_000, 1), 4095), "PNG")
    small = [Image.new("RGB", (4, 4), colour) for colour in ((9, 99, 199), "white")]
    assert model.predict([long, deep]) == model.predict(small)


@pytest.mark.slow
def test_a_very_long_png_is_trained_on(command, tmp_path):
    data = colour_folders(tmp_path / "data" / "train", 4).parent
    colour_folders(data / "test", 1, seed=1)
    for split, red in (("train", 220), ("test", 210)):
        Image.new("RGB", (2_000_000, 4), (red, 20, 20)).save(data / split / "red" / "long.png")
    outcome = command(*TINY_RUN, f"--config.dataset={data}", f"--workdir={tmp_path}/run")
    assert outcome.status == 0, outcome.err
    assert "long.png" not in outcome.err and read_results(tmp_path / "run")["examples"] == 4


@pytest.mark.slow
def test_the_choice_stays_with_the_weights(command, tmp_path):
    rng, data, run = np.random.default_rng(0), tmp_path / "data", tmp_path / "run"
    for name, stroke in {"across": STROKE, "down": STROKE.T}.items():
        (data / name).mkdir(parents=True)
        for index in range(10):
            (data / name / f"{index}a.png").write_bytes(drawing(index, stroke=stroke))
            values = np.where(stroke, 0, 3900) + rng.integers(190, size=stroke.shape)
            (data / name / f"{index}b.tif").write_bytes(stored(values.astype(np.uint16)))
    flags = [f"--config.dataset={data}", f"--workdir={run}", "--config.total_steps=40"]
    assert command(*TINY_RUN, *flags).status == 0
    model, source = vit_jax.load(run), [f"--model={run}", "--precision=float32", "--json"]
    assert model.preprocessing.pixel_options == PixelOptions(255, (0, 4089))
    scores = command("eval", *source, f"--dataset={data}").json()
    assert (scores["top1"], scores["loss"]) == (1, pytest.approx(read_results(run)["loss"], 1e-4))
    results = map(json.loads, command("predict", *source, data).out.splitlines())
    assert [x["predictions"][0]["label"] for x in results] == ["across"] * 20 + ["down"] * 20
    model.export(tmp_path / "model.npz", "npz")
    assert vit_jax.load(tmp_path / "model.npz").preprocessing == model.preprocessing


@pytest.mark.slow
def test_training_names_what_the_survey_did_not_see(command, tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_range_survey, "_IMAGES_PER_SPLIT", 0)
    data = colour_folders(tmp_path / "data" / "train", 4).parent
    colour_folders(data / "test", 1)
    (data / "train/red/drawn.png").write_bytes(drawing(0))
    (data / "train/red/deep.tif").write_bytes(stored((RAMP * 4095).astype(np.uint16)))
    (data / "test/red/float.tif").write_bytes(stored((RAMP * 99).astype(np.float32)))
    log = command(*TINY_RUN, f"--config.dataset={data}", f"--workdir={tmp_path}/run").err
    assert all(name in log for name in ("drawn.png", "deep.tif", "float.tif"))
    assert read_results(tmp_path / "run")["skipped"] == 1
