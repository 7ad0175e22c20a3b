"""The settings that every text encoder has, and where config.json and GGUF files keep them."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import pydantic
from pydantic import NonNegativeInt, PositiveInt

from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import Settings, bad_setting, keys, read_settings

_BOOKKEEPING = (
    *("model_type", "architectures", "transformers_version", "_name_or_path", "name_or_path", "_commit_hash"),
    *("prefix", "tokenizer_class", "transformers.js_config", "unsloth_*", "is_llama_config", "auto_map"),
)
_TRAINING = ("*dropout*", "initializer_*", "gradient_checkpointing", "finetuning_task")
# They choose how transformers computes a result, or which results it returns.
_EXECUTION = (
    *("dtype", "torch_dtype", "use_bfloat16", "torchscript", "tf_legacy_loss", "*attn_implementation*"),
    *("use_cache", "cache_implementation", "chunk_size_feed_forward", "pretraining_tp", "return_dict", "output_*"),
)
# We take these from the tensors themselves.
_SHOWN_BY_TENSORS = ("vocab_size", "quantization_config")
# They concern what comes after the hidden states: a head, a decoder, or generating text.
_AFTER_THE_ENCODER = (
    *("id2label", "label2id", "num_labels", "problem_type", "classifier.*", "tie_*", "*logit_scale*"),
    *("final_logit_softcapping", "is_encoder_decoder", "*decoder_*", "add_cross_attention", "cross_attention_*"),
    *("*_token_id", "task_specific_params", "max_length", "min_length", "do_sample", "early_stopping", "temperature"),
    *("top_k", "top_p", "typical_p", "num_beam*", "*_penalty", "*no_repeat_ngram_size", "bad_words_ids", "*_cutoff"),
    *("num_return_sequences", "return_dict_in_generate", "remove_invalid_values", "*suppress_tokens"),
)
# They concern pictures, which a text encoder is never given.
_VISION = (
    *("vision*", "image_*", "mm_*", "mm.*", "*_token_index", "*projector_*", "spatial_merge_size", "ignore_index"),
    *("n_deepstack_layers", "rope.dimension_sections"),
)


class EncoderSettings(Settings):
    """Each field names its key in config.json first, and then its key in a GGUF."""

    HARMLESS: ClassVar[tuple[str, ...]] = (
        *_BOOKKEEPING,
        *_TRAINING,
        *_EXECUTION,
        *_SHOWN_BY_TENSORS,
        *_AFTER_THE_ENCODER,
        *_VISION,
    )

    model_type: str | None = None
    layers: PositiveInt
    width: PositiveInt
    eps: float
    pooling_type: NonNegativeInt = 0
    """How llama.cpp makes one vector of a sequence. Zero means that the file does not say."""
    trained_length: PositiveInt | None = keys("max_position_embeddings", "n_positions", "context_length", default=None)
    pruned_heads: dict[str, Any] = pydantic.Field(default={}, max_length=0)
    per_layer_config: dict[str, Any] = pydantic.Field(default={}, max_length=0)
    transformers_weights: None = None


class _WrapperSettings(Settings):
    """What a model of several parts has around its `text_config`."""

    HARMLESS = (*EncoderSettings.HARMLESS, "text_config*", "is_causal", "projection_dim", "hidden_size")

    transformers_weights: None = None


E = TypeVar("E", bound=EncoderSettings)


def read_encoder_settings(kind: type[E], checkpoint: Checkpoint, defaults: Mapping[str, Any]) -> E:
    """The settings of the text model in `checkpoint`. `defaults` stands in for those that it leaves out."""
    found, source = checkpoint.settings, checkpoint.source
    document = text_document(checkpoint)
    if checkpoint.is_gguf:
        return read_settings(kind, document, source, defaults=defaults, strict=True)

    if "text_config" in found:
        _check_wrapper(found, document, source)
    if isinstance(own_code := found.get("auto_map"), dict) and "AutoModel" in own_code:
        warnings.warn(
            f"{source} names code of its own in 'auto_map', which is not run; "
            f"the result is that of transformers' {checkpoint.declared}",
            stacklevel=2,
        )
    return read_settings(kind, document, source, defaults=defaults)


def _check_wrapper(outer: Mapping[str, Any], inner: Mapping[str, Any], source: str) -> None:
    # transformers obeys the outer one only in calls without a mask.
    if outer.get("is_causal") not in (None, inner.get("is_causal", True)):
        raise bad_setting(source, "is_causal", "it must be in 'text_config'")
    own = {key: value for key, value in outer.items() if key not in inner}
    read_settings(_WrapperSettings, own, source)


def text_document(checkpoint: Checkpoint) -> dict[str, Any]:
    """The keys that are about the text model, with no prefix and no nesting."""
    found = checkpoint.settings
    if checkpoint.is_gguf:
        return _gguf_document(found, f"{checkpoint.declared}.")

    # Old CLIPs have both, and transformers prefers the first.
    key = next((key for key in ("text_config_dict", "text_config") if found.get(key) is not None), None)
    if key is None:
        return found
    if not isinstance(found[key], dict):
        raise bad_setting(checkpoint.source, key, "it must be a JSON object")
    return found[key]


def text_model_type(checkpoint: Checkpoint) -> str | None:
    """The architecture of the text model. A model of several parts, such as LLaVA, may wrap any."""
    return checkpoint.declared and str(text_document(checkpoint).get("model_type") or checkpoint.declared)


def _gguf_document(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Keys outside the architecture's own, such as `general.*`, describe the file or its tokenizer."""
    document = {
        key.removeprefix(prefix): value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in metadata.items()
        if key.startswith(prefix)
    }
    return document | {"pad_token_id": metadata.get("tokenizer.ggml.padding_token_id")}
