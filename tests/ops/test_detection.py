"""Boxes, NMS, RoIAlign, assignment and matching, beside torchvision and scipy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from vit_jax.ops import convolution
from vit_jax.ops.detection import assignment, boxes
from vit_jax.ops.detection.nms import nms
from vit_jax.ops.detection.roi_align import crop_bitmaps, pyramid_level, roi_align

seeds = st.integers(0, 2**31)
STRIDES = (4, 8)
suppress = jax.jit(nms, static_argnums=3)
match = jax.jit(assignment.match)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason="`make reference` installs torch and torchvision")


@pytest.fixture(scope="module")
def peer(torch):
    return pytest.importorskip("torchvision.ops")


def random_boxes(rng, *shape, span=100.0, sides=(1, 100)):
    corners = rng.uniform(-0.1 * span, span, (*shape, 2))
    sizes = np.exp(rng.uniform(*np.log(sides), (*shape, 2)))
    return np.concatenate([corners, corners + sizes], axis=-1).astype(np.float32)


@given(seeds, st.floats(0.05, 0.95), st.floats(0, 1))
@example(0, 0.5, 0.0)
def test_nms_is_torchvisions(torch, peer, seed, threshold, share):
    rng = np.random.default_rng(seed)
    found, scores = random_boxes(rng, 3, 20, span=20, sides=(10, 30)), rng.random((3, 20), "f")
    present = rng.random((3, 20)) < share
    kept, best, groups = suppress(found, np.where(present, scores, -np.inf), threshold, 25)
    inputs = (found[present], scores[present], present.nonzero()[0])
    order = peer.batched_nms(*map(torch.tensor, inputs), threshold).numpy()[:25]
    for ours, theirs in zip((kept, best, groups), inputs, strict=True):
        np.testing.assert_array_equal(ours[: len(order)], theirs[order])
    assert (groups[len(order) :] == -1).all()


def test_nms_keeps_a_box_that_is_exactly_at_the_threshold():
    found, scores = (
        np.float32([[[0, 0, 4, 4], [0, 0, 4, 2], [0, 0, 4, 3]]]),
        np.float32([[3, 2, 1]]),
    )
    assert suppress(found, scores, 0.5, 3)[1].tolist() == [3, 2, 0]


def test_empty_inputs():
    assert nms(jnp.zeros((2, 0, 4)), jnp.zeros((2, 0)), 0.5, 2)[2].tolist() == [-1, -1]
    assert roi_align([jnp.ones((2, 4, 4, 3))], [4], jnp.zeros((2, 0, 4)), 7).shape == (
        2,
        0,
        7,
        7,
        3,
    )
    assert assignment.match(jnp.zeros((0, 5)), jnp.zeros(0, bool)).shape == (0,)


@jax.jit
def crops_and_gradient(maps, regions, wanted, cotangent):
    crops, back = jax.vjp(lambda maps: roi_align(maps, STRIDES, regions, 3, wanted), maps)
    return crops, back(cotangent)[0]


@given(seeds, st.floats(0.3, 1))
@example(0, 0.0)
def test_roi_align_and_its_gradient_are_torchvisions(torch, peer, seed, share):
    rng = np.random.default_rng(seed)
    maps = [rng.normal(size=(2, 108 // n, 170 // n, 2)).astype("f") for n in STRIDES]
    regions, wanted = random_boxes(rng, 2, 12, sides=(0.3, 600)), rng.random((2, 12)) < share
    regions[0, 0, 2] = regions[0, 0, 0]
    cotangent = rng.normal(size=(2, 12, 3, 3, 2)).astype("f")
    crops, gradients = crops_and_gradient(maps, regions, wanted, cotangent)

    levels, expected = np.asarray(pyramid_level(regions, 2)), 0
    for level, (x, stride) in enumerate(zip(maps, STRIDES, strict=True)):
        x = torch.tensor(x, requires_grad=True)
        theirs = peer.roi_align(
            x.permute(0, 3, 1, 2), [*torch.tensor(regions)], 3, 1 / stride, aligned=True
        )
        theirs = theirs.permute(0, 2, 3, 1).reshape(crops.shape)
        theirs = theirs * torch.tensor(wanted & (levels == level))[..., None, None, None]
        theirs.backward(torch.tensor(cotangent))
        np.testing.assert_allclose(gradients[level], x.grad, atol=2e-5)
        expected += theirs.detach().numpy()
    np.testing.assert_allclose(crops, expected, atol=2e-5)


def test_mask_targets_are_roi_align_of_the_bitmaps(torch, peer):
    rng = np.random.default_rng(0)
    bitmaps, which = rng.random((3, 40, 64)) < 0.5, rng.integers(3, size=30)
    regions = random_boxes(rng, 30, span=40)
    ours = jax.jit(crop_bitmaps, static_argnums=3)(np.packbits(bitmaps, -1), which, regions, 6)
    rois = torch.tensor(np.column_stack([which, regions])).float()
    theirs = peer.roi_align(torch.tensor(bitmaps[:, None]).float(), rois, 6, aligned=True)
    np.testing.assert_allclose(ours, theirs[:, 0], atol=2e-5)


@given(seeds, st.floats(0, 1), st.booleans())
@example(0, 0.0, False)
@example(0, 1.0, True)
def test_matching_is_as_cheap_as_scipys(seed, share, ties):
    rng = np.random.default_rng(seed)
    costs, real = rng.normal(size=(7, 8)).round(0 if ties else 6).astype("f"), rng.random(7) < share
    ours = np.asarray(match(costs, real))
    best = costs[real][linear_sum_assignment(costs[real])].sum()
    assert costs[real, ours[real]].sum() == pytest.approx(best, abs=1e-5)
    assert len(set(ours[real])) == real.sum()
    assert (ours[~real] == -1).all()


def test_padding_adds_few_iterations_to_the_matching(monkeypatch):
    loop, iterations = jax.lax.while_loop, []

    def counting(condition, body, state):
        return loop(
            condition,
            lambda x: (jax.debug.callback(lambda: iterations.append(1)), body(x))[1],
            state,
        )

    monkeypatch.setattr(jax.lax, "while_loop", counting)
    costs, real = np.random.default_rng(0).random((93, 100), "f"), np.arange(93) < 7
    matches = np.asarray(assignment.match(costs, real))
    jax.effects_barrier()
    np.testing.assert_array_equal(matches[:7], linear_sum_assignment(costs[:7])[1])
    assert 93 <= len(iterations) < 300  # With rows of zeros it takes over 4,000.


def test_overlaps_are_torchvisions(torch, peer):
    a, b = random_boxes(np.random.default_rng(0), 2, 30, span=30)
    pair = torch.tensor(a), torch.tensor(b)
    np.testing.assert_allclose(jax.jit(boxes.iou)(a[:, None], b), peer.box_iou(*pair), atol=1e-6)
    ours = jax.jit(boxes.generalised_iou)(a[:, None], b)
    np.testing.assert_allclose(ours, peer.generalized_box_iou(*pair), atol=1e-6)


def test_decoding_undoes_encoding_and_clips():
    anchors, targets = random_boxes(np.random.default_rng(0), 2, 50, sides=(4, 100))
    scales, size = (0.1, 0.1, 0.2, 0.2), np.array([90, 120])
    again = jax.jit(lambda a, b: boxes.decode(a, boxes.encode(a, b, scales), size, scales))
    np.testing.assert_allclose(again(anchors, targets), targets.clip(0, [120, 90] * 2), atol=1e-3)


def test_assignment_by_hand():
    strips = [(0, 10), (0, 22), (0, 40), (100, 140), (90, 130), (200, 210), (0, 10)]
    candidates = np.float32([[x1, 0, x2, 1] for x1, x2 in strips])
    objects, present = np.float32([[0, 0, 10, 1], [110, 0, 120, 1], [0] * 4]), np.arange(7) < 6
    assign = jax.jit(functools.partial(assignment.assign, low=0.4, high=0.5, least=0))
    real = np.array([True, True, False])
    assert assign(candidates, present, objects, real).tolist() == [0, -2, -1, 1, 1, -1, -3]
    assert assign(candidates, present, objects, real & False).tolist() == [-1] * 6 + [-3]


@pytest.mark.parametrize(
    ("objects", "background", "drawn"), [(9, 20, (2, 6)), (1, 20, (1, 7)), (9, 3, (2, 3))]
)
def test_sampling_is_fair_and_keeps_its_limits(objects, background, drawn):
    assigned = np.full(40, assignment.BETWEEN)
    assigned[:objects], assigned[10 : 10 + background] = 0, assignment.BACKGROUND
    draw = jax.vmap(lambda key: assignment.sample(key, jnp.asarray(assigned), 8, 2))
    places, kinds = map(np.asarray, jax.jit(draw)(jax.random.split(jax.random.key(0), 600)))
    assert (kinds == [0] * drawn[0] + [-1] * drawn[1] + [-3] * (8 - sum(drawn))).all()
    shares = np.bincount(places[kinds > -3], minlength=40) / 600
    np.testing.assert_allclose(shares[:objects], drawn[0] / objects, atol=0.07)
    np.testing.assert_allclose(shares[10 : 10 + background], drawn[1] / background, atol=0.07)


@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [
        ((2, 21, 26, 128), (3, 3, 128, 130), 1),  # Winograd's.
        ((2, 5, 6, 3), (3, 3, 3, 4), 1),
        ((2, 9, 8, 3), (7, 7, 3, 4), 2),
        ((2, 5, 6, 3), (1, 1, 3, 4), 2),
        ((2, 5, 6, 6), (3, 3, 2, 12), 2),
    ],
)
def test_padded_convolutions_and_their_gradients_are_xlas(shape, kernel, stride):
    rng, margin = np.random.default_rng(0), [(kernel[0] // 2,) * 2] * 2
    x, weights = (rng.normal(size=size).astype("f") for size in (shape, kernel))

    def with_gradients(convolve):
        y, back = jax.vjp(convolve, x, weights)
        return y, *back(jnp.sin(jnp.arange(y.size)).reshape(y.shape))

    ours = functools.partial(convolution.convolve_padded, stride=stride, precision="float32")
    theirs = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding=margin,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=shape[-1] // kernel[2],
    )
    for a, b in zip(
        *jax.jit(lambda: (with_gradients(ours), with_gradients(theirs)))(), strict=True
    ):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())
