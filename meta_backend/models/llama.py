"""Llama-style decoders, used as encoders: Llama, Mistral, Qwen2 (biases), Qwen2.5-VL's text and Qwen3 (head norms)."""

from typing import Any, ClassVar, Literal

import pydantic
from pydantic import PositiveFloat, PositiveInt

from meta_backend.errors import ModelFileError
from meta_backend.graph import head_ops, ops
from meta_backend.graph.tracing import Tensor
from meta_backend.models import rotary
from meta_backend.models.architecture import (
    LAST,
    Architecture,
    Naming,
    Packed,
    Parts,
    Settings,
    Weights,
    by_tool,
    keys,
    linear,
)

# Our name: those of transformers and llama.cpp.
_NAMES = {
    "tokens": ("embed_tokens", "token_embd"),
    "attention_norm": ("input_layernorm", "attn_norm"),
    **{part: (f"self_attn.{part}_proj", f"attn_{part}") for part in "qkv"},
    **{part: (f"self_attn.{part}", f"attn_{part}") for part in ("q_norm", "k_norm")},
    "o": ("self_attn.o_proj", "attn_output"),
    "ffn_norm": ("post_attention_layernorm", "ffn_norm"),
    **{part: (f"mlp.{part}_proj", f"ffn_{part}") for part in ("gate", "up", "down")},
    "final_norm": ("norm", "output_norm"),
}
HF, LLAMA_CPP = by_tool(_NAMES)

# Shapes do not tell these, so a file without settings is taken for the model that diffusion pipelines use.
_QWEN = {"theta": 1e6, "eps": 1e-6}
_BY_VOCABULARY: dict[int, dict[str, Any]] = {
    131072: {"theta": 1e9, "eps": 1e-5, "layers": 40},  # Mistral Small 3.2, which may come without its last layers
    128256: {"theta": 5e5, "eps": 1e-5, "rotation": {"rope_type": "llama3", "factor": 8}},  # Llama 3.1
    128320: {"theta": 5e5, "eps": 1e-5},  # LLaVA's Llama 3
}
_USUAL_HEAD_DIM = 128


class LlamaSettings(Settings):
    layers: PositiveInt = keys("num_hidden_layers", "block_count")
    width: PositiveInt = keys("hidden_size", "embedding_length")
    hidden: PositiveInt = keys("intermediate_size", "feed_forward_length")
    heads: PositiveInt | None = keys("num_attention_heads", "attention.head_count", default=None)
    kv_heads: PositiveInt | None = keys("num_key_value_heads", "attention.head_count_kv", default=None)
    eps: float = keys("rms_norm_eps", "attention.layer_norm_rms_epsilon", default=1e-6, ge=0)
    theta: PositiveFloat = keys("rope_theta", "rope.freq_base", default=1e4)
    rotation: dict[str, Any] = keys("rope_parameters", "rope_scaling", default={})
    scaling: str = keys("rope.scaling.type", default="default")
    factor: PositiveFloat = keys("rope.scaling.factor", default=1)
    window: PositiveInt | None = keys("sliding_window", "attention.sliding_window", default=None)
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    hidden_act: Literal["silu"] = "silu"


class Llama(Architecture):
    NAME, TOKENIZER = "Llama", "decoder"
    MODEL_TYPES: ClassVar[tuple[str, ...]] = (
        *("llama", "mistral", "mistral3", "qwen2", "qwen3"),
        *("qwen2vl", "qwen2_5_vl", "qwen2_5_vl_text"),
    )
    NAMINGS = (
        Naming(r"layers\.0\.(input_layernorm|mlp\.gate_proj)\.", "layers.{}.", HF),
        Naming(r"^blk\.0\.(attn_norm|ffn_gate)\.", "blk.{}.", LLAMA_CPP, is_llama_cpp=True),
    )
    settings: LlamaSettings

    def configure(self) -> None:
        found = self.checkpoint
        (width, hidden), (inner, _) = found.shape(self.name("down", 0), 2), found.shape(self.name("q", 0), 2)
        self.settings = s = self.read_settings({"layers": self.count_layers(), "width": width, "hidden": hidden})
        self._norms_heads = any(self.name(part, 0) in found for part in ("q_norm", "k_norm"))
        self._biased = [part for part in (*"qkvo", "gate", "up", "down") if self.name(part, 0, "bias") in found]
        if {*"qkv"} & {*self._biased}:
            self._biased += [*"qkv"]
        usual = found.shape(self.name("q_norm", 0), 1)[0] if self._norms_heads else _USUAL_HEAD_DIM
        self.head_dim = inner // s.heads if s.heads else usual
        self.heads = s.heads or inner // usual
        self.kv_heads = s.kv_heads or found.shape(self.name("k", 0), 2)[0] // max(self.head_dim, 1)
        if not (self.heads and self.head_dim and self.kv_heads) or self.head_dim % 2 or self.heads % self.kv_heads:
            raise ModelFileError(
                f"{found.source}: tensor {self.name('q', 0)!r} is not {self.heads} heads of an even width, in groups "
                f"for {self.kv_heads} key heads; it is damaged or mislabelled"
            )
        # llama.cpp reorders the rows of Llama's Q and K, and stores Llama 3's slowing down as a tensor.
        self._adjacent = self.naming.is_llama_cpp and not self._norms_heads and "qwen" not in str(found.declared)
        self._slowed = found.floats("rope_freqs.weight", (self.head_dim // 2,)) if "rope_freqs.weight" in found else 1
        try:
            self._rotations = {windowed: rotary.Rotation(**self.rotation(windowed)) for windowed in (False, True)}
        except (pydantic.ValidationError, TypeError) as error:
            reason = " ".join(str(error).splitlines()[1:3]).partition(" [")[0]
            raise ModelFileError(f"{found.source} has unsupported RoPE settings: {reason}") from None

    def read_settings(self, sizes: dict[str, Any]) -> LlamaSettings:
        found = self.checkpoint
        if found.declared:
            return self.parse(LlamaSettings, **sizes)
        is_qwen = self.name("q_norm", 0) in found or self.name("q", 0, "bias") in found
        if not (known := _QWEN if is_qwen else _BY_VOCABULARY.get(found.shape(self.name("tokens"), 2)[0])):
            raise ModelFileError(f"{found.source} does not say how it encodes positions; put its config.json beside it")
        return self.parse(LlamaSettings, **sizes | known)

    def rotation(self, windowed: bool) -> dict[str, Any]:
        s = self.settings
        return {"kind": s.scaling, "factor": s.factor, "rope_theta": s.theta, **s.rotation}

    def window(self, index: int) -> int | None:
        s = self.settings
        if s.layer_types:
            return s.window if s.layer_types[index % len(s.layer_types)] == "sliding_attention" else None
        return s.window if s.use_sliding_window and index >= s.max_window_layers else None

    def stem_parts(self) -> Parts:
        return {"tokens": (self.name("tokens"), (None, self.settings.width))}

    def layer_parts(self, index: int) -> Parts:
        s, inner, shared = self.settings, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {"q": (inner, s.width), "k": (shared, s.width), "v": (shared, s.width), "o": (s.width, inner)}
        shapes |= {"gate": (s.hidden, s.width), "up": (s.hidden, s.width), "down": (s.width, s.hidden)}
        norms = {part: (s.width,) for part in self.naming.names if part.endswith(("attention_norm", "ffn_norm"))}
        norms |= dict.fromkeys(("q_norm", "k_norm") if self._norms_heads else (), (self.head_dim,))
        biases = {f"{part}.bias": (self.name(part, index, "bias"), shapes[part][:1]) for part in self._biased}
        return {part: (self.name(part, index), shape) for part, shape in (*shapes.items(), *norms.items())} | biases

    def head_parts(self) -> Parts:
        return {"final_norm": (self.name("final_norm"), (self.settings.width,))}

    def gain(self, weight: Tensor) -> Tensor:
        return weight

    def norm(self, x: Tensor, w: Weights, part: str) -> Tensor:
        return ops.rms_norm(x, self.gain(w[part]), self.settings.eps)

    def attend(self, index: int, w: Weights, h: Tensor, packed: Packed, scale: float) -> Tensor:
        window, lengths = self.window(index), packed.lengths
        rotation = self._rotations[window is not None]

        def make_turns() -> Tensor:
            speeds = rotation.frequencies(self.head_dim) / self._slowed
            return ops.constant(rotary.turns(packed.positions(), speeds), h)

        turns = packed.once(rotation, make_turns)
        bias = packed.once(window, lambda: head_ops.causal_bias(h, lengths, self.heads, window))
        q, k, v = (linear(h, w, part) for part in "qkv")
        if self._norms_heads:
            q = head_ops.head_norm(q, self.gain(w["q_norm"]), self.settings.eps)
            k = head_ops.head_norm(k, self.gain(w["k_norm"]), self.settings.eps)
        q, k = head_ops.rope(q, turns, self._adjacent), head_ops.rope(k, turns, self._adjacent)
        h = head_ops.attention(q, k, v, bias, packed.inputs["key_mask"], lengths=lengths, scale=scale, causal=True)
        return linear(h, w, "o")

    def layer(self, index: int, w: Weights, x: Tensor, packed: Packed) -> Tensor:
        x += self.attend(index, w, self.norm(x, w, "attention_norm"), packed, self.head_dim**-0.5)
        h = self.norm(x, w, "ffn_norm")
        return x + linear(ops.silu(linear(h, w, "gate")) * linear(h, w, "up"), w, "down")

    def head(self, w: Weights, x: Tensor, packed: Packed) -> dict[str, Tensor]:
        return {LAST: self.norm(x, w, "final_norm")}
