"""Gemma 3's text model: a Llama with norms after each branch too, and a sliding window in most layers."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt, field_validator

from meta_backend import ops
from meta_backend.io.checkpoints.settings import keys
from meta_backend.ir.tracing import Tensor
from meta_backend.models.text import published
from meta_backend.models.text.architecture import Naming, Packed, Weights, linear
from meta_backend.models.text.llama import HF, LLAMA_CPP, Llama
from meta_backend.models.text.llama_settings import Family, LlamaSettings

_NORMS = ("post_attention_norm", "ffn_norm", "post_ffn_norm")
_HF_NORMS = ("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
_HF = HF | dict(zip(_NORMS, _HF_NORMS, strict=True))
_LLAMA_CPP = LLAMA_CPP | {"post_attention_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm"}
_LAYERS_OF_27B, _SCALAR_OF_27B, _WIDTH_OF_4B = 62, 168, 2560
_LAYER_TYPES = ("full_attention", "sliding_attention")
_FAMILY = Family({"window": 4096, "query_scalar": 256, "attention_bias": False}, head_norms=True, windows="always")


class GemmaSettings(LlamaSettings):
    # transformers saves this, but does not read it back.
    HARMLESS = (*LlamaSettings.HARMLESS, "_sliding_window_pattern")

    theta: PositiveFloat = keys("rope_theta", "rope.freq_base", "rope.global.freq_base", default=1e6)
    local_theta: PositiveFloat = keys("rope_local_base_freq", "rope.freq_base_swa", "rope.local.freq_base", default=1e4)
    pattern: PositiveInt | list[bool] = keys("sliding_window_pattern", "attention.sliding_window_pattern", default=6)
    """Every so many layers there is a global one. A GGUF may list the local ones instead."""
    query_scalar: PositiveFloat = keys("query_pre_attn_scalar")
    use_bidirectional_attention: bool = False
    hidden_activation: Literal["gelu_pytorch_tanh", "gelu_new"] = "gelu_pytorch_tanh"
    hidden_act: Literal["gelu_pytorch_tanh", "gelu"] = "gelu_pytorch_tanh"  # type: ignore[assignment]

    @field_validator("rope_parameters")
    @classmethod
    def _is_by_layer_type(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        if not all(key in _LAYER_TYPES and isinstance(value, dict) for key, value in parameters.items()):
            raise ValueError(f"it must have an object for each of {' and '.join(_LAYER_TYPES)}")
        return parameters

    def rope(self, is_local: bool) -> dict[str, Any]:
        if is_local:
            return self._completed(self.rope_parameters.get("sliding_attention") or {"type": "none"}, self.local_theta)
        return self._completed(self.rope_parameters.get("full_attention", {}) | self.rope_scaling, self.theta)


class Gemma3(Llama):
    NAME, SETTINGS = "Gemma 3", GemmaSettings
    MODEL_TYPES = ("gemma3", "gemma3_text")
    FAMILIES = dict.fromkeys(MODEL_TYPES, _FAMILY)
    NAMINGS = (
        Naming(r"layers\.0\.(pre|post)_feedforward_layernorm\.", "layers.{}.", _HF),
        Naming(r"^blk\.0\.post_(ffw|attention)_norm\.", "blk.{}.", _LLAMA_CPP, is_llama_cpp=True),
    )
    settings: GemmaSettings

    def configure(self) -> None:
        super().configure()
        if self.settings.use_bidirectional_attention and "text_config" in self.checkpoint.settings:
            raise self.bad_setting("use_bidirectional_attention", "transformers obeys it only in a text-only model")

    def defaults(self, family: Family | None, sizes: published.Sizes) -> Mapping[str, Any]:
        if family and not self.checkpoint.is_gguf:
            return family.defaults
        # Only config.json gives the scale of the queries.
        (head_dim,) = self.checkpoint.shape(self.name("q_norm", 0), 1)
        scale = {"query_scalar": _SCALAR_OF_27B if self.count_layers() == _LAYERS_OF_27B else head_dim}
        if family:
            return scale
        known = published.SMALL_GEMMA if sizes[0] < _WIDTH_OF_4B else published.LARGE_GEMMA
        return {**scale, **known.settings_for(self.checkpoint.source, sizes)}

    def is_local(self, index: int) -> bool:
        pattern = self.settings.pattern
        if self.settings.layer_types:
            return super().is_local(index)
        if isinstance(pattern, list):
            return index < len(pattern) and pattern[index]
        return (index + 1) % pattern != 0

    def window(self, index: int) -> int | None:
        s = self.settings
        if s.use_bidirectional_attention and s.window and self.is_local(index):
            return s.window // 2 + 1  # the setting counts both sides
        return super().window(index)

    @property
    def causal(self) -> bool:
        return self.settings.causal and not self.settings.use_bidirectional_attention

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
