"""The settings of Llama-style decoders, and how the families among them differ."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import PositiveFloat, PositiveInt

from meta_backend.io.checkpoints.settings import keys
from meta_backend.models.text.encoder_settings import EncoderSettings


class Family(NamedTuple):
    """What a `model_type` implies in transformers."""

    defaults: Mapping[str, Any]
    """The values of the settings that a config.json leaves out."""
    head_norms: bool = False
    """It normalises each head of Q and K."""
    deepstack: bool = False
    """Its vision tower has tensors called `deepstack`."""
    windows: Literal["never", "always", "if asked"] = "never"
    """Whether `sliding_window` counts. "if asked" means that it takes `use_sliding_window`."""


_UNBIASED = {"attention_bias": False, "mlp_bias": False}
_QWEN = {"mlp_bias": False, "window": 4096, "max_window_layers": 28}
_MISTRAL = Family(_UNBIASED | {"heads": 32, "window": 4096}, windows="always")
_QWEN2_VL = Family(_QWEN | {"heads": 64, "theta": 1e6, "eps": 1e-5, "max_window_layers": 80}, windows="if asked")
_QWEN3_VL = Family(_UNBIASED | {"theta": 5e5}, head_norms=True, deepstack=True)

FAMILIES = {
    "llama": Family(_UNBIASED | {"heads": 32, "trained_length": 2048}),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "mistral3": _MISTRAL,
    "qwen2": Family(_QWEN | {"heads": 32}, windows="if asked"),
    "qwen2vl": _QWEN2_VL,
    "qwen2_vl": _QWEN2_VL,
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": Family(_QWEN | _UNBIASED, head_norms=True, windows="if asked"),
    "qwen3vl": _QWEN3_VL,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_text": _QWEN3_VL,
}


class LlamaSettings(EncoderSettings):
    # These qualify a kind of RoPE scaling that is refused by its own name.
    HARMLESS: ClassVar[tuple[str, ...]] = (
        *EncoderSettings.HARMLESS,
        "rope.scaling.finetuned",
        "rope.scaling.original_*",
        "rope.scaling.yarn_*",
    )

    layers: PositiveInt = keys("num_hidden_layers", "block_count")
    width: PositiveInt = keys("hidden_size", "embedding_length")
    hidden: PositiveInt = keys("intermediate_size", "feed_forward_length")
    heads: PositiveInt | None = keys("num_attention_heads", "attention.head_count", default=None)
    kv_heads: PositiveInt | None = keys("num_key_value_heads", "attention.head_count_kv", default=None)
    head_dim: PositiveInt | None = keys("head_dim", "attention.key_length", default=None)
    value_dim: PositiveInt | None = keys("attention.value_length", default=None)
    rotated_dim: PositiveInt | None = keys("rope.dimension_count", default=None)
    eps: float = keys("rms_norm_eps", "attention.layer_norm_rms_epsilon", default=1e-6, ge=0)
    causal: bool = keys("is_causal", "attention.causal", default=True)

    attention_bias: bool = True
    """If true, the tensors show which projections have a bias."""
    mlp_bias: bool = True

    theta: PositiveFloat = keys("rope_theta", "rope.freq_base", default=1e4)
    rope_parameters: dict[str, Any] = {}  # noqa: RUF012
    rope_scaling: dict[str, Any] = {}  # noqa: RUF012
    original_max_position_embeddings: PositiveInt | None = None
    scaling: Literal["linear", "none"] = keys("rope.scaling.type", default="linear")
    factor: PositiveFloat = keys("rope.scaling.factor", "rope.scale_linear", default=1)

    window: PositiveInt | None = keys("sliding_window", "attention.sliding_window", default=None)
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0

    hidden_act: Literal["silu", "swish"] = "silu"
    partial_rotary_factor: Literal[1] = 1
    rope_interleaved: Literal[False] = False
    rope_gain: Literal[1] = keys("rope.scaling.attn_factor", default=1)
    experts: Literal[0] = keys("expert_count", "expert_used_count", default=0)
    attn_logit_softcapping: None = None

    def rope(self, is_local: bool) -> dict[str, Any]:
        """The RoPE parameters of a layer, in transformers' words. A local layer is one with a sliding window."""
        return self._completed(self.rope_scaling or self.rope_parameters, self.theta)

    def _completed(self, parameters: Mapping[str, Any], theta: float) -> dict[str, Any]:
        """`parameters`, with what they take from the other settings."""
        if not parameters:
            return {"rope_type": self.scaling, "factor": self.factor, "rope_theta": theta}
        completed = {"rope_theta": theta, "original_max_position_embeddings": self.trained_length, **parameters}
        if self.original_max_position_embeddings:
            completed["original_max_position_embeddings"] = self.original_max_position_embeddings
        return completed
