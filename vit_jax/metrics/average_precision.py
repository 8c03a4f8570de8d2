"""Computes box and mask average precision (AP) with pycocotools, at the images' own size."""

import collections
import contextlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from vit_jax.data.dense import masks, results
from vit_jax.data.dense.source import Scenes
from vit_jax.errors import UserError
from vit_jax.io.files import replacing
from vit_jax.metrics.intervals import Resampler
from vit_jax.metrics.resampled_precision import ResampledPrecision
from vit_jax.metrics.scorer import Rows

Entry = dict[str, Any]

MOST_SCORED = 100  # Detections of one class in one image.

# Our name for each kind of result, with pycocotools', its key in an entry, and its file.
_KINDS = {
    "box": ("bbox", "bbox", "coco_boxes.json"),
    "mask": ("segm", "segmentation", "coco_masks.json"),
}
_STATISTICS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")


def score_names(*, with_masks: bool) -> tuple[str, ...]:
    """Returns the names of a detector's metrics."""
    return tuple(f"{kind}_{name}" for kind in [*_KINDS][: 1 + with_masks] for name in _STATISTICS)


def _is_crowded(truths: Sequence[Entry]) -> bool:
    """Returns whether COCO's limit on detections would keep a perfect model from an AP of 1."""
    counts = collections.Counter((x["image_id"], x["category_id"]) for x in truths)
    return max(counts.values(), default=0) > MOST_SCORED


class AveragePrecision:
    """The `Scorer` of a detector. Given a `folder`, it writes COCO's results files there.

    `categories` has the data's id for each of the model's classes, or None if the data lacks it.
    """

    def __init__(
        self,
        split: Scenes,
        categories: Sequence[int | None],
        *,
        with_masks: bool,
        folder: Path | None = None,
    ) -> None:
        self._split, self._categories, self._folder = split, categories, folder
        self._kinds = ("box", "mask") if with_masks else ("box",)
        self._found: list[tuple[int, list[Entry]]] = []
        self._evaluations: dict[str, COCOeval] = {}

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Keeps the detections of some rows of a batch."""
        names = [""] * len(self._categories)
        for row in rows:
            index, outputs = int(batch["index"][row]), {name: x[row] for name, x in scores.items()}
            size = self._split.scenes[index].size
            found = results.of_detector(outputs, batch["size"][row], size, names)
            known = [x for x in found if self._categories[x["index"]] is not None]
            self._found.append((index, [*map(self._entry, known)]))

    def totals(self) -> Any:
        """Returns each image's index in the split, with its detections."""
        return self._found

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """Returns COCO's metrics, leaving out any range of sizes that has no objects."""
        found = dict(sorted(image for host in totals for image in host))
        metrics: dict[str, float] = {}
        for kind in self._kinds:
            metrics |= self._evaluated(kind, found)
            if self._folder:
                self._write(kind, found, self._folder)
        return metrics

    def resampler(self) -> Resampler:
        """Returns what scores a resample of the images."""
        kinds = {kind: ResampledPrecision(x) for kind, x in self._evaluations.items()}

        def score(rows: np.ndarray) -> dict[str, float]:
            return {
                f"{kind}_{name}": value
                for kind, precision in kinds.items()
                for name, value in zip(_STATISTICS, precision(rows), strict=True)
                if value is not None
            }

        return Resampler(len(self._evaluations["box"].params.imgIds), score)

    def _entry(self, found: Entry) -> Entry:
        x1, y1, x2, y2 = found["box"]
        return {
            "category_id": self._categories[found["index"]],
            "score": found["score"],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "segmentation": found.get("mask"),
        }

    def _evaluated(self, kind: str, found: dict[int, list[Entry]]) -> dict[str, float]:
        truths, guesses = [], []
        for index, entries in found.items():
            scene = self._split.scenes[index]
            for annotation in scene.objects:
                shape = masks.rle_of(annotation, scene) if kind == "mask" else None
                truths.append(annotation | {"image_id": index, "segmentation": shape})
                if annotation.get("difficult"):  # pycocotools ignores an area that is in no range.
                    truths[-1] |= {"iscrowd": 0, "area": -1}
            for entry in entries:
                is_box, (_, _, width, height) = kind == "box", entry["bbox"]
                area = width * height if is_box else float(coco_mask.area(entry["segmentation"]))
                guesses.append(entry | {"image_id": index, "area": area})
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = COCOeval(
                *(self._indexed(x, found) for x in (truths, guesses)), _KINDS[kind][0]
            )
            evaluation.params.maxDets = [len(guesses) + 1 if _is_crowded(truths) else MOST_SCORED]
            evaluation.evaluate()
            evaluation.accumulate()
        self._evaluations[kind] = evaluation
        # Its axes are the IoU threshold, the recall, the class and the range of sizes.
        precision = evaluation.eval["precision"][..., 0]
        overall = precision[..., 0]
        parts = overall, overall[0], overall[5], *(precision[..., size] for size in (1, 2, 3))
        if (overall < 0).all():
            raise UserError(f"No readable image of {self._split.name} has an object to score.")
        figures = zip(_STATISTICS, (x[x >= 0] for x in parts), strict=True)
        return {f"{kind}_{name}": float(x.mean()) for name, x in figures if x.size}

    def _indexed(self, entries: list[Entry], images: dict[int, Any]) -> COCO:
        """Builds a `COCO` index. The ids are new, because it mistakes 0 and repeated ones."""
        coco, sizes = COCO(), {index: self._split.scenes[index].size for index in images}
        coco.dataset = {
            "images": [{"id": n, "height": x[0], "width": x[1]} for n, x in sizes.items()],
            "categories": [{"id": number} for number in self._split.category_ids],
            "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
        }
        coco.createIndex()
        return coco

    def _write(self, kind: str, found: dict[int, list[Entry]], folder: Path) -> None:
        _, key, name = _KINDS[kind]
        entries = [
            {"image_id": self._split.scenes[index].image_id}
            | {field: entry[field] for field in ("category_id", key, "score")}
            for index in found
            for entry in found[index]
        ]
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as scratch:
            scratch.write_text(json.dumps(entries) + "\n")
