"""Reads the text side of transformers' CLIP, SigLIP and fixed-size SigLIP 2, when it is needed."""

import functools
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from vit_jax.errors import UserError
from vit_jax.models.params.tree import Params, shapes_of
from vit_jax.models.text_tower import TextTower
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.transformers.config_json import read_gelu
from vit_jax.weights.reader import Config, OpenedSource

# What a config.json leaves out, for each `model_type`.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "clip": {
        **{"vocab_size": 49_408, "max_position_embeddings": 77, "eos_token_id": 49_407},
        **{"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8},
        **{"num_hidden_layers": 12, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    },
    "siglip": {
        **{"vocab_size": 32_000, "max_position_embeddings": 64},
        **{"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12},
        **{"num_hidden_layers": 12, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    },
}
_NAMES = {
    "words": "embeddings.token_embedding.weight",
    "positions": "embeddings.position_embedding.weight",
    "norm": "final_layer_norm",
    "projection": "head",
    **torch_layout.block_names(
        "encoderblock_{block}",
        "encoder.layers.{block}",
        norms=("layer_norm1", "layer_norm2"),
        attention={x: f"self_attn.{x[0]}_proj" for x in ("query", "key", "value")}
        | {"out": "self_attn.out_proj"},
    ),
}
_BATCH_SIZE = 8
_apply = jax.jit(TextTower.apply, static_argnums=0)


class TextEncoder:
    """A checkpoint's tokenizer and text tower. It is a `weights.TextEncoder`."""

    def __init__(self, opened: OpenedSource) -> None:
        config = opened.config or {}
        self._path, self._family = opened.path.absolute(), config["model_type"]
        own = config.get("text_config_dict") or config.get("text_config") or {}
        self._config: Config = _DEFAULTS[self._family] | own
        self.has_sigmoid = self._family == "siglip"
        self.scale = float(np.exp(opened.arrays["logit_scale"].astype(float).item()))
        self.bias = float(opened.arrays["logit_bias"].item()) if self.has_sigmoid else 0.0

    @classmethod
    def of(cls, opened: OpenedSource) -> "TextEncoder | None":
        """Returns a source's text encoder, or None if it has none or an adapter changes it."""
        is_whole = (opened.config or {})["model_type"] in _DEFAULTS and type(opened) is OpenedSource
        return cls(opened) if is_whole and "logit_scale" in opened.arrays else None

    def embed(self, texts: str | Sequence[str]) -> Float[np.ndarray, "texts width"]:
        """Returns a vector of length 1 for each text."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise UserError("The texts must be a string, or a list of one or more strings.")
        tokens = np.array([*map(self._tokens_of, texts)], np.int32)
        pooled = np.full(len(tokens), tokens.shape[1] - 1)  # SigLIP reads the last, even padding.
        if not self.has_sigmoid:
            # CLIP reads the first end mark. Old configs call it 2, though it is the highest id.
            end = self._config["eos_token_id"]
            pooled = np.argmax(tokens if end == 2 else tokens == end, axis=1)
        tower, params = self._tower
        # The last batch repeats some texts, so that all the batches share one compiled program.
        starts = np.arange(0, len(texts), _BATCH_SIZE)
        batches = (starts[:, None] + np.arange(_BATCH_SIZE)) % len(texts)
        vectors = [_apply(tower, {"params": params}, tokens[x], pooled[x]) for x in batches]
        return np.concatenate(vectors)[: len(texts)]

    def _tokens_of(self, text: str) -> list[int]:
        """Returns a text's token ids, padded to the tower's length."""
        tokenizer, settings = self._tokenizer
        cleaned = text.lower()  # All these models were trained on lower-case text.
        if settings.get("tokenizer_class") == "SiglipTokenizer":
            # Its tokenizer.json keeps a few marks that the model's own tokenizer removes.
            cleaned = cleaned.translate(str.maketrans("", "", string.punctuation))
        ids, length = tokenizer.encode(cleaned).ids, self._config["max_position_embeddings"]
        if len(ids) > length:
            raise UserError(
                f"The text {text[:40]!r} and so on has {len(ids)} tokens, and this model reads at "
                f"most {length}; shorten it."
            )
        if max(ids, default=0) >= self._config["vocab_size"]:
            raise UserError("The tokenizer has more tokens than the model, so it is another's.")
        if not self.has_sigmoid:  # No token of CLIP's sees the padding after it.
            return [*ids, *[0] * (length - len(ids))]
        pad = settings.get("pad_token")
        pad = tokenizer.token_to_id(str(pad["content"] if isinstance(pad, dict) else pad))
        if pad is None:
            raise UserError("SigLIP reads its padding, but tokenizer_config.json has no pad_token.")
        padding = [pad] * (length - len(ids))
        return [*padding, *ids] if settings.get("padding_side") == "left" else [*ids, *padding]

    @functools.cached_property
    def _tokenizer(self) -> tuple[Any, Config]:
        """The tokenizer, and the contents of its tokenizer_config.json."""
        try:
            import tokenizers
        except ImportError as error:
            raise UserError(
                "Reading text needs the extra `text`: pip install tokenizers"
            ) from error
        opened = OpenedSource(self._path)
        path: Path = opened.folder / "tokenizer.json"
        if not path.exists():
            raise UserError("Reading text needs the model's tokenizer.json beside its config.json.")
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing more specific.
            raise UserError(f"{path} can't be read ({error}).") from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # A user's "</s>" is text, and not the end mark.
        return tokenizer, opened.json("tokenizer_config.json") or {}

    @functools.cached_property
    def _tower(self) -> tuple[TextTower, Params]:
        arrays = {
            key.replace("text_model.", "").replace("text_projection.", "head."): array
            for key, array in OpenedSource(self._path).arrays.items()
            if key.startswith("text_") and not key.endswith("position_ids")
        }
        config = self._config
        tower = TextTower(
            vocabulary_size=config["vocab_size"],
            length=config["max_position_embeddings"],
            hidden_size=config["hidden_size"],
            num_layers=config["num_hidden_layers"],
            mlp_dim=config["intermediate_size"],
            num_heads=config["num_attention_heads"],
            output_size=strict.shape_of(arrays, "head.weight", 2)[0],
            gelu=read_gelu(config["hidden_act"]),
            norm_eps=config["layer_norm_eps"],
            is_causal=not self.has_sigmoid,
        )
        inputs = np.zeros((1, tower.length), np.int32), np.zeros(1, np.int32)
        shapes = shapes_of(jax.eval_shape(tower.init, jax.random.key(0), *inputs)["params"])
        locate = functools.partial(torch_layout.locate, names=_NAMES)
        return tower, jax.device_put(strict.take_params(arrays, shapes, locate))
