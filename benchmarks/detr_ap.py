"""Compares the box AP of one of transformers' DETRs, there and here, on a COCO folder in float32.

python -m benchmarks.detr_ap --dataset=coco/ --images=50

Both start from the image files, one at a time, and pycocotools scores both.
"""

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from absl import app, flags
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import vit_jax

_MODEL = flags.DEFINE_string("model", "facebook/detr-resnet-50", "A name on the hub, or a folder.")
_DATASET = flags.DEFINE_string("dataset", None, "It has annotations/ and SPLIT/.", required=True)
_SPLIT = flags.DEFINE_string("split", "val2017", "The split.")
_IMAGES = flags.DEFINE_integer("images", None, "Score only the first few.", lower_bound=1)

# Each detection's class name, its score, and its corners.
Detect = Callable[[Path], Iterator[tuple[str, float, list[float]]]]


def ours(name: str) -> Detect:
    """As `vit-jax predict` runs it."""
    model = vit_jax.load(name if Path(name).exists() else f"hf://{name}")

    def detect(path: Path) -> Iterator[tuple[str, float, list[float]]]:
        for found in model.predict([path], min_score=0)[0]["detections"]:
            yield found["label"], found["score"], found["box"]

    return detect


def theirs(name: str) -> Detect:
    """With the processor that resizes by Pillow."""
    import transformers

    model: Any = transformers.DetrForObjectDetection.from_pretrained(name).requires_grad_(False)
    processor: Any = transformers.DetrImageProcessorPil.from_pretrained(name)

    def detect(path: Path) -> Iterator[tuple[str, float, list[float]]]:
        image = Image.open(path).convert("RGB")
        outputs = model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        labels = [model.config.id2label[index] for index in found["labels"].tolist()]
        yield from zip(labels, found["scores"].tolist(), found["boxes"].tolist(), strict=True)

    return detect


def scores(detect: Detect, truth: COCO, folder: Path, ids: list[int]) -> list[float]:
    """AP, AP50 and AP75. A class that the data lacks is left out."""
    categories = {x["name"]: x["id"] for x in truth.cats.values()}
    results = [
        {"image_id": n, "category_id": categories[label], "score": score}
        | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
        for n in ids
        for label, score, (x1, y1, x2, y2) in detect(folder / truth.imgs[n]["file_name"])
        if label in categories
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.params.imgIds = ids
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [100 * x for x in evaluation.stats[:3]]


def main(_: list[str]) -> None:
    """Prints the table."""
    root = Path(_DATASET.value)
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(root / "annotations" / f"instances_{_SPLIT.value}.json")
    ids = sorted(truth.imgs)[: _IMAGES.value]
    print(f"| {_MODEL.value}, {len(ids)} images | AP | AP50 | AP75 |\n{'|---' * 4}|")
    for name, side in (("vit_jax", ours), ("transformers", theirs)):
        row = scores(side(_MODEL.value), truth, root / _SPLIT.value, ids)
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in row)} |", flush=True)


if __name__ == "__main__":
    app.run(main)
