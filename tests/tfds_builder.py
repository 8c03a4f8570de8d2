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
