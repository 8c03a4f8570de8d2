"""Now `vit_jax.data.datasets.open_source`, and a split's own `check`."""

from vit_jax.data.datasets import open_source
from vit_jax.data.dense.source import DenseDataset, Scenes
from vit_jax.data.source import Address


def open_objects(
    name: str, image_folder: str | None, tfds_data_dir: str | None, tfds_manual_dir: str | None
) -> DenseDataset:
    """Opens COCO's JSON by its file or its folder, or a TFDS set by its name or its folder."""
    return open_source(Address(name, tfds_data_dir, tfds_manual_dir, image_folder), "objects")


def checked_split(dataset: DenseDataset, spec: str) -> Scenes:
    """A split, whose first few images have been read."""
    split = dataset.split(spec)
    split.check()
    return split
