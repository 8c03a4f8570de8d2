"""Small sets for the dense models: coloured rectangles on grey."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from tests.samples import COLOURS, flags_of
from vit_jax.data.datasets import open_source
from vit_jax.data.source import Address

MIXED = ((45, 60), (60, 45), (40, 100), (45, 60), (50, 50), (90, 120))
CATEGORIES = dict(zip((2, 5, 9), COLOURS, strict=True))
TINY_HEADS = {
    "semantic_fpn": {"fpn_channels": 8, "head_channels": 8, "dropout": 0.0},
    "retinanet": {
        "fpn_channels": 8,
        "head_channels": 8,
        "max_detections": 5,
        "score_threshold": 0.0,
    },
    "mask_rcnn": {
        **dict.fromkeys(
            ("fpn_channels", "rpn_channels", "box_head_width", "mask_head_channels"), 8
        ),
        **dict.fromkeys(("roi_samples", "train_proposals", "test_proposals"), 16),
        "max_detections": 5,
    },
    "detr": {
        "width": 16,
        "ffn_width": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "num_queries": 5,
    },
}


def open_objects(name, image_folder, tfds_data_dir, tfds_manual_dir):
    return open_source(Address(name, tfds_data_dir, tfds_manual_dir, image_folder), "objects")


def checked_split(dataset, spec):
    split = dataset.split(spec)
    split.check()
    return split


def scene(rng, size, count):
    """Pixels, and each object's class and box. The objects lie side by side."""
    pixels, objects, (height, width) = np.full((*size, 3), 128, np.uint8), [], size
    for slot in range(count):
        label, share = int(rng.integers(3)), width // count
        x, y = slot * share + int(rng.integers(share // 4)), int(rng.integers(height // 3))
        box = [x, y, share * 2 // 3, height // 2]
        pixels[y : y + box[3], x : x + box[2]] = [*COLOURS.values()][label]
        objects.append((label, box))
    return pixels, objects


def coco_folder(root, sizes=((45, 60),) * 6, counts=(1, 2, 1, 2, 0, 2)):
    rng = np.random.default_rng(0)
    (root / "annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        (root / split).mkdir()
        images, annotations = [], []
        for number, (size, count) in enumerate(zip(sizes, counts, strict=True)):
            pixels, objects = scene(rng, size, count)
            Image.fromarray(pixels).save(root / split / f"{number}.png")
            images.append(
                {
                    "id": 10 * number,
                    "file_name": f"{number}.png",
                    "height": size[0],
                    "width": size[1],
                }
            )
            for label, (x, y, w, h) in objects:
                annotation = {"id": len(annotations), "image_id": 10 * number, "bbox": [x, y, w, h]}
                annotation |= {"category_id": [*CATEGORIES][label], "area": w * h, "iscrowd": 0}
                annotations.append(
                    annotation | {"segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]]}
                )
        categories = [{"id": number, "name": name} for number, name in CATEGORIES.items()]
        contents = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(contents))
    return root


def edit_json(root, change, split="train2017"):
    path = root / "annotations" / f"instances_{split}.json"
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))
    return path


def as_yolo(split, root, name, polygons=False):
    """Writes a split of objects, without its crowds, as `images/NAME` and `labels/NAME`."""
    for kind in ("images", "labels"):
        (root / kind / name).mkdir(parents=True)
    for item in split.scenes:
        image, rows = Path(shutil.copy(item.name, root / "images" / name)), []
        for found in (x for x in item.objects if not x["iscrowd"]):
            x, y, w, h = found["bbox"]
            points = found["segmentation"][0] if polygons else [x + w / 2, y + h / 2, w, h]
            numbers = (np.reshape(points, (-1, 2)) / item.size[::-1]).ravel().tolist()
            label = split.category_ids.index(found["category_id"])
            rows.append(" ".join(map(str, [label, *numbers])) + "\n")
        if rows:
            (root / "labels" / name / f"{image.stem}.txt").write_text("".join(rows))
    return root


def voc_xml(size, objects):
    """From each object's name, its corners as VOC counts them, and whether it is difficult."""
    text = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    for name, corners, is_difficult in objects:
        tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
        text += f"<object><name>{name}</name><difficult>{int(is_difficult)}</difficult><bndbox>"
        text += "".join(f"<{tag}>{x}</{tag}>" for tag, x in tags) + "</bndbox></object>"
    return f"<annotation>{text}</annotation>"


def as_voc(split, root, name, corner=float):
    """Writes a split of objects, without its crowds. Stems start with the split's name."""
    for kind in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / kind).mkdir(parents=True, exist_ok=True)
    names, stems = dict(zip(split.category_ids, split.classes, strict=True)), []
    for item in split.scenes:
        stems.append(f"{name}{Path(item.name).stem}")
        shutil.copy(item.name, root / "JPEGImages" / f"{name}{Path(item.name).name}")
        boxes = [(names[x["category_id"]], *x["bbox"]) for x in item.objects if not x["iscrowd"]]
        objects = [(n, map(corner, (x + 1, y + 1, x + w, y + h)), 0) for n, x, y, w, h in boxes]
        (root / "Annotations" / f"{stems[-1]}.xml").write_text(voc_xml(item.size, objects))
    (root / "ImageSets/Main" / f"{name}.txt").write_text("\n".join(stems))
    return root


def boxes_of(split):
    """For each image, its objects' class names and boxes."""
    names = dict(zip(split.category_ids, split.classes, strict=True))
    return [
        [(names[x["category_id"]], np.round(x["bbox"], 6).tolist()) for x in item.objects]
        for item in split.scenes
    ]


def label_folder(root, sizes=((45, 60),) * 6):
    """Classes 0 to 2 are the colours and 3 is the grey. The top row is 255."""
    rng = np.random.default_rng(0)
    for split in ("training", "validation"):
        for kind in ("images", "annotations"):
            (root / kind / split).mkdir(parents=True)
        for number, size in enumerate(sizes):
            (pixels, objects), labels = scene(rng, size, 2), np.full(size, 3, np.uint8)
            for label, (x, y, w, h) in objects:
                labels[y : y + h, x : x + w] = label
            labels[0] = 255
            Image.fromarray(pixels).save(root / "images" / split / f"{number}.png")
            Image.fromarray(labels).save(root / "annotations" / split / f"{number}.png")
    return root


def instance_folder(root, count, images="PNGImages", maps="PedMasks"):
    """Each image has two objects, which its mask numbers 1 and 2."""
    rng = np.random.default_rng(0)
    for name in (images, maps):
        (root / name).mkdir(parents=True)
    for number in range(count):
        (pixels, objects), numbers = scene(rng, (45, 60), 2), np.zeros((45, 60), np.uint8)
        for value, (_, (x, y, w, h)) in enumerate(objects, 1):
            numbers[y : y + h, x : x + w] = value
        noise = rng.integers(-20, 20, pixels.shape)
        Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(
            root / images / f"{number}.png"
        )
        Image.fromarray(numbers).save(root / maps / f"{number}_mask.png")
    return root


def tiny_run(head, data):
    keys = {"pretrained": "", "dataset": data, "batch": 4, "total_steps": 4, "warmup_steps": 0}
    keys |= {"pp__crop": 48, "checkpoint_every": 2, "progress_every": 1, "precision": "float32"}
    keys |= {f"head__{name}": value for name, value in TINY_HEADS[head].items()}
    if head == "semantic_fpn":
        keys |= {"head__num_classes": 4, "head__ignore_label": 255}
    return [f"--config={head}:testing", *flags_of(**keys, model__transformer__dropout_rate=0)]
