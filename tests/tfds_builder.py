"""A tiny TFDS set, whose `test` has no labels, like ImageNet's.

Writing TFRecords needs TensorFlow, so that form is kept in tests/fixtures/tfds, with the order in
which tf.data reads some slices. To write them again, with the `tensorflow` extra installed:

    python tests/tfds_builder.py tests/fixtures/tfds
"""

import io
import json
import sys
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

SLICES = ["train", "train[:50%]", "train[5:17]", "train[-3:]+validation[:2]"]


class Swatches(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(8, 8, 3), encoding_format="png"),
            "label": tfds.features.ClassLabel(names=["red", "green", "blue"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        ids = {"train": range(25), "validation": range(30, 37), "test": range(40, 44)}
        return {name: self._generate_examples(ids[name], name != "test") for name in ids}

    def _generate_examples(self, ids, labelled):
        for number in ids:
            image = np.full((8, 8, 3), number, np.uint8)  # The darkest channel holds the number.
            image[..., number % 3] = 230
            png = io.BytesIO()  # TFDS would need TensorFlow to encode it.
            Image.fromarray(image).save(png, "PNG")
            yield number, {"image": png.getvalue(), "label": number % 3 if labelled else -1}


def prepare(data_dir, file_format):
    builder = Swatches(data_dir=data_dir, file_format=file_format)
    config = tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return builder


def prepare_coco(data_dir, split):
    """A split of scenes, with the features of TFDS's `coco`, whose first ids have no gaps."""

    class Coco(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name = "coco"
        VERSION = tfds.core.Version("1.1.0")

        def _info(self):
            objects = {"id": np.int64, "area": np.int64, "is_crowd": np.bool_}
            objects["bbox"] = tfds.features.BBoxFeature()
            objects["label"] = tfds.features.ClassLabel(num_classes=80)
            features = {"image": tfds.features.Image(), "objects": tfds.features.Sequence(objects)}
            features |= {"image/id": np.int64, "image/filename": tfds.features.Text()}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {"validation": self._generate_examples()}

        def _generate_examples(self):
            for scene in split.scenes:
                (height, width), objects = scene.size, []
                for found in scene.objects:
                    x, y, w, h = np.divide(found["bbox"], [width, height] * 2)
                    entry = {"id": 1, "area": int(found["area"]), "is_crowd": False}
                    entry |= {"bbox": tfds.features.BBox(y, x, y + h, x + w)}
                    objects.append(entry | {"label": found["category_id"] - 1})
                example = {"image": scene.read_bytes(), "objects": objects}
                yield scene.image_id, example | {"image/id": scene.image_id, "image/filename": ""}

    builder = Coco(data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return builder.data_dir


if __name__ == "__main__":
    prepared = prepare(sys.argv[1], "tfrecord")
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    orders = {
        spec: [
            int(x["image"].numpy().min()) for x in prepared.as_dataset(spec, read_config=in_order)
        ]
        for spec in SLICES
    }
    Path(sys.argv[1], "orders.json").write_text(json.dumps(orders) + "\n")
