"""Sharded weights are found by their index."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.twins import saved
from tests.write_peer_fixtures import FOLDER
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten
from vit_jax.weights.sources import read_weights

SOURCE = FOLDER / "transformers_vit"


def arrays_of_source():
    return {key: x for file in SOURCE.glob("*.safetensors") for key, x in load_file(file).items()}


def sharded(root, stem, suffix):
    """Writes the model in two shards, beside three stale ones that hold zeros."""
    folder = shutil.copytree(SOURCE, root / "sharded", ignore=shutil.ignore_patterns("model*"))
    arrays = arrays_of_source()
    first, second = (f"{stem}-0000{n}-of-00002.{suffix}" for n in (1, 2))
    places = {key: first if key.startswith("vit.e") else second for key in arrays}
    for shard in (first, second):
        saved(folder / shard, {key: x for key, x in arrays.items() if places[key] == shard})
    for n in (1, 2, 3):
        zeros = {key: np.zeros_like(x) for key, x in arrays.items()}
        saved(folder / f"{stem}-0000{n}-of-00003.{suffix}", zeros)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def assert_is_the_source(source):
    np.testing.assert_equal(*(flatten(read_weights(str(x), {}).params) for x in (source, SOURCE)))


@pytest.mark.parametrize(("stem", "suffix"), [("model", "safetensors"), ("pytorch_model", "bin")])
def test_stale_shards_are_left_out(tmp_path, stem, suffix):
    assert_is_the_source(sharded(tmp_path, stem, suffix))


def test_shards_that_disagree_with_their_index_are_refused(tmp_path):
    folder = sharded(tmp_path, "model", "safetensors")
    first, second = sorted(folder.glob("*-of-00002.*"))
    second.replace(first)
    with pytest.raises(UserError, match=f"lists {second.name}, which the folder lacks"):
        read_weights(str(folder), {})
    shutil.copy(first, second)
    with pytest.raises(UserError, match="different saves"):
        read_weights(str(folder), {})
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match="no index"):
        read_weights(str(folder), {})
    saved(folder / "model.safetensors", arrays_of_source())
    assert_is_the_source(folder)
