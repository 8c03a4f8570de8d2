"""Against what timm and transformers saved and computed, with neither of them installed."""

import numpy as np
import pytest

import vit_jax
from tests.write_peer_fixtures import CASES, FOLDER, RESNET_WIDTH, TIMM_LABELS, images_of

# The two forms of GELU are only about 1e-4 apart in the logits of models this shallow.
TOLERANCE = 2e-5
LABELS = {case: TIMM_LABELS for case in CASES if case.startswith("timm")}
LABELS |= {"transformers_vit": ("no", "yes")}


def opened(case, **fields):
    """The model, its inputs and the peer's outputs."""
    if "resnet" in case:  # timm's files can't state a width.
        fields |= {"width": RESNET_WIDTH, "inner_width": RESNET_WIDTH}
    outputs = dict(np.load(FOLDER / case / "outputs.npz"))
    return vit_jax.load(FOLDER / case, **fields), images_of(*outputs.pop("size")), outputs


@pytest.mark.parametrize("case", CASES)
def test_logits_and_labels(case):
    model, images, theirs = opened(case)
    np.testing.assert_allclose(model(images), theirs["logits"], 0, TOLERANCE)
    assert model.labels == LABELS.get(case)


def test_feature_maps():
    model, images, theirs = opened("timm_pvt_v2")
    for stage, ours in zip(range(4), model.features(images), strict=True):
        np.testing.assert_allclose(ours, theirs[f"map{stage}"], 0, TOLERANCE)


def test_the_other_gelu_would_be_noticed():
    model, images, theirs = opened("timm_vit", gelu="tanh")
    assert abs(model(images) - theirs["logits"]).max() > 3 * TOLERANCE
