"""Gemma 3's text model: a Llama with norms after each branch too, and a sliding window in most layers."""

from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from meta_backend.graph import ops
from meta_backend.graph.tracing import Tensor
from meta_backend.models.architecture import Naming, Packed, Weights, keys, linear
from meta_backend.models.llama import HF, LLAMA_CPP, Llama, LlamaSettings

_NORMS = ("post_attention_norm", "ffn_norm", "post_ffn_norm")
_HF_NORMS = ("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
_HF = HF | dict(zip(_NORMS, _HF_NORMS, strict=True))
_LLAMA_CPP = LLAMA_CPP | {"post_attention_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm"}
_LAYERS_OF_27B, _SCALAR_OF_27B, _WIDTH_OF_4B = 62, 168, 2560


class GemmaSettings(LlamaSettings):
    theta: PositiveFloat = keys("rope_theta", "rope.freq_base", default=1e6)
    local_theta: PositiveFloat = keys("rope_local_base_freq", "rope.freq_base_swa", default=1e4)
    period: PositiveInt = keys("sliding_window_pattern", "_sliding_window_pattern", default=6)
    query_scalar: PositiveFloat = keys("query_pre_attn_scalar")
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal[False] = False
    attn_logit_softcapping: None = None


class Gemma3(Llama):
    NAME, MODEL_TYPES = "Gemma 3", ("gemma3", "gemma3_text")
    NAMINGS = (
        Naming(r"layers\.0\.(pre|post)_feedforward_layernorm\.", "layers.{}.", _HF),
        Naming(r"^blk\.0\.post_(ffw|attention)_norm\.", "blk.{}.", _LLAMA_CPP, is_llama_cpp=True),
    )
    settings: GemmaSettings

    def read_settings(self, sizes: dict[str, Any]) -> GemmaSettings:
        (head_dim,) = self.checkpoint.shape(self.name("q_norm", 0), 1)
        # Only config.json gives this.
        sizes["query_scalar"] = _SCALAR_OF_27B if sizes["layers"] == _LAYERS_OF_27B else head_dim
        if not self.checkpoint.declared:
            is_small = sizes["width"] < _WIDTH_OF_4B
            sizes |= {"window": 512} if is_small else {"window": 1024, "scaling": "linear", "factor": 8}
        elif not self.naming.is_llama_cpp:
            sizes["window"] = 4096
        return self.parse(GemmaSettings, **sizes)

    def rotation(self, windowed: bool) -> dict[str, Any]:
        given = self.settings.rotation
        if windowed:
            return {"rope_theta": self.settings.local_theta, **given.get("sliding_attention", {})}
        return {**super().rotation(windowed), **given.get("full_attention", {})}

    def window(self, index: int) -> int | None:
        return super().window(index) if self.settings.layer_types or (index + 1) % self.settings.period else None

    def gain(self, weight: Tensor) -> Tensor:
        return weight if self.naming.is_llama_cpp else weight + 1  # llama.cpp's converter has added it

    def stem(self, w: Weights, packed: Packed) -> Tensor:
        return super().stem(w, packed) * self.settings.width**0.5

    def layer(self, index: int, w: Weights, x: Tensor, packed: Packed) -> Tensor:
        h = self.attend(index, w, self.norm(x, w, "attention_norm"), packed, self.settings.query_scalar**-0.5)
        x += self.norm(h, w, "post_attention_norm")
        h = self.norm(x, w, "ffn_norm")
        h = linear(ops.gelu_tanh(linear(h, w, "gate")) * linear(h, w, "up"), w, "down")
        return x + self.norm(h, w, "post_ffn_norm")
