"""BERT, RoBERTa and XLM-RoBERTa. They are one network, and differ only in how they number positions."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from meta_backend import ops
from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import keys
from meta_backend.ir.tracing import Tensor
from meta_backend.models.attention import split_heads
from meta_backend.models.text import published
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
from meta_backend.models.text.encoder_settings import EncoderSettings, text_model_type

# Our name: those of transformers and llama.cpp.
_NAMES = {
    "tokens": ("embeddings.word_embeddings", "token_embd"),
    "positions": ("embeddings.position_embeddings", "position_embd"),
    "token_types": ("embeddings.token_type_embeddings", "token_types"),
    "embedding_norm": ("embeddings.LayerNorm", "token_embd_norm"),
    "q": ("attention.self.query", "attn_q"),
    "k": ("attention.self.key", "attn_k"),
    "v": ("attention.self.value", "attn_v"),
    "o": ("attention.output.dense", "attn_output"),
    "attention_norm": ("attention.output.LayerNorm", "attn_output_norm"),
    "up": ("intermediate.dense", "ffn_up"),
    "down": ("output.dense", "ffn_down"),
    "ffn_norm": ("output.LayerNorm", "layer_output_norm"),
    "pooler": ("pooler.dense", "pooler.dense"),
}
_HF, _LLAMA_CPP = by_tool(_NAMES)
# The first checkpoints kept TensorFlow's words for a norm's tensors.
_TENSORFLOW_KINDS = {"weight": "gamma", "bias": "beta"}
_ROBERTAS = ("roberta", "xlm-roberta")
_ACTIVATIONS = {
    "gelu": ops.gelu,
    "gelu_new": ops.gelu_tanh,
    "gelu_pytorch_tanh": ops.gelu_tanh,
    "relu": ops.relu,
    "silu": ops.silu,
}


class BertSettings(EncoderSettings):
    HARMLESS = (
        *EncoderSettings.HARMLESS,
        *("directionality", "pooler_*"),  # notes in Google's multilingual models, which no code reads
        *("_num_labels", "sbert_ce_*", "sentence_transformers"),  # they concern a classifier
    )

    layers: PositiveInt = keys("num_hidden_layers", "block_count")
    width: PositiveInt = keys("hidden_size", "embedding_length")
    hidden: PositiveInt = keys("intermediate_size", "feed_forward_length")
    heads: PositiveInt = keys("num_attention_heads", "attention.head_count")
    eps: float = keys("layer_norm_eps", "attention.layer_norm_epsilon", default=1e-12, ge=0)
    activation: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"] = keys("hidden_act", default="gelu")
    trained_length: PositiveInt = keys("max_position_embeddings", "context_length")
    token_types: PositiveInt = keys("type_vocab_size")
    pad_id: NonNegativeInt = keys("pad_token_id")
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    causal: Literal[False] = keys("is_causal", "attention.causal", default=False)


class Bert(Architecture):
    NAME, TOKENIZER, MODEL_TYPES = "BERT", "bert", ("bert", *_ROBERTAS)
    NAMINGS = (
        Naming(r"encoder\.layer\.0\.attention\.self\.query\.", "encoder.layer.{}.", _HF),
        Naming(r"^blk\.0\.attn_output_norm\.", "blk.{}.", _LLAMA_CPP, is_llama_cpp=True),
    )
    NEEDS_SETTINGS = True
    TASK_HEADS = ("classifier.*", "qa_outputs.*", "cls.weight", "cls.bias", "cls.output.*")
    settings: BertSettings

    @classmethod
    def contradiction(cls, checkpoint: Checkpoint, naming: Naming) -> str | None:
        other = "bert" if text_model_type(checkpoint) in _ROBERTAS else "roberta"
        if other in checkpoint.prefix.split("."):
            return f"has tensors whose names start with {checkpoint.prefix!r}"
        return None

    def configure(self) -> None:
        found = self.checkpoint
        if not found.declared:
            raise ModelFileError(
                f"{found.source} has the tensors of BERT, which do not show its heads or how it numbers positions; "
                f"{published.ADVICE}"
            )
        # llama.cpp calls a RoBERTa "bert", and cuts the rows before its first position from the table.
        self.takes_position_ids = text_model_type(found) in _ROBERTAS
        self._token_types_are_flat = found.is_gguf and found.rank(self.name("token_types")) == 1

        hidden, width = found.shape(self.name("up", 0), 2)
        measured = {
            "layers": self.count_layers(),
            "width": width,
            "hidden": hidden,
            "trained_length": found.shape(self.name("positions"), 2)[0],
            "token_types": 1 if self._token_types_are_flat else found.shape(self.name("token_types"), 2)[0],
        }
        defaults = {"pad_id": 1 if self.takes_position_ids else 0}
        if not found.is_gguf:
            defaults["heads"] = 12
        self.settings = s = self.parse(BertSettings, measured, defaults)
        if s.width % s.heads:
            raise self.bad_setting("heads", f"a width of {s.width} is not {s.heads} whole heads")

        first_position = s.pad_id + 1 if self.takes_position_ids else 0
        if first_position >= s.trained_length:
            raise self.bad_setting("pad_id", f"positions start after it, and there are only {s.trained_length}")
        self.max_tokens = s.trained_length - first_position

    def name(self, part: str, layer: int | None = None, kind: str = "weight") -> str:
        old_name = super().name(part, layer, _TENSORFLOW_KINDS[kind])
        return old_name if old_name in self.checkpoint else super().name(part, layer, kind)

    def spare_tensors(self) -> list[str]:
        return [*super().spare_tensors(), "embeddings.token_type_ids"]  # a buffer of zeros

    @property
    def pad_id(self) -> int:
        return self.settings.pad_id

    def guess_mask(self, ids: np.ndarray) -> np.ndarray:
        return before_trailing_padding(ids, self.pad_id)

    def position_ids(self, ids: np.ndarray) -> np.ndarray:
        """RoBERTa gives padding the position `pad_id`, and counts the other tokens from there."""
        is_real = ids != self.pad_id
        return np.where(is_real, self.pad_id + np.cumsum(is_real, axis=1), self.pad_id)

    def stem_parts(self) -> Parts:
        s = self.settings
        shapes = {
            "tokens": (None, s.width),
            "positions": (s.trained_length, s.width),
            "token_types": (s.width,) if self._token_types_are_flat else (s.token_types, s.width),
        }
        tables = {part: (self.name(part), shape) for part, shape in shapes.items()}
        return {**tables, **self.biased_parts({"embedding_norm": (s.width,)})}

    def layer_parts(self, index: int) -> Parts:
        s = self.settings
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys("qkvo", (s.width, s.width))
        shapes |= {"up": (s.hidden, s.width), "down": (s.width, s.hidden)}
        shapes |= {"attention_norm": (s.width,), "ffn_norm": (s.width,)}
        return self.biased_parts(shapes, index)

    def head_parts(self) -> Parts:
        if self.name("pooler") not in self.checkpoint:
            return {}
        return self.biased_parts({"pooler": (self.settings.width, self.settings.width)})

    def _norm(self, x: Tensor, w: Weights, part: str) -> Tensor:
        return ops.layer_norm(x, w[part], w[f"{part}.bias"], self.settings.eps)

    def stem(self, w: Weights, packed: Packed) -> Tensor:
        positions = packed.inputs["position_ids"] if self.takes_position_ids else packed.positions()
        # A prompt is a single segment, so all its tokens are of the first type.
        token_type = w["token_types"] if self._token_types_are_flat else w["token_types"][0]
        x = super().stem(w, packed) + ops.embedding(positions, w["positions"]) + token_type
        return self._norm(x, w, "embedding_norm")

    def layer(self, index: int, w: Weights, x: Tensor, packed: Packed) -> Tensor:
        s = self.settings
        q, k, v = (split_heads(linear(x, w, part), s.width // s.heads) for part in "qkv")
        x = self._norm(x + linear(packed.attend(q, k, v), w, "o"), w, "attention_norm")
        h = _ACTIVATIONS[s.activation](linear(x, w, "up"))
        return self._norm(x + linear(h, w, "down"), w, "ffn_norm")

    def head(self, w: Weights, x: Tensor, packed: Packed) -> dict[str, Tensor]:
        if "pooler" not in w:
            return {LAST: x}
        first_rows = np.cumsum([0, *packed.lengths[:-1]])
        return {LAST: x, "pooler_output": ops.tanh(linear(ops.embedding(first_rows, x), w, "pooler"))}
