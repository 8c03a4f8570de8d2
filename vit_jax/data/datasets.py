"""From what a user calls a data set to its source."""

from pathlib import Path

from vit_jax.data.folders import FolderDataset
from vit_jax.data.list_files import SPLITS, ListDataset, find_lists
from vit_jax.data.source import Dataset
from vit_jax.errors import UserError


def open_dataset(
    name: str, tfds_data_dir: str | None = None, tfds_manual_dir: str | None = None
) -> Dataset:
    """Opens class folders, list files, `digits`, or a TFDS set by its name or its folder."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not (folder / "dataset_info.json").exists():
        if any(folder.glob("*.array_record-*")):
            raise UserError(f"{name} is half prepared; run the same `vit-jax prepare` again.")
        has_lists = len(find_lists(folder)) == len(SPLITS)
        return ListDataset(folder) if has_lists else FolderDataset(folder)
    # These two take seconds to import.
    if name == "digits":
        from vit_jax.data.digits import DigitsDataset

        return DigitsDataset()
    from vit_jax.data.tfds_source import TfdsDataset

    return TfdsDataset(str(folder) if folder.is_dir() else name, tfds_data_dir, tfds_manual_dir)
