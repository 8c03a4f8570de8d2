import importlib.util
import json
import shutil
import sys

import numpy as np
import pytest

from tests import tfds_builder
from tests.paths import FIXTURES
from tests.samples import TINY_RUN, read_results
from vit_jax.data.datasets import open_dataset
from vit_jax.errors import UserError

FIXTURE = FIXTURES / "tfds"


@pytest.fixture(scope="module", params=["array_record", "tfrecord"])
def data_dir(request, tmp_path_factory):
    if request.param == "tfrecord":
        return FIXTURE
    folder = tmp_path_factory.mktemp("array_record")
    tfds_builder.prepare(folder, "array_record")
    return folder


def test_slices_hold_what_tf_data_reads(data_dir):
    dataset = open_dataset("swatches:1.*.*", str(data_dir))
    assert dataset.classes == ("red", "green", "blue")
    for spec, expected in json.loads((FIXTURE / "orders.json").read_text()).items():
        split = dataset.split(spec)
        examples = [split.read(index) for index in range(split.size)]
        assert [pixels.min() for pixels, _ in examples] == expected
        assert [label for _, label in examples] == [number % 3 for number in expected]


def test_a_prepared_set_trains_by_name(data_dir, command, tmp_path):
    data = ["--config.dataset=swatches", f"--config.tfds_data_dir={data_dir}"]
    assert command(*TINY_RUN, *data, f"--workdir={tmp_path}").status == 0
    assert (read_results(tmp_path)["examples"], read_results(tmp_path)["top1"]) == (7, 1)
    assert "tensorflow" not in sys.modules


def test_eval_matches_a_sets_classes_by_name(data_dir, command, trained):
    folder = data_dir / "swatches" / "1.0.0"
    metrics = command("eval", f"--model={trained}", f"--dataset={folder}", "--json").json()
    assert (metrics["examples"], metrics["top1"]) == (7, 1)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("test", "no labels"),
        ("validation+test", "no labels"),
        ("tran", "no split"),
        ("train[", "no split"),
        ("train[:0]", "no images"),
    ],
)
def test_bad_splits(data_dir, spec, message):
    with pytest.raises(UserError, match=message):
        open_dataset("swatches", str(data_dir)).split(spec).sample_shapes()


def test_a_damaged_or_missing_shard_is_named(data_dir, tmp_path):
    shutil.copytree(data_dir, tmp_path, dirs_exist_ok=True)
    shard = next(tmp_path.glob("swatches/*/*train*00001-of-*"))
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    with pytest.raises(UserError, match="cut off or damaged"):
        split = open_dataset("swatches", str(tmp_path)).split("train")
        split.read(split.size - 1)
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name} is missing"):
        open_dataset("swatches", str(tmp_path)).split("train")


def test_a_set_is_prepared_on_first_use(tmp_path):
    assert open_dataset("swatches", str(tmp_path)).split("train").size == 25


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="it is installed")
def test_the_extra_is_named_when_preparing_needs_tensorflow(tmp_path, monkeypatch):
    def generate(*args):
        yield 0, {"image": np.zeros((8, 8, 3), np.uint8), "label": 0}

    monkeypatch.setattr(tfds_builder.Swatches, "_generate_examples", generate)
    with pytest.raises(UserError, match=r"needs the tensorflow extra.*\[tensorflow]"):
        open_dataset("swatches", str(tmp_path))


@pytest.mark.parametrize(
    ("name", "message"), [("cifar_10", "Did you mean cifar10"), ("/no/such", "neither a folder")]
)
def test_an_unknown_name(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        open_dataset(name, str(tmp_path))
