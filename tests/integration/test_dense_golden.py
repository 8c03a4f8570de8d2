"""The dense models against the outputs of the authors' code."""

import functools
import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import vit_jax
from vit_jax.models.dense import Targets, detr, rpn
from vit_jax.ops.detection import boxes
from vit_jax.ops.detection.roi_align import pyramid_level, roi_align

pytestmark = pytest.mark.slow

COUNTS = ("candidates", "proposals", "max_detections", "rpn_samples")
DETECTORS = [
    *("retinanet_pvt", "retinanet_openmmlab", "retinanet_openmmlab_v2"),
    *("mask_rcnn_pvt_v2", "detr_pvt"),
]
OBJECTS = 8


@functools.cache
def opened(folder):
    settings = json.loads((folder / "case.json").read_text())
    overrides = {k: v for k, v in settings["changed"].items() if any(x in k for x in COUNTS)}
    overrides |= {"dropout": 0.0} if "dropout" in settings["changed"] else {}
    io, noise = dict(np.load(folder / "io.npz")), settings["largest_change_under_noise"]["arrays"]

    def check(name, ours):
        """Within three times what noise of 1e-6 did to the authors' own, or float32's rounding."""
        scale = np.abs(io[name]).max(initial=0)
        tolerance = max(3 * noise.get(name, 0), 2e-6 * scale)
        np.testing.assert_allclose(ours, io[name], atol=tolerance, rtol=0, err_msg=name)

    model = vit_jax.load(folder / "weights.pth", **overrides)
    return SimpleNamespace(model=model, io=io, check=check)


@pytest.fixture
def golden(reference):
    return lambda name: opened(reference / "golden" / name)


def run(case, function):
    """Compiles a function of the bound module and the images."""
    apply = functools.partial(case.model.module.apply, method=function)
    return jax.jit(apply)(case.model.variables, case.io["image"])


def targets_of(io, prefix=""):
    def stacked(name, fill):
        arrays = [io[f"{prefix * (name != 'masks')}gt_{name}_{n}"] for n in (0, 1)]
        spare = [[(0, OBJECTS - len(x))] + [(0, 0)] * (x.ndim - 1) for x in arrays]
        return np.stack(
            [np.pad(x, y, constant_values=fill) for x, y in zip(arrays, spare, strict=True)]
        )

    masks = np.packbits(stacked("masks", 0), axis=-1) if "gt_masks_0" in io else None
    return Targets(
        io["image_sizes"], np.ones(2, bool), stacked("labels", -1), stacked("boxes", 0), masks
    )


def loss_function(case):
    """From targets to the batch's terms, the stored gradient and the statistics afterwards."""

    def total(params, targets):
        terms, changed = case.model.module.apply(
            case.model.variables | {"params": params},
            case.io["image"],
            targets,
            train=True,
            method="losses",
            rngs={"dropout": jax.random.key(0)},
            mutable=["batch_stats"],
        )
        terms = {name: x.mean() for name, x in terms.items()}
        return sum(terms.values()), (terms, changed)

    @jax.jit
    def losses(params, targets):
        gradient, (terms, changed) = jax.grad(total, has_aux=True)(params, targets)
        return terms, gradient["backbone"]["stage1_embedding_norm"]["scale"], changed

    return functools.partial(losses, case.model.variables["params"])


def check_losses(case, names):
    losses, targets = loss_function(case), targets_of(case.io)
    terms, gradient, _ = losses(targets)
    case.check("grad_patch_norm_scale", gradient)
    everywhere = targets._replace(sizes=np.array([[128, 192]] * 2, targets.sizes.dtype))
    runs = {"": terms, "empty_": losses(targets_of(case.io, "empty_"))[0]}
    runs["all_anchors_"] = losses(everywhere)[0]
    checked = 0
    for prefix, terms in runs.items():
        for ours, theirs in names.items():
            if prefix + theirs in case.io:
                layers = [terms[name] for name in sorted(terms) if name.startswith(ours)]
                case.check(prefix + theirs, np.squeeze(layers))
                checked += 1
    assert checked == sum("loss" in name for name in case.io)


@pytest.mark.parametrize("name", DETECTORS)
def test_features_and_detections(golden, name):
    case = golden(name)
    assert case.model.labels == tuple(f"class{n}" for n in range(5))
    for stage, ours in enumerate(case.model.features(case.io["image"]), 1):
        if stage == 4 or f"backbone_{stage}" in case.io:
            case.check(f"backbone_{stage}", ours)
    for n, found in enumerate(case.model.detect(case.io["image"], case.io["image_sizes"])):
        np.testing.assert_array_equal(found["labels"], case.io[f"det_labels_{n}"])
        case.check(f"det_boxes_{n}", found["boxes"])
        case.check(f"det_scores_{n}", found["scores"])
        if name.startswith("mask_rcnn"):
            case.check(f"mask_probs_{n}", found["mask_probabilities"])
            sure = ~case.io[f"masks_unsure_{n}"]
            np.testing.assert_array_equal(found["masks"][sure], case.io[f"masks_{n}"][sure])


def test_semantic_fpn(golden):
    case = golden("semantic_fpn_pvt")
    labels = np.where(case.io["labels"] == 255, -1, case.io["labels"].astype(int))
    targets = Targets(case.io["image_sizes"], np.ones(2, bool), labels)
    case.check("logits", case.model(case.io["image"]))
    coarse, terms = run(
        case, lambda m, x: (m.coarse_logits(x, train=False), m.losses(x, targets, train=False))
    )
    case.check("head_logits", coarse)
    case.check("loss_eval", terms["pixels"].mean())

    apply = functools.partial(
        case.model.module.apply, method="coarse_logits", mutable=True, train=True
    )
    case.check("head_logits_train", jax.jit(apply)(case.model.variables, case.io["image"])[0])
    terms, gradient, changed = loss_function(case)(targets)
    case.check("loss_train", terms["pixels"])
    case.check("grad_patch_norm_scale", gradient)
    for name, ours in changed["batch_stats"]["head"]["level3_unit0_norm"].items():
        case.check(f"bn_{name}_after", ours)


def test_retinanet(golden):
    case = golden("retinanet_pvt")
    pyramid, (logits, deltas) = run(
        case, lambda m, x: (m.pyramid(x, train=False), m(x, train=False))
    )
    for name, levels in {"fpn": pyramid, "cls": logits, "box": deltas}.items():
        for level, ours in enumerate(levels, 3):
            case.check(f"{name}_p{level}", ours)
    assigned = jax.jit(case.model.module.assignments)(logits, targets_of(case.io))
    np.testing.assert_array_equal(assigned, case.io["anchor_assignment"])
    check_losses(case, {"classes": "loss_cls", "boxes": "loss_bbox"})


def test_mask_rcnn(golden):
    case = golden("mask_rcnn_pvt_v2")
    io = case.io

    def stages(module, images):
        pyramid, maps, moves = module(images, train=False)
        test, train = (
            rpn.propose(maps, moves, io["image_sizes"], *n) for n in ((30, 40), (50, 64))
        )
        probes = roi_align([x[:1] for x in pyramid[:4]], (4, 8, 16, 32), io["probe_boxes"][None], 7)
        return pyramid, maps, moves, test, train, module.classify(pyramid, test[0], test[2]), probes

    pyramid, maps, moves, test, train, (logits, deltas), probes = run(case, stages)
    for name, levels in {"fpn": pyramid, "rpn_cls": maps, "rpn_box": moves}.items():
        for level, ours in enumerate(levels, 2):
            case.check(f"{name}_p{level}", ours)
    for n in (0, 1):
        case.check(f"proposals_{n}", test[0][n])
        case.check(f"proposal_scores_{n}", test[1][n])
        case.check(f"train_proposals_{n}", train[0][n])
        case.check(f"roi_logits_{n}", logits[n])
        case.check(f"roi_deltas_{n}", deltas[n].reshape(40, -1))
    case.check("probe_features", probes[0])
    np.testing.assert_array_equal(pyramid_level(io["probe_boxes"], 4) + 2, io["probe_levels"])
    assigned = jax.jit(rpn.assignments)(maps, targets_of(io))
    np.testing.assert_array_equal(assigned, io["anchor_assignment"])
    names = {"objectness": "rpn_cls", "proposals": "rpn_bbox", "classes": "cls", "boxes": "bbox"}
    check_losses(case, {k: f"loss_{v}" for k, v in (names | {"masks": "mask"}).items()})


def test_detr(golden):
    case = golden("detr_pvt")
    sizes = case.io["image_sizes"]
    visible = detr.on_image(sizes, (128, 192), (4, 6))
    np.testing.assert_array_equal(~visible, case.io["padding_mask"])
    case.check("position_encoding", detr.sine_positions(visible, 32))
    logits, fractions = run(case, lambda module, images: module(images, sizes, train=False))
    case.check("logits", logits)
    case.check("boxes_cxcywh", fractions)
    case.check("boxes", boxes.from_centres(fractions) * boxes.extent(sizes)[:, None])
    matches = jax.jit(case.model.module.matches)(logits, fractions, targets_of(case.io))
    for n in (0, 1):
        theirs = case.io[f"matches_{n}"]
        np.testing.assert_array_equal(matches[:, n, : theirs.shape[1]], theirs)
    check_losses(case, {"classes": "loss_cls", "boxes": "loss_bbox", "giou": "loss_iou"})
