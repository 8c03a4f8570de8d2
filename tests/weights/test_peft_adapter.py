"""Merging peft's LoRA adapters into their base."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import vit_jax
from tests.twins import assert_close
from tests.write_peer_fixtures import FOLDER
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten
from vit_jax.weights.sources import read_weights

QUERY = "Transformer/encoderblock_1/MultiHeadDotProductAttention_0/query/kernel"
LAYER = "base_model.model.vit.layers.1.attention.q_proj"


@pytest.fixture
def adapter(tmp_path):
    """Writes one of rank 4, whose BA is all ones, for a base with a pooler and no head."""
    shutil.copytree(FOLDER / "transformers_vit_headless", tmp_path / "base")
    (folder := tmp_path / "adapter").mkdir()

    def write(arrays=(), **settings):
        config = {"peft_type": "LORA", "base_model_name_or_path": "base", "lora_alpha": 8}
        (folder / "adapter_config.json").write_text(json.dumps(config | settings))
        factors = {f"{LAYER}.lora_A.weight": np.full((4, 18), 0.25)}
        factors[f"{LAYER}.lora_B.weight"] = np.ones((18, 4))
        save_file(factors | dict(arrays), folder / "adapter_model.safetensors")
        return str(folder)

    write.query = flatten(read_weights(str(tmp_path / "base"), {}).params)[QUERY]
    return write


@pytest.mark.parametrize(
    ("settings", "scale"),
    [({}, 2), ({"use_rslora": True}, 4), ({"alpha_pattern": {"proj": 1, "1.*q_proj": 2}}, 0.5)],
)
def test_an_adapters_scale(adapter, settings, scale):
    assert_close(
        flatten(read_weights(adapter(**settings), {}).params)[QUERY], adapter.query + scale
    )


def test_an_adapter_with_magnitudes_and_its_own_head(adapter):
    arrays = {f"{LAYER}.lora_magnitude_vector": np.full(18, 3.0)}
    arrays |= {"base_model.model.classifier.weight": np.ones((5, 18))}
    arrays |= {"base_model.model.classifier.bias": np.zeros(5)}
    weights = read_weights(adapter(arrays, use_dora=True), {})
    merged = adapter.query + 2
    assert_close(flatten(weights.params)[QUERY], 3 * merged / np.linalg.norm(merged, axis=0))
    assert (weights.module.num_classes, weights.module.representation_size) == (5, None)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_dora": True}, "use_dora"),
        ({"base_model_name_or_path": "/lost"}, "/lost, was not found"),
        ({"arrays": {f"{LAYER}.lora_B.weight": np.ones((17, 4))}}, "does not fit its base"),
        ({"arrays": {f"{LAYER}.lora_E": np.ones(4)}}, "extra"),
    ],
)
def test_an_adapter_that_cannot_be_merged(adapter, settings, named):
    with pytest.raises(UserError, match=named):
        vit_jax.load(adapter(**settings))
