"""The 19 tasks of VTAB-1k (Zhai et al., arXiv 1910.04867): their splits and their labels."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from vit_jax.config import lists
from vit_jax.errors import UserError, suggestion

GROUPS = ("natural", "specialized", "structured")


def clevr_count(objects: Mapping[str, Any]) -> int:
    """Returns the number of objects in a scene less three, since scenes have 3 to 10."""
    return len(objects["pixel_coords"]) - 3


def clevr_distance(objects: Mapping[str, Any]) -> int:
    """Returns how many of the thresholds lie strictly below the nearest object's depth."""
    nearest = min(depth for _, _, depth in objects["pixel_coords"])
    return sum(bool(threshold < nearest) for threshold in (8, 8.5, 9, 9.5, 10))


def kitti_distance(objects: Mapping[str, Any]) -> int:
    """Returns 0 to 3 as the nearest vehicle is within 8 m, within 20 m, farther, or absent."""
    places = zip(objects["type"], objects["location"], strict=True)
    depths = [depth for kind, (_, _, depth) in places if kind < 3]
    return int(min(depths) > 8) + int(min(depths) > 20) if depths else 3


def dsprites_location(x_position: int) -> int:
    """Bins the 32 positions into 16 pairs."""
    return x_position // 2


def dsprites_orientation(orientation: int) -> int:
    """Bins the 40 angles into 16 classes, of three and two angles by turns."""
    return int(orientation // 2.5)


@dataclasses.dataclass(frozen=True)
class Cut:
    """A TFDS split that VTAB divides: validation starts at one percentage, and test at another."""

    split: str
    official_size: int
    validation: int
    test: int | None = None


@dataclasses.dataclass(frozen=True)
class VtabTask:
    """One task. Its name is that of its folder in the layout that users share.

    Attributes:
      tfds: the set, at VTAB's version.
      newer: a later version, where TFDS can no longer prepare VTAB's.
      aliases: other names in common use.
      feature, label_of: the label is this function of that feature.
      cut: where the set has no validation split of its own.
      test_split: unless `cut` gives it.
      crop, flip: whether random crops, and mirroring, leave the label as it is.
      manual: whether TFDS needs the files to be downloaded by hand.
    """

    name: str
    group: str
    tfds: str
    num_classes: int
    test_size: int
    aliases: str = ""
    cut: Cut | None = None
    test_split: str = "test"
    feature: str = "label"
    label_of: Callable[[Any], int] = int
    crop: bool = True
    flip: bool = True
    newer: str | None = None
    manual: bool = False

    @property
    def official_sizes(self) -> dict[str, int]:
        """The number of images in each split."""
        return {"train800": 800, "val200": 200, "train800val200": 1000, "test": self.test_size}

    def slices(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """Returns each split in TFDS's syntax, for a data set whose own splits have these sizes."""
        train_end, test = sizes["train"], self.test_split
        source, start, end = "validation", 0, sizes.get("validation", 0)
        if cut := self.cut:
            source, size = cut.split, sizes[cut.split]
            start, end = size * cut.validation // 100, size * (cut.test or 100) // 100
            train_end = start if source == "train" else train_end
            test = f"{source}[{end}:]" if cut.test else test
        train = f"train[:{min(800, train_end)}]"
        validation = f"{source}[{start or ''}:{min(start + 200, end)}]"
        both = f"{train}+{validation}"
        return {"train800": train, "val200": validation, "train800val200": both, "test": test}


_N, _SP, _ST = GROUPS
_CLEVR: dict[str, Any] = {"cut": Cut("train", 70_000, 90), "test_split": "validation"}
_CLEVR |= {"feature": "objects", "crop": False}
_DSPRITES: dict[str, Any] = {"cut": Cut("train", 737_280, 80, 90), "flip": False}
_NORB = Cut("test", 24_300, 0, 50)

# fmt: off
_TASKS = (
    VtabTask("caltech101", _N, "caltech101:3.*.*", 102, 6_084, "caltech", Cut("train", 3_060, 90)),
    VtabTask("cifar", _N, "cifar100:3.*.*", 100, 10_000, "cifar100", Cut("train", 50_000, 90)),
    VtabTask("dtd", _N, "dtd:3.*.*", 47, 1_880),
    VtabTask("oxford_flowers102", _N, "oxford_flowers102:2.*.*", 102, 6_149,
             "flowers flowers102 oxford_flowers"),
    VtabTask("oxford_iiit_pet", _N, "oxford_iiit_pet:3.*.*", 37, 3_669, "pets pet oxford_pets",
             Cut("train", 3_680, 80), newer="oxford_iiit_pet:4.*.*"),
    VtabTask("sun397", _N, "sun397/tfds:4.*.*", 397, 21_750, "sun"),
    VtabTask("svhn", _N, "svhn_cropped:3.*.*", 10, 26_032, "svhn_cropped",
             Cut("train", 73_257, 90)),
    VtabTask("patch_camelyon", _SP, "patch_camelyon:2.*.*", 2, 32_768, "camelyon pcam"),
    VtabTask("eurosat", _SP, "eurosat/rgb:2.*.*", 10, 5_400, "", Cut("train", 27_000, 60, 80)),
    VtabTask("resisc45", _SP, "resisc45:3.*.*", 45, 6_300, "resisc", Cut("train", 31_500, 60, 80),
             manual=True),
    VtabTask("diabetic_retinopathy", _SP, "diabetic_retinopathy_detection/btgraham-300:3.*.*", 5,
             42_670, "retinopathy diabetic_retinopathy_detection", manual=True),
    VtabTask("clevr_count", _ST, "clevr:3.*.*", 8, 15_000, "clevr_count_all",
             label_of=clevr_count, **_CLEVR),
    VtabTask("clevr_dist", _ST, "clevr:3.*.*", 6, 15_000,
             "clevr_distance clevr_closest_object_distance", label_of=clevr_distance, **_CLEVR),
    VtabTask("dmlab", _ST, "dmlab:2.0.1", 6, 22_735, crop=False),
    VtabTask("dsprites_loc", _ST, "dsprites:2.*.*", 16, 73_728,
             "dspr_loc dsprites_location dsprites_label_x_position",
             feature="label_x_position", label_of=dsprites_location, crop=False, **_DSPRITES),
    VtabTask("dsprites_ori", _ST, "dsprites:2.*.*", 16, 73_728,
             "dspr_ori dsprites_orientation dsprites_label_orientation",
             feature="label_orientation", label_of=dsprites_orientation, **_DSPRITES),
    VtabTask("kitti", _ST, "kitti:3.1.0", 4, 711,
             "kitti_dist kitti_distance kitti_closest_vehicle_distance",
             feature="objects", label_of=kitti_distance, crop=False, newer="kitti:3.*.*"),
    VtabTask("smallnorb_azi", _ST, "smallnorb:2.*.*", 18, 12_150,
             "snorb_azim smallnorb_azim smallnorb_azimuth smallnorb_label_azimuth", _NORB,
             feature="label_azimuth", flip=False),
    VtabTask("smallnorb_ele", _ST, "smallnorb:2.*.*", 9, 12_150,
             "snorb_elev smallnorb_elev smallnorb_elevation smallnorb_label_elevation", _NORB,
             feature="label_elevation"),
)
# fmt: on
TASKS = {task.name: task for task in _TASKS}


def find_task(name: str) -> VtabTask | None:
    """Returns the task with that name or alias, ignoring letter case and punctuation."""
    spellings = ((x, task) for task in _TASKS for x in (task.name, *task.aliases.split()))
    return next((task for x, task in spellings if _plain(x) == _plain(name)), None)


def chosen_tasks(text: str) -> list[VtabTask]:
    """Returns the tasks that the key `tasks` names, by task, by group or as `all`."""
    names: set[str] = set()
    for item in lists.items(text) or [text]:
        found = [x for x in _TASKS if _plain(item) in (x.group, "all") or x == find_task(item)]
        if not found:
            hint = suggestion(item, [*TASKS, *GROUPS]) or f" The tasks are {', '.join(TASKS)}."
            raise UserError(f"There is no VTAB task {item!r}.{hint}")
        names |= {task.name for task in found}
    return [task for task in _TASKS if task.name in names]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
