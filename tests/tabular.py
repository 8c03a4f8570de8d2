"""Tables, lists and shards as their usual writers lay them out."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vit_jax.data.datasets import open_source
from vit_jax.data.source import Address


def png(number):
    """An image that `contents` knows by its number."""
    stream = io.BytesIO()
    Image.new("L", (2, 2), number).save(stream, "PNG")
    return stream.getvalue()


def write(root, files):
    """Text, or for a number that image."""
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        data = png(value) if isinstance(value, int) else value
        (root / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return root


def images(pattern, numbers):
    return {pattern.format(number): number for number in numbers}


def opened(path, **keys):
    return open_source(Address(str(path), **keys), "classes")


def contents(dataset, spec="all"):
    """From each image's number to its class or its values, in the split's order."""
    split = dataset.split(spec)
    found = {}
    for pixels, label in map(split.read, range(split.size)):
        is_class = dataset.problem == "single_label"
        found[int(pixels[0, 0, 0])] = dataset.classes[label] if is_class else label.tolist()
    assert len(found) == split.size
    return found


def hugging_face(path, cells, labels, names, group_size=4):
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    if isinstance(labels[0], list):
        features["label"] = {"feature": features["label"], "_type": "List"}
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    table = pa.table(
        {"image": pa.array(cells, kind), "label": labels},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=group_size)


def shard(path, files, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, value in files.items():
            data = png(value) if isinstance(value, int) else value
            data = data if isinstance(data, bytes) else data.encode()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path
