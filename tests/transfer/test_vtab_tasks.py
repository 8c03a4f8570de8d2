"""VTAB's splits and label rules, beside the figures of its own code."""

import numpy as np
import pytest

from vit_jax.errors import UserError
from vit_jax.transfer.vtab_report import means, table
from vit_jax.transfer.vtab_tasks import TASKS, chosen_tasks


def label(task, value):
    return TASKS[task].label_of(value)


def at_depths(*depths):
    return np.float32([[1, 2, depth] for depth in depths]).reshape(-1, 3)


def above(depth):
    return np.nextafter(np.float32(depth), np.float32(99))


def test_clevr_counts_from_three_objects():
    counts = [label("clevr_count", {"pixel_coords": at_depths(*[9] * n)}) for n in (3, 4, 10)]
    assert counts == [0, 1, 7]


@pytest.mark.parametrize(("below", "threshold"), list(enumerate([8, 8.5, 9, 9.5, 10])))
def test_a_clevr_distance_on_a_threshold_is_in_the_nearer_class(below, threshold):
    assert label("clevr_dist", {"pixel_coords": at_depths(15, threshold, 12)}) == below
    assert label("clevr_dist", {"pixel_coords": at_depths(15, above(threshold))}) == below + 1


@pytest.mark.parametrize(
    ("types", "depths", "expected"),
    [
        ([0], [8], 0),
        ([0], [-1], 0),
        ([1], [above(8)], 1),
        ([2, 0], [20, 50], 1),
        ([2], [above(20)], 2),
        ([0], [2000], 2),
        ([3, 2], [1, 30], 2),  # A pedestrian is no vehicle.
        ([3, 7], [1, 30], 3),
        ([], [], 3),
    ],
)
def test_kitti_takes_the_nearest_vehicle(types, depths, expected):
    objects = {"type": np.array(types, np.int64), "location": at_depths(*depths)}
    assert label("kitti", objects) == expected


def test_dsprites_bins():
    assert [label("dsprites_loc", x) for x in range(32)] == np.repeat(range(16), 2).tolist()
    assert [label("dsprites_ori", x) for x in range(40)] == np.repeat(
        range(16), [3, 2] * 8
    ).tolist()


def test_the_other_labels_are_a_features_own():
    ruled = {"clevr_count", "clevr_dist", "kitti", "dsprites_loc", "dsprites_ori"}
    features = {name: task.feature for name, task in TASKS.items() if task.feature != "label"}
    assert features.keys() - ruled == {"smallnorb_azi", "smallnorb_ele"}
    assert (features["smallnorb_azi"], features["smallnorb_ele"]) == (
        "label_azimuth",
        "label_elevation",
    )
    for name in TASKS.keys() - ruled:
        last = TASKS[name].num_classes - 1
        assert (label(name, 0), label(name, last)) == (0, last)


OFFICIAL = {
    "caltech101": ("train[2754:2954]", "test"),
    "cifar": ("train[45000:45200]", "test"),
    "oxford_iiit_pet": ("train[2944:3144]", "test"),
    "svhn": ("train[65931:66131]", "test"),
    "eurosat": ("train[16200:16400]", "train[21600:]"),
    "resisc45": ("train[18900:19100]", "train[25200:]"),
    "clevr_count": ("train[63000:63200]", "validation"),
    "clevr_dist": ("train[63000:63200]", "validation"),
    "dsprites_loc": ("train[589824:590024]", "train[663552:]"),
    "dsprites_ori": ("train[589824:590024]", "train[663552:]"),
    "smallnorb_azi": ("test[:200]", "test[12150:]"),
    "smallnorb_ele": ("test[:200]", "test[12150:]"),
}


def test_the_slices_are_the_official_ones():
    for name, task in TASKS.items():
        validation, test = OFFICIAL.get(name, ("validation[:200]", "test"))
        sizes = {"train": 1020, "validation": 423}
        if task.cut:
            sizes[task.cut.split] = task.cut.official_size
        expected = ["train[:800]", validation, f"train[:800]+{validation}", test]
        assert list(task.slices(sizes).values()) == expected
        if "[" in test:
            start = int(test[test.index("[") + 1 : -2])
            assert task.cut.official_size - start == task.test_size


def names(text):
    return [task.name for task in chosen_tasks(text)]


def test_tasks_go_by_the_names_in_common_use():
    assert names("cifar") == names("CIFAR-100, cifar100,") == ["cifar"]
    assert names(
        "Flowers102,Pets,Camelyon,Retinopathy,Clevr-Dist,dSpr-Ori,KITTI-Dist,sNORB-Elev"
    ) == [
        *("oxford_flowers102", "oxford_iiit_pet", "patch_camelyon", "diabetic_retinopathy"),
        *("clevr_dist", "dsprites_ori", "kitti", "smallnorb_ele"),
    ]
    assert [len(names(x)) for x in ("natural", "specialized", "structured", "all")] == [7, 4, 8, 19]
    for mistake, message in (("cifar10", "Did you mean cifar?"), (" ,", "The tasks are")):
        with pytest.raises(UserError, match=message):
            names(mistake)


# ViT-L/16 from ImageNet-21k, in Table 9 of the ViT paper.
PAPER = [90.8, 84.1, 74.1, 99.3, 92.7, 61.0, 80.9, 82.5, 95.6, 85.2, 75.3]
PAPER += [70.3, 56.1, 41.9, 74.7, 64.9, 79.9, 30.5, 41.7]
SCORES = dict(zip(TASKS, np.divide(PAPER, 100).tolist(), strict=True))


def test_the_means_of_the_papers_scores():
    expected = {"natural": 0.833, "specialized": 0.8465, "structured": 0.575}
    expected |= {"mean_of_19_tasks": 0.7272, "mean_of_groups": 0.7514}
    assert means(SCORES) == pytest.approx(expected, abs=5e-4)
    lacking = means({name: score for name, score in SCORES.items() if name != "dtd"})
    assert [name for name, mean in lacking.items() if mean] == ["specialized", "structured"]


@pytest.mark.parametrize(
    ("count", "departures", "verdict"),
    [
        (19, [], "VTAB-1k score, the mean of 19 tasks: 72.71"),
        (19, ["test is short"], "All 19 tasks, but not on the official splits."),
        (18, [], "A partial suite: 18 of the 19 tasks."),
    ],
)
def test_only_the_whole_official_suite_is_called_the_score(count, departures, verdict):
    scores = dict([*SCORES.items()][:count])
    rest = {"group": "", "top1_std": None, "examples": 1, "selected": {}, "departures": departures}
    tasks = {name: {"top1": score, "doubts": [], **rest} for name, score in scores.items()}
    text = table({"complete": count == 19, "means": means(scores), "tasks": tasks, "failed": {}})
    assert text.endswith(verdict)
    assert ("VTAB" in text) == verdict.startswith("VTAB")
