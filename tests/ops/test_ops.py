import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from PIL import Image

from vit_jax.errors import UserError
from vit_jax.ops import attention, convolution, hardware
from vit_jax.ops.activations import gelu, relu
from vit_jax.ops.cpu import winograd
from vit_jax.ops.matmul import affine, contract, wide_sums
from vit_jax.ops.norm import layer_norm
from vit_jax.ops.positions import sincos_table
from vit_jax.ops.resize import crop_and_resize, resize

pytestmark = pytest.mark.optimised

TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-6}


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def assert_same_with_gradients(ours, plain, inputs, tolerance=1e-5):
    """Compares outputs and all gradients, relative to each array's largest value."""

    def run(function, *inputs):
        output, backward = jax.vjp(function, *inputs)
        # With no derivative wanted, some functions take another path.
        return function(*inputs), output, *backward(normal(output.shape)[0])

    results = (jax.jit(run, static_argnums=0)(function, *inputs) for function in (ours, plain))
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, 0, tolerance * abs(expected).max())


@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="Only a CPU's sums are widened")
def test_wide_sums_round_once_and_leave_other_products_alone():
    a, b = normal((16, 3072), (3072, 16))
    before = contract("ni,io->no", a, b, "float32")
    with wide_sums("float32"):
        wide = contract("ni,io->no", a, b, "float32")
    np.testing.assert_array_equal(wide, np.float32(np.float64(a) @ b), strict=True)
    np.testing.assert_array_equal(contract("ni,io->no", a, b, "float32"), before)
    assert (wide != before).any()


def lax_conv(x, kernel, stride, padding):
    padding = padding if isinstance(padding, str) else [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        stride,
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [
        ((4, 2), (4, 2), 0),
        ((7, 7), (4, 4), 3),
        ((3, 3), (2, 2), "SAME"),
        ((1, 1), (2, 2), "SAME"),
    ],
)
def test_convolution(monkeypatch, platform, window, stride, padding):
    monkeypatch.setattr(hardware, "platform", lambda: platform)
    assert_same_with_gradients(
        lambda x, kernel: convolution.convolve(x, kernel, stride, padding, "float32"),
        lambda x, kernel: lax_conv(x, kernel, stride, padding),
        normal((2, 14, 11, 3), (*window, 3, 5)),
    )


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("grid", "precision"),
    [((11, 7), "float32"), ((8, 3), "float32"), ((1, 1), "float32"), ((8, 3), "bfloat16")],
)
def test_depthwise_convolution(monkeypatch, platform, grid, precision):
    monkeypatch.setattr(hardware, "platform", lambda: platform)
    assert_same_with_gradients(
        lambda x, kernel, bias: convolution.depthwise_3x3(x, kernel, precision, bias),
        lambda x, kernel, bias: lax_conv(x, kernel, (1, 1), 1) + bias,
        normal((3, *grid, 6), (3, 3, 1, 6), (6,)),
        TOLERANCES[precision],
    )


@pytest.mark.parametrize("precision", TOLERANCES)
def test_affine(precision):
    assert_same_with_gradients(
        lambda x, kernel, bias: affine(x, kernel, bias, precision),
        lambda x, kernel, bias: x @ kernel + bias,
        normal((2, 5, 12), (12, 7), (7,)),
        TOLERANCES[precision],
    )


@pytest.mark.parametrize("form", ["tanh", "exact"])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_gelu(form, precision):
    assert_same_with_gradients(
        lambda x: gelu(x, form, precision),
        lambda x: jax.nn.gelu(x, approximate=form == "tanh"),
        [np.linspace(-8, 8, 401, dtype=np.float32)],
        TOLERANCES[precision],
    )


def test_layer_norm():
    assert_same_with_gradients(
        lambda x, scale, bias: layer_norm(x, scale, bias, 0.1),
        lambda x, scale, bias: jax.nn.standardize(x, epsilon=0.1) * scale + bias,
        normal((2, 5, 12), (12,), (12,)),
    )


def test_bfloat16_products_round_their_operands_in_both_passes():
    spec, inputs = "bhqd,bhkd->bhqk", normal((2, 3, 4, 16), (2, 3, 5, 16))

    def ours(a, b):
        return contract(spec, a, b, "bfloat16")

    assert_same_with_gradients(ours, lambda a, b: jnp.einsum(spec, a, b), inputs, 2**-6)
    program = jax.jit(jax.value_and_grad(lambda a, b: ours(a, b).sum(), (0, 1))).lower(*inputs)
    products = re.findall(
        r"dot_general.*: \(tensor<.*x(\w+)>, tensor<.*x(\w+)>\)", program.as_text()
    )
    assert products == [("bf16", "bf16")] * 3


@pytest.mark.parametrize(("queries", "keys"), [(197, 197), (50, 49), (1, 50)])
def test_cudnn_gets_even_lengths_and_the_padding_changes_nothing(monkeypatch, queries, keys):
    inputs = normal((2, queries, 2, 8), (2, keys, 2, 8), (2, keys, 2, 8))
    library, calls = jax.nn.dot_product_attention, []

    def ours(*inputs):
        return attention.attention(*inputs, "float32")

    assert_same_with_gradients(ours, library, inputs)
    assert_same_with_gradients(
        lambda *inputs: attention.padded_attention(*inputs, implementation="xla"), ours, inputs
    )

    def spy(query, key, value, implementation, **options):
        calls.append((implementation, str(query.dtype), query.shape[1] % 2, key.shape[1] % 2))
        return library(query, key, value, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    monkeypatch.setattr(hardware, "is_ampere_or_newer", lambda: True)
    assert jax.eval_shape(lambda: attention.attention(*inputs, "bfloat16")).shape[1] == queries
    assert calls == [("cudnn", "bfloat16", 0, 0)]


@pytest.mark.parametrize("tokens", [49, 50, 64, 197, 577])
def test_cudnn_on_a_gpu_matches_plain_attention(tokens):
    if not hardware.is_ampere_or_newer():
        pytest.skip("There is no NVIDIA GPU with cuDNN attention")
    assert_same_with_gradients(
        lambda *inputs: attention.attention(*inputs, "bfloat16"),
        lambda *inputs: attention.attention(*inputs, "float32"),
        normal(*[(2, tokens, 3, 64)] * 3),
        TOLERANCES["bfloat16"],
    )


def test_cudnn_is_chosen_only_where_it_applies(monkeypatch):
    assert attention.kernel_name(64, "bfloat16") == "xla"
    monkeypatch.setattr(hardware, "is_ampere_or_newer", lambda: True)
    assert attention.kernel_name(80, "bfloat16") == "cudnn"
    assert attention.kernel_name(64, "float32") == "xla"
    assert attention.kernel_name(5, "bfloat16") == "xla"
    assert attention.kernel_name(64, "bfloat16", drops_weights=True) == "xla"


@pytest.mark.parametrize(
    ("platform", "flags", "capability", "expected"),
    [
        ("cpu", {"avx2"}, None, "float32"),
        ("cpu", {"avx512_bf16"}, None, "bfloat16"),
        ("gpu", set(), "7.0", "float32"),
        ("gpu", set(), "10.0", "bfloat16"),
        ("tpu", set(), None, "bfloat16"),
    ],
)
def test_automatic_precision(monkeypatch, platform, flags, capability, expected):
    device = type("Device", (), {"compute_capability": capability})
    monkeypatch.setattr(hardware, "platform", lambda: platform)
    monkeypatch.setattr(hardware, "_cpu_flags", lambda: flags)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert hardware.resolve_precision("auto") == expected
    with pytest.raises(UserError, match="float16"):
        hardware.resolve_precision("float16")


def test_relu_and_a_narrowing_product_have_the_plain_gradients():
    inputs = normal((2, 5, 16), (16, 4), (4,))
    assert_same_with_gradients(
        lambda x, kernel, bias: relu(affine(x, kernel, bias, "float32")),
        lambda x, kernel, bias: jax.nn.relu(x @ kernel + bias),
        inputs,
    )


@pytest.mark.parametrize("flags", [{"avx2"}, {"avx2", "avx512f"}, set()])
def test_xla_accepts_the_options_for_each_cpu_and_gives_the_same_result(monkeypatch, flags):
    monkeypatch.setattr(hardware, "_cpu_flags", lambda: flags)
    a, b = normal((64, 96), (96, 80))
    program = jax.jit(lambda a, b: contract("ij,jk->ik", a, b, "float32")).lower(a, b)
    result = program.compile(hardware.compiler_options("float32"))(a, b)
    np.testing.assert_allclose(result, a @ b, atol=1e-4)
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    assert hardware.compiler_options("float32") == {}


def test_corner_aligned_resize_is_scipys_without_its_zero_edge():
    (x,) = normal((1, 14, 28, 2))
    expected = scipy.ndimage.zoom(x, (1, 24 / 14, 48 / 28, 1), order=1, mode="nearest")
    np.testing.assert_allclose(resize(x, (24, 48), "bilinear_corners"), expected, 0, 1e-5)


@pytest.mark.parametrize("rule", ["bilinear", "bicubic"])
def test_device_crop_is_pillows(rule):
    pixels = np.random.default_rng(0).integers(256, size=(20, 32, 3), dtype=np.uint8)
    box = (2.5, 1.25, 30, 20)
    expected = Image.fromarray(pixels).resize((70, 48), Image.Resampling[rule.upper()], box)
    actual = crop_and_resize(pixels[None], np.array([box], np.float32), (48, 70), rule)[0]
    difference = abs(actual - np.asarray(expected))
    assert difference.max() <= 1
    assert difference.mean() < 0.01


def test_sincos_table():
    table = sincos_table((2, 3), 8)[0]
    x, y = np.array([2, 2e-4]), np.array([1, 1e-4])
    np.testing.assert_allclose(table[5], np.r_[np.sin(x), np.cos(x), np.sin(y), np.cos(y)], 1e-6)


@pytest.mark.parametrize("values", [10**6, 100, 1])
def test_winograd_gives_the_same_in_any_number_of_bands(monkeypatch, values):
    monkeypatch.setattr(winograd, "_BAND_VALUES", values)
    x, kernel, cotangent = normal((2, 19, 10, 8), (3, 3, 8, 5), (2, 19, 10, 5))
    plain = functools.partial(
        jax.lax.conv_general_dilated,
        x,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    expected, backward = jax.vjp(plain, kernel)
    ours = jax.jit(lambda x: (winograd.convolve(x, kernel), winograd.kernel_gradient(x, cotangent)))
    for found, wanted in zip(ours(x), (expected, *backward(cotangent)), strict=True):
        np.testing.assert_allclose(found, wanted, 0, 1e-5 * abs(wanted).max())
