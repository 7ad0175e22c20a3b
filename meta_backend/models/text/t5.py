"""The encoder of T5 1.0 (ReLU), T5 1.1 (gated GELU) and UMT5 (a bias table in every layer)."""

import re
from collections.abc import Collection
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from meta_backend import ops
from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.settings import bad_setting, keys
from meta_backend.ir.tracing import Tensor
from meta_backend.models.attention import split_heads
from meta_backend.models.text.architecture import (
    LAST,
    Architecture,
    Naming,
    Packed,
    Parts,
    Weights,
    before_trailing_padding,
    by_tool,
    linear,
)
from meta_backend.models.text.encoder_settings import EncoderSettings

# Our name: those of transformers, llama.cpp and Wan.
_NAMES = {
    "tokens": ("shared", "token_embd", "token_embedding"),
    "attention_norm": ("0.layer_norm", "attn_norm", "norm1"),
    **{part: (f"0.SelfAttention.{part}", f"attn_{part}", f"attn.{part}") for part in "qkvo"},
    "bias_table": ("0.SelfAttention.relative_attention_bias", "attn_rel_b", "pos_embedding.embedding"),
    "ffn_norm": ("1.layer_norm", "ffn_norm", "norm2"),
    "gate": ("1.DenseReluDense.wi_0", "ffn_gate", "ffn.gate.0"),
    "up": ("1.DenseReluDense.wi_1", "ffn_up", "ffn.fc1"),
    "wi": ("1.DenseReluDense.wi", "ffn_up", "ffn.fc1"),
    "down": ("1.DenseReluDense.wo", "ffn_down", "ffn.fc2"),
    "final_norm": ("encoder.final_layer_norm", "enc.output_norm", "norm"),
}
_HF, _LLAMA_CPP, _WAN = by_tool(_NAMES)
# For each `feed_forward_proj`, the values of `dense_act_fn` that agree with it.
_ACTIVATIONS = {"relu": ("relu",), "gated-gelu": ("gelu_new", "gelu_pytorch_tanh")}


def names_in_transformers(names: Collection[str]) -> dict[str, str]:
    """For each name of an encoder's tensor in llama.cpp, its name in transformers."""
    ffn = "wi" if "enc.blk.0.ffn_gate.weight" in names else "up"
    parts = {_LLAMA_CPP[ours]: _HF[ours] for ours in _NAMES if ours != ffn}
    renamed = {}
    for name in names:
        block = re.fullmatch(r"enc\.blk\.(\d+)\.(\w+)\.weight", name)
        part, prefix = (block[2], f"encoder.block.{block[1]}.layer.") if block else (name.removesuffix(".weight"), "")
        renamed[name] = f"{prefix}{parts[part]}.weight" if part in parts else name
    return renamed


class T5Settings(EncoderSettings):
    HARMLESS = (*EncoderSettings.HARMLESS, "scalable_attention")  # a note on how UMT5 was trained

    # transformers also answers to the names that most of its models use, and prefers them.
    layers: PositiveInt = keys("num_hidden_layers", "num_layers", "block_count")
    width: PositiveInt = keys("hidden_size", "d_model", "embedding_length")
    hidden: PositiveInt = keys("d_ff", "feed_forward_length")
    heads: PositiveInt = keys("num_attention_heads", "num_heads", "attention.head_count")
    kv_heads: PositiveInt | None = keys("attention.head_count_kv", default=None)
    head_dim: PositiveInt = keys("head_dim", "d_kv", "attention.key_length")
    value_dim: PositiveInt | None = keys("attention.value_length", default=None)
    eps: float = keys(
        "layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon", default=1e-6, ge=0
    )
    buckets: int = keys("relative_attention_num_buckets", "attention.relative_buckets_count", ge=4)
    max_distance: PositiveInt = keys("relative_attention_max_distance", "attention.relative_max_distance", default=128)
    pad_id: NonNegativeInt = keys("pad_token_id", default=0)
    projection: str = keys("feed_forward_proj")
    dense_act_fn: str | None = None
    is_gated_act: bool | None = None
    is_decoder: Literal[False] = False
    causal: Literal[False] = keys("is_causal", "attention.causal", default=False)


class T5(Architecture):
    NAME, TOKENIZER, MODEL_TYPES = "T5", "t5", ("t5", "mt5", "umt5", "t5encoder")
    NAMINGS = (
        Naming(r"encoder\.block\.0\.layer\.0\.SelfAttention\.", "encoder.block.{}.layer.", _HF),
        Naming(r"enc\.blk\.0\.attn_", "enc.blk.{}.", _LLAMA_CPP, is_llama_cpp=True),
        Naming(r"blocks\.0\.(pos_embedding\.embedding|ffn\.gate\.0)\.", "blocks.{}.", _WAN),
    )
    settings: T5Settings

    def configure(self) -> None:
        if self.checkpoint.settings.get("is_decoder"):  # first, because a decoder's tensors have other names
            raise bad_setting(self.checkpoint.source, "is_decoder", "only T5's encoder is supported")
        shape = self.checkpoint.shape
        (buckets, heads), (width, hidden) = shape(self.name("bias_table", 0), 2), shape(self.name("down", 0), 2)
        is_plain = self.name("wi", 0) in self.checkpoint and self.name("gate", 0) not in self.checkpoint
        sizes = {"width": width, "hidden": hidden, "heads": heads, "head_dim": shape(self.name("q", 0), 2)[0] // heads}
        projection = "relu" if is_plain else "gated-gelu"
        measured = sizes | {"layers": self.count_layers(), "buckets": buckets, "projection": projection}
        self.settings = s = self.parse(T5Settings, measured)
        self._check_settings()
        self._bias_per_layer = self.checkpoint.declared == "umt5" or self.name("bias_table", 1) in self.checkpoint
        self._require({"bias_table": (self.name("bias_table", 0), (s.buckets, s.heads))})  # its size is relied on below

        # Each side has half the buckets: one for each short distance, then logarithmically wider ones.
        exact = s.buckets // 4
        growth = np.arange(s.buckets // 2 - exact) / (s.buckets // 2 - exact)
        wide = np.ceil(exact * (s.max_distance / exact) ** growth - 1e-9)
        self._bucket_starts = np.concatenate([np.arange(exact), wide])
        self.horizon = int(self._bucket_starts[-1])

    def _check_settings(self) -> None:
        s = self.settings
        if s.projection not in _ACTIVATIONS:
            raise self._unsupported_activation("projection", s.dense_act_fn or s.projection)
        if s.dense_act_fn not in (None, *_ACTIVATIONS[s.projection]):
            raise self._unsupported_activation("dense_act_fn", s.dense_act_fn)
        if s.is_gated_act not in (None, s.projection != "relu"):
            raise self.bad_setting("is_gated_act", f"it contradicts the activation {s.projection!r}")
        if s.kv_heads not in (None, s.heads):
            raise self.bad_setting("kv_heads", f"T5 has a key head for each of its {s.heads} heads")
        if s.value_dim not in (None, s.head_dim):
            raise self.bad_setting("value_dim", f"values must be as wide as keys, which are {s.head_dim} wide")
        if s.max_distance <= s.buckets // 4:
            raise self.bad_setting("max_distance", f"it must be over a quarter of the {s.buckets} buckets")

    def _unsupported_activation(self, field: str, name: str | None) -> ModelFileError:
        supported = " and ".join(f"{kind} with {names[0]}" for kind, names in _ACTIVATIONS.items())
        return self.bad_setting(
            field, f"unsupported activation {name!r}; 'feed_forward_proj' and 'dense_act_fn' may be {supported}"
        )

    def spare_tensors(self) -> list[str]:
        return [*super().spare_tensors(), self.name("tokens")]  # a file may hold the token table twice

    @property
    def pad_id(self) -> int:
        return self.settings.pad_id

    def guess_mask(self, ids: np.ndarray) -> np.ndarray:
        return before_trailing_padding(ids, self.pad_id)

    def stem_parts(self) -> Parts:
        name = "encoder.embed_tokens.weight"
        return {"tokens": (name if name in self.checkpoint else self.name("tokens"), (None, self.settings.width))}

    def layer_parts(self, index: int) -> Parts:
        s, inner = self.settings, self.settings.heads * self.settings.head_dim
        shapes = {
            "attention_norm": (s.width,),
            "ffn_norm": (s.width,),
            "o": (s.width, inner),
            "down": (s.width, s.hidden),
        }
        shapes |= dict.fromkeys("qkv", (inner, s.width))
        shapes |= dict.fromkeys(["wi"] if s.projection == "relu" else ["gate", "up"], (s.hidden, s.width))
        table = (self.name("bias_table", index if self._bias_per_layer else 0), (s.buckets, s.heads))
        return {part: (self.name(part, index), shape) for part, shape in shapes.items()} | {"bias_table": table}

    def head_parts(self) -> Parts:
        return {"final_norm": (self.name("final_norm"), (self.settings.width,))}

    def layer(self, index: int, w: Weights, x: Tensor, packed: Packed) -> Tensor:
        def by_offset() -> Tensor:
            offsets = np.arange(1 - max(packed.lengths), max(packed.lengths))
            buckets = np.searchsorted(self._bucket_starts, abs(offsets), "right") - 1
            return ops.embedding(buckets + (offsets > 0) * (self.settings.buckets // 2), w["bias_table"])

        bias = by_offset() if self._bias_per_layer else packed.cached("bias", by_offset)
        h = ops.rms_norm(x, w["attention_norm"], self.settings.eps)
        q, k, v = (split_heads(linear(h, w, part), self.settings.head_dim) for part in "qkv")
        x += linear(packed.attend(q, k, v, scale=1.0, relative_bias=bias), w, "o")

        h = ops.rms_norm(x, w["ffn_norm"], self.settings.eps)
        h = ops.gelu_tanh(linear(h, w, "gate")) * linear(h, w, "up") if "gate" in w else ops.relu(linear(h, w, "wi"))
        return x + linear(h, w, "down")

    def head(self, w: Weights, x: Tensor, packed: Packed) -> dict[str, Tensor]:
        return {LAST: ops.rms_norm(x, w["final_norm"], self.settings.eps)}
