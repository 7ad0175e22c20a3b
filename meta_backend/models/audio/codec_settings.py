"""The settings of the Qwen3-TTS 12 Hz codec, from its config.json or from a GGUF's metadata.

Sizes are measured on the tensors. A file need not declare them, but those that it declares must agree.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import AliasChoices, AliasPath, Field, PositiveFloat, PositiveInt

from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import Settings, bad_setting, keys, read_settings

SAMPLE_RATE = 24000
CPP_ARCHITECTURE = "qwen3-tts-tokenizer"
"""Of the GGUF files of both qwen3-tts.cpp and qwentts.cpp."""

_BOOKKEEPING = (
    "_name_or_path", "_attn_implementation*", "architectures", "dtype", "model_type", "output_attentions",
    "output_hidden_states", "return_dict", "torch_dtype", "transformers_version", "use_cache",
)  # fmt: skip
# Positions are computed for any length, so their declared limit plays no part.
_UNUSED_BY_TRANSFORMER = ("attention_dropout", "initializer_range", "layer_scale_initial*", "max_position_embeddings")


class WholeSettings(Settings):
    """Those that belong to neither half."""

    HARMLESS = (*_BOOKKEEPING, "frame_rate")

    input_sample_rate: Literal[24000] = 24000
    output_sample_rate: Literal[24000] = 24000
    sample_rate: Literal[24000] = 24000
    # qwen-tts cuts its results to the lengths that these two give.
    decode_upsample_rate: PositiveInt | None = None
    encode_downsample_rate: PositiveInt | None = None
    encoder_valid_num_quantizers: PositiveInt | None = None


class TransformerSettings(Settings):
    """What the two halves have in common."""

    head_dim: PositiveInt | None = None
    rope_theta: PositiveFloat = Field(
        1e4, validation_alias=AliasChoices("rope_theta", AliasPath("rope_parameters", "rope_theta"))
    )
    rope_type: Literal["default"] = Field(
        "default",
        validation_alias=AliasChoices(
            AliasPath("rope_scaling", "rope_type"),
            AliasPath("rope_scaling", "type"),
            AliasPath("rope_parameters", "rope_type"),
        ),
    )
    partial_rotary_factor: Literal[1] = 1
    attention_bias: Literal[False] = False
    is_causal: Literal[True] = True
    eps: float = keys("rms_norm_eps", "norm_eps", default=1e-5, ge=0)
    sliding_window: PositiveInt | None
    """None would mean no limit, which is refused."""

    codebook_dim: int | None = None
    codebook_size: int | None = None
    hidden_size: int | None = None
    intermediate_size: int | None = None
    num_attention_heads: PositiveInt | None = keys("num_attention_heads", "num_heads", default=None)
    num_hidden_layers: int | None = keys("num_hidden_layers", "num_layers", default=None)
    num_key_value_heads: int | None = None
    num_quantizers: int | None = keys("num_quantizers", "num_codebooks", default=None)
    upsampling_ratios: list[int] | None = None


class CodecDecoderSettings(TransformerSettings):
    # qwen-tts's decoder reads none of the last four.
    HARMLESS = (
        *_BOOKKEEPING, *_UNUSED_BY_TRANSFORMER,
        "codebook_dim_internal", "num_semantic_quantizers", "semantic_codebook_size", "vector_quantization_hidden_dim*",
    )  # fmt: skip

    hidden_act: Literal["silu", "swish"] = "silu"
    sliding_window: PositiveInt | None = 72

    decoder_dim: int | None = None
    latent_dim: int | None = None
    upsample_rates: list[int] | None = None


class CodecEncoderSettings(TransformerSettings):
    # Dilation grows only from a second residual layer on. The last two belong to Mimi's decoder, which is not used.
    HARMLESS = (*_BOOKKEEPING, *_UNUSED_BY_TRANSFORMER, "dilation_growth_rate", "trim_right_ratio", "upsample_groups")

    hidden_act: Literal["gelu"] = "gelu"
    sliding_window: PositiveInt | None = 250
    audio_channels: Literal[1] = 1
    num_residual_layers: Literal[1] = 1
    num_semantic_quantizers: Literal[1] = 1
    pad_mode: Literal["constant"] = "constant"
    sampling_rate: Literal[24000] = 24000
    use_causal_conv: Literal[True] = True
    use_conv_shortcut: Literal[False] = False
    use_streaming: Literal[False] = False

    compress: int | None = None
    frame_rate: float | None = keys("_frame_rate", "frame_rate", default=None)
    kernel_size: int | None = None
    last_kernel_size: int | None = None
    num_filters: int | None = None
    residual_kernel_size: int | None = None
    valid_quantizers: int | None = None
    vector_quantization_hidden_dimension: int | None = keys(
        "vector_quantization_hidden_dimension", "vector_quantization_hidden_dim", default=None
    )


class CodecSettings(NamedTuple):
    whole: WholeSettings
    decoder: CodecDecoderSettings
    encoder: CodecEncoderSettings


def read_codec_settings(checkpoint: Checkpoint) -> CodecSettings:
    document = _as_config(checkpoint) if checkpoint.is_gguf else dict(checkpoint.settings)
    decoder, encoder = (_take_half(document, name, checkpoint) for name in ("decoder_config", "encoder_config"))
    if checkpoint.is_gguf or not decoder:
        # A file of the decoder alone has its settings at the top. So has qwen3-tts.cpp, for some of them.
        own = {*WholeSettings.model_fields, *WholeSettings.HARMLESS}
        decoder = {key: document.pop(key) for key in list(document) if key not in own} | decoder
    # Every key that these two converters write is known.
    strict = checkpoint.declared == CPP_ARCHITECTURE
    return CodecSettings(
        read_settings(WholeSettings, document, checkpoint.source, strict=strict),
        read_settings(CodecDecoderSettings, decoder, f"the decoder of {checkpoint.source}", strict=strict),
        read_settings(CodecEncoderSettings, encoder, f"the encoder of {checkpoint.source}", strict=strict),
    )


def check_sizes(settings: Settings, source: str, **measured: object) -> None:
    """Refuse a size that `settings` declares, if the tensors have another."""
    for name, size in measured.items():
        declared = getattr(settings, name)
        if declared is not None and declared != size:
            alias = type(settings).model_fields[name].validation_alias
            names = " or ".join(map(str, alias.choices)) if isinstance(alias, AliasChoices) else name
            raise bad_setting(source, names, f"it is {declared}, but the tensors call for {size}")


def _take_half(document: dict[str, Any], name: str, checkpoint: Checkpoint) -> dict[str, Any]:
    half = document.pop(name, None) or {}
    if not isinstance(half, Mapping):
        raise bad_setting(checkpoint.source, name, "it must be a JSON object")
    return dict(half)


def _as_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """A GGUF's settings, nested as in config.json. Keys outside the architecture's own only describe the file."""
    config: dict[str, Any] = {}
    halves: dict[str, dict[str, Any]] = {"decoder": {}, "encoder": {}}
    prefix = f"{checkpoint.declared}."
    for key, stored in checkpoint.settings.items():
        if key.startswith(prefix):
            value = stored.tolist() if isinstance(stored, np.ndarray) else stored
            half, _, inner = key.removeprefix(prefix).partition(".")
            if half in halves:
                halves[half][inner] = value
            else:
                config[key.removeprefix(prefix)] = value
    return config | {f"{half}_config": settings for half, settings in halves.items()}
