"""The record of which images a model was trained and scored on. Workdirs and exports carry it."""

import dataclasses
import io
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Bool

from vit_jax.errors import UserError
from vit_jax.ops.image_copies import copies_by_hash, copies_by_sketch, has_digest
from vit_jax.ops.image_hashes import IMAGE_HASH

# A few new frames from a fixed camera are as close to a training image as a copy would be.
_ALIKE_BY_CHANCE = 0.15


@dataclasses.dataclass(frozen=True, eq=False)
class SeenImages:
    """The images that some weights have seen, known by their content.

    Attributes:
      trained: the hashes of the training images, with those of any weights that the run began from.
      scored: the digests of the images that the run was scored on.
      scored_split: the name that those images had as a split.
      is_complete: false if `trained` is only a sample, as it is for a very large data set.
      sampled: if only a part of `trained` is a sample, that part's digests.
      older_run: for a workdir that has no record, what its checkpoint says of its splits.
    """

    trained: np.ndarray
    scored: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    scored_split: str = ""
    is_complete: bool = True
    sampled: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    older_run: Mapping[str, Any] | None = None

    @classmethod
    def union(cls, records: Iterable[Self | None]) -> Self | None:
        """Returns what several models have seen between them, with the first one's scored split."""
        if not (present := [record for record in records if record]):
            return None
        trained = np.concatenate([record.trained for record in present])
        return dataclasses.replace(
            present[0],
            trained=trained[np.unique(trained["digest"], return_index=True)[1]],
            is_complete=all(record.is_complete for record in present),
            sampled=np.unique(np.concatenate([record._sample_digests() for record in present])),
        )

    def trained_on(self, images: np.ndarray) -> Bool[np.ndarray, " images"]:
        """Returns which of some hashed images are training images, or copies of them."""
        is_exact = has_digest(images, self.trained["digest"])
        unchecked = images[~is_exact & ~has_digest(images, self.scored)]
        found = copies_by_hash(unchecked, self.trained).first
        by_sketch = np.unique(copies_by_sketch(unchecked, self.trained).first)
        if len(by_sketch) > max(_ALIKE_BY_CHANCE * len(unchecked), 2):
            found = np.append(found, by_sketch)
        return is_exact | has_digest(images, found)

    def may_omit_some_of(self, images: np.ndarray) -> bool:
        """Returns whether some hashed images overlap a data set of which this has only a sample."""
        if self.is_complete:
            return False
        sample = self.trained[np.isin(self.trained["digest"], self._sample_digests())]
        return bool(SeenImages(sample, self.scored).trained_on(images).any())

    def _sample_digests(self) -> np.ndarray:
        return self.sampled if self.is_complete or len(self.sampled) else self.trained["digest"]

    def has_all_scored(self, images: np.ndarray) -> bool:
        """Returns whether some hashed images include every one that the run was scored on."""
        return bool(np.isin(self.scored, np.append(images["digest"], images["file_digest"])).all())

    def sample(self, most: int) -> Self:
        """Returns the record with at most that many training images."""
        if len(self.trained) <= most:
            return self
        kept = self.trained[self.trained["digest"].argsort()[:most]]
        return dataclasses.replace(self, trained=kept, is_complete=False, sampled=kept["digest"])

    def to_bytes(self) -> bytes:
        """Returns the record as the contents of an `.npz` file."""
        trained, file = self.trained.copy(), io.BytesIO()
        trained["file_digest"] = 0  # Only the images that are looked up need one.
        trained["sketch"][~trained["looks_alike"]] = 0
        np.savez_compressed(
            file,
            trained=trained,
            scored=self.scored,
            scored_split=self.scored_split,
            is_complete=self.is_complete,
            sampled=self.sampled if len(self.sampled) < len(trained) else self.sampled[:0],
        )
        return file.getvalue()

    @classmethod
    def from_bytes(cls, contents: bytes, place: object) -> Self:
        """Reads what `to_bytes` wrote. `place` names it in the error if it is damaged."""
        try:
            with zipfile.ZipFile(io.BytesIO(contents)) as archive:
                arrays = {
                    name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)))
                    for name in archive.namelist()
                }
            return cls(
                arrays["trained"].astype(IMAGE_HASH),
                arrays["scored"],
                str(arrays["scored_split"]),
                bool(arrays["is_complete"]),
                arrays["sampled"],
            )
        except Exception as error:  # zipfile, zlib and NumPy each fail in their own way.
            raise UserError(
                f"The record of training images in {place} is damaged ({error}); restore it from "
                "a copy."
            ) from error
