"""The encoder of T5 1.0 (ReLU), T5 1.1 (gated GELU) and UMT5 (a bias table in every layer)."""

from collections.abc import Mapping, Sequence

import numpy as np
import pydantic
from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from meta_backend.errors import ModelFileError
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.graph import head_ops, ops
from meta_backend.graph.tracing import Tensor

_ARCHITECTURES = {"huggingface": ("t5", "mt5", "umt5"), "gguf": ("t5", "t5encoder")}

# Our name: the names in a Hugging Face checkpoint and in a GGUF.
_LAYER_TENSORS = {
    "attention_norm": ("0.layer_norm", "attn_norm"),
    "q": ("0.SelfAttention.q", "attn_q"),
    "k": ("0.SelfAttention.k", "attn_k"),
    "v": ("0.SelfAttention.v", "attn_v"),
    "o": ("0.SelfAttention.o", "attn_o"),
    "bias": ("0.SelfAttention.relative_attention_bias", "attn_rel_b"),
    "ffn_norm": ("1.layer_norm", "ffn_norm"),
    "gate": ("1.DenseReluDense.wi_0", "ffn_gate"),
    "up": ("1.DenseReluDense.wi_1", "ffn_up"),
    "wi": ("1.DenseReluDense.wi", "ffn_up"),
    "down": ("1.DenseReluDense.wo", "ffn_down"),
}


class Settings(pydantic.BaseModel):
    """Under the keys of config.json or of a GGUF. The defaults are those of transformers."""

    layers: PositiveInt = Field(6, validation_alias=AliasChoices("num_layers", "block_count"))
    width: PositiveInt = Field(512, validation_alias=AliasChoices("d_model", "embedding_length"))
    hidden: PositiveInt = Field(2048, validation_alias=AliasChoices("d_ff", "feed_forward_length"))
    heads: PositiveInt = Field(8, validation_alias=AliasChoices("num_heads", "attention.head_count"))
    head_dim: PositiveInt = Field(64, validation_alias=AliasChoices("d_kv", "attention.key_length"))
    eps: float = Field(
        1e-6, ge=0, validation_alias=AliasChoices("layer_norm_epsilon", "attention.layer_norm_rms_epsilon")
    )
    buckets: int = Field(
        32, ge=4, validation_alias=AliasChoices("relative_attention_num_buckets", "attention.relative_buckets_count")
    )
    max_distance: PositiveInt = Field(128, validation_alias="relative_attention_max_distance")
    pad_id: NonNegativeInt = Field(0, validation_alias=AliasChoices("pad_token_id", "tokenizer.ggml.padding_token_id"))
    end_id: NonNegativeInt = Field(1, validation_alias=AliasChoices("eos_token_id", "tokenizer.ggml.eos_token_id"))
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None


def read_settings(checkpoint: Checkpoint) -> Settings:
    found = checkpoint.settings
    architecture = str(found.get("general.architecture" if checkpoint.flavour == "gguf" else "model_type"))
    if architecture not in _ARCHITECTURES[checkpoint.flavour]:
        raise ModelFileError(
            f"{checkpoint.source} has the unsupported architecture {architecture!r}; "
            f"supported: {', '.join(_ARCHITECTURES[checkpoint.flavour])}"
        )
    given = {key.removeprefix(f"{architecture}."): value for key, value in found.items() if value is not None}
    if "enc.blk.0.ffn_gate.weight" in checkpoint or architecture in ("mt5", "umt5"):
        given.setdefault("feed_forward_proj", "gated-gelu")
    try:
        settings = Settings.model_validate(given)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise ModelFileError(f"{checkpoint.source} has a bad setting {fault['loc'][0]!r}: {fault['msg']}") from None
    activation = {"relu": "relu", "gated-gelu": "gelu_new"}.get(settings.feed_forward_proj)
    if activation is None or settings.dense_act_fn not in (None, activation):
        named = settings.dense_act_fn or settings.feed_forward_proj
        raise ModelFileError(
            f"{checkpoint.source} has the unsupported activation {named!r}; supported: relu, gated-gelu"
        )
    return settings


class T5Encoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.settings = s = read_settings(checkpoint)
        is_gguf, inner = checkpoint.flavour == "gguf", s.heads * s.head_dim

        def name(layer: int, part: str) -> str:
            prefix = f"enc.blk.{layer}" if is_gguf else f"encoder.block.{layer}.layer"
            return f"{prefix}.{_LAYER_TENSORS[part][is_gguf]}.weight"

        shapes = {"attention_norm": (s.width,), "bias": (s.buckets, s.heads), "ffn_norm": (s.width,)}
        shapes |= dict.fromkeys("qkv", (inner, s.width)) | {"o": (s.width, inner), "down": (s.width, s.hidden)}
        shapes |= dict.fromkeys(["wi"] if s.feed_forward_proj == "relu" else ["gate", "up"], (s.hidden, s.width))
        bias_per_layer = name(1, "bias") in checkpoint if is_gguf else checkpoint.settings["model_type"] == "umt5"
        tables = ["token_embd.weight"] if is_gguf else ["encoder.embed_tokens.weight", "shared.weight"]

        self._table = next((table for table in tables if table in checkpoint), tables[-1])
        self._final_norm = "enc.output_norm.weight" if is_gguf else "encoder.final_layer_norm.weight"
        self._layers: list[dict[str, str]] = []
        self.weights = {self._table: checkpoint.require(self._table, (None, s.width))}
        for layer in range(s.layers):
            names = {part: name(0 if part == "bias" and not bias_per_layer else layer, part) for part in shapes}
            self.weights |= {names[part]: checkpoint.require(names[part], shape) for part, shape in shapes.items()}
            self._layers.append(names)
        self.weights[self._final_norm] = checkpoint.require(self._final_norm, (s.width,))
        if name(s.layers, "q") in checkpoint:
            raise ModelFileError(
                f"{checkpoint.source} is mislabelled: it has more layers than the {s.layers} it declares"
            )
        self.vocabulary = self.weights[self._table].type.shape[0]

        # Each side has half the buckets: one for each short distance, then logarithmically wider ones.
        exact = s.buckets // 4
        growth = np.arange(s.buckets // 2 - exact) / (s.buckets // 2 - exact)
        wide = np.ceil(exact * (s.max_distance / exact) ** growth - 1e-9)
        self._bucket_starts = np.concatenate([np.arange(exact), wide])

    @property
    def horizon(self) -> int:
        """From this distance on, all positions look alike."""
        return int(self._bucket_starts[-1])

    def forward(self, w: Mapping[str, Tensor], input_ids: Tensor, key_mask: Tensor, lengths: Sequence[int]) -> Tensor:
        """Hidden states for sequences of `lengths` tokens, packed one after another."""
        offsets, eps = np.arange(1 - max(lengths), max(lengths)), self.settings.eps
        buckets = np.searchsorted(self._bucket_starts, abs(offsets), "right") - 1
        buckets += (offsets > 0) * (self.settings.buckets // 2)
        biases: dict[str, Tensor] = {}

        x = ops.embedding(input_ids, w[self._table])
        for names in self._layers:
            layer = {part: w[name] for part, name in names.items()}
            if names["bias"] not in biases:
                biases[names["bias"]] = ops.embedding(buckets, layer["bias"])
            h = ops.rms_norm(x, layer["attention_norm"], eps)
            q, k, v = (ops.linear(h, layer[part]) for part in "qkv")
            h = head_ops.attention(q, k, v, biases[names["bias"]], key_mask, lengths=lengths, scale=1.0)
            x = x + ops.linear(h, layer["o"])

            h = ops.rms_norm(x, layer["ffn_norm"], eps)
            if "gate" in layer:
                h = ops.gelu_tanh(ops.linear(h, layer["gate"])) * ops.linear(h, layer["up"])
            else:
                h = ops.relu(ops.linear(h, layer["wi"]))
            x = x + ops.linear(h, layer["down"])
        return ops.rms_norm(x, w[self._final_norm], eps)
