"""Tiny detectors learn from scratch, and are scored on scenes that they have not seen."""

import pytest

from tests.samples import flags_of, read_results
from tests.scenes import coco_folder, edit_json, tiny_run

pytestmark = pytest.mark.slow

# An untrained model scores under 0.05, and one that finds the boxes but not their classes 0.4.
LEAST_AP50 = 0.6
# With AdamW, RetinaNet's narrow towers take several times as many steps to tell the classes apart.
COMMON = {"optimizer": "muon", "grad_norm_clip": 1, "decay_type": "cosine", "decay_epochs": ""}
COMMON |= {"warmup_steps": 20, "checkpoint_every": 0, "progress_every": 0}
COMMON |= {"pp__crop": 64, "pp__min_scale": 1, "model__hidden_size": 32, "backbone_lr_scale": 1}
RUNS = {
    "retinanet": flags_of(
        total_steps=300, base_lr=0.005, head__fpn_channels=16, head__head_channels=16
    ),
    "mask_rcnn": flags_of(total_steps=250, base_lr=0.01, head__box_head_width=32),
    "detr": flags_of(
        total_steps=1200,
        base_lr=0.004,
        batch=8,
        head__width=32,
        head__ffn_width=64,
        head__dropout=0,
    ),
}


def with_triangles_for_masks(contents):
    """Each has two fifths of its box, so a mask that fills the box is a miss."""
    for annotation in contents["annotations"]:
        x, y, w, h = annotation["bbox"]
        annotation["segmentation"] = [[x, y + h, x + w, y + h, x + w / 2, y + h / 5]]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = coco_folder(tmp_path_factory.mktemp("scenes"), [(64, 64)] * 96, (1, 2) * 48)
    for split in ("train2017", "val2017"):
        edit_json(root, with_triangles_for_masks, split)
    return root


@pytest.mark.parametrize("head", RUNS)
def test_a_detector_learns(command, scenes, tmp_path, head):
    flags = [*tiny_run(head, scenes), *flags_of(**COMMON), *RUNS[head]]
    outcome = command(*flags, f"--workdir={tmp_path}")
    assert outcome.status == 0, outcome.err
    results = read_results(tmp_path)
    assert results["examples"] == 96
    assert results["box_ap50"] > LEAST_AP50
    if head == "mask_rcnn":
        assert results["mask_ap50"] > LEAST_AP50
