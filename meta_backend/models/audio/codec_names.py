"""The tensors of the Qwen3-TTS 12 Hz codec, under the names of its Hugging Face checkpoint."""

import dataclasses
import re

from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.models.audio.codec_settings import CPP_ARCHITECTURE

_MODEL_TYPES = ("qwen3_tts_tokenizer_12hz", CPP_ARCHITECTURE, "qwen3-tts-decoder-12hz")

UNUSED_TENSORS = (
    # The projections that each quantizer needs only in the other direction.
    "decoder.quantizer.rvq_*.input_proj.weight",
    "encoder.quantizer.*_quantizer.output_proj.weight",
    # The encoder's codebooks past those that the decoder has, and a flag from training.
    "encoder.quantizer.acoustic_*.codebook.embed_sum",
    "encoder.quantizer.acoustic_*.codebook.cluster_usage",
    "encoder.quantizer.*.initialized",
    "tok_enc.vq_*.initialized",
    # The encoder is a Mimi, whose own decoder the codec replaces.
    "encoder.decoder.*",
    "encoder.decoder_transformer.*",
    "encoder.upsample.*",
)

_RESIDUAL_UNIT = re.compile(r"^(tok_dec\.dec\.\d+\.res\.)(\d+)")
_FIRST_UNIT = 2  # in the checkpoint, where an activation and a convolution come before the units

# From the names of qwen3-tts.cpp and qwentts.cpp. Each applies to the result of those before.
_RENAMES = (
    (r"^tok_dec\.vq_(first|rest)\.(\d+)\.codebook", r"decoder.quantizer.rvq_\1.vq.layers.\2._codebook.embedding_sum"),
    (r"^tok_dec\.vq_(first|rest)\.(\w+_proj)", r"decoder.quantizer.rvq_\1.\2"),
    (r"^tok_dec\.pre_conv", "decoder.pre_conv.conv"),
    (r"^tok_dec\.pre_tfm", "decoder.pre_transformer"),
    (r"^tok_dec\.upsample\.(\d+)\.conv", r"decoder.upsample.\1.0.conv"),
    (r"^tok_dec\.upsample\.(\d+)\.dwconv", r"decoder.upsample.\1.1.dwconv.conv"),
    (r"^tok_dec\.upsample\.(\d+)", r"decoder.upsample.\1.1"),
    (r"^tok_dec\.dec\.(\d+)\.conv_t", r"decoder.decoder.\1.block.1.conv"),
    (r"^tok_dec\.dec\.(\d+)\.res\.(\d+)\.(conv\d)", r"decoder.decoder.\1.block.\2.\3.conv"),
    (r"^tok_dec\.dec\.(\d+)\.res", r"decoder.decoder.\1.block"),
    (r"^tok_dec\.dec\.([1-4])\.snake", r"decoder.decoder.\1.block.0"),
    (r"^tok_dec\.dec\.(\d+)(\.snake)?", r"decoder.decoder.\1"),
    (r"^tok_enc\.conv\.(\d+)", r"encoder.encoder.layers.\1.conv"),
    (r"^tok_enc\.res\.(\d+)\.blk\.(\d+)", r"encoder.encoder.layers.\1.block.\2.conv"),
    (r"^tok_enc\.downsample", "encoder.downsample.conv"),
    (
        r"^tok_enc\.vq_(\w+?)\.(\d+)\.codebook",
        r"encoder.quantizer.\1_residual_vector_quantizer.layers.\2.codebook.embed_sum",
    ),
    (r"^tok_enc\.vq_(\w+?)\.(\w+_proj)", r"encoder.quantizer.\1_residual_vector_quantizer.\2"),
    (r"^(tok_enc\.blk\.\d+)\.ffn_up", r"\1.mlp.fc1"),
    (r"^(tok_enc\.blk\.\d+)\.ffn_down", r"\1.mlp.fc2"),
    (r"^tok_enc\.blk", "encoder.encoder_transformer.layers"),
    (r"\.blk\.", ".layers."),
    (r"\.attn_norm", ".input_layernorm"),
    (r"\.ffn_norm", ".post_attention_layernorm"),
    (r"\.attn_scale", ".self_attn_layer_scale.scale"),
    (r"\.ffn_scale", ".mlp_layer_scale.scale"),
    (r"\.attn_([qkvo])(utput)?\.", r".self_attn.\1_proj."),
    (r"\.ffn_(gate|up|down)", r".mlp.\1_proj"),
)
_DECODER_NAME = re.compile(
    r"decoder\.(quantizer\.rvq_\w+\.(\w+_proj\.weight|vq\.layers\.\d+\._codebook\.\w+)|pre_conv\.conv\.\w+"
    r"|pre_transformer\.(layers\.\d+\.(self_attn|mlp|\w+_layernorm|\w+_layer_scale)\..+|(\w+_proj|norm)\.\w+)"
    r"|upsample\.\d+\.[01]\..+|decoder\.\d+\.(conv\.\w+|alpha|beta|block\.\d+\..+))"
)


def is_codec(checkpoint: Checkpoint) -> bool:
    return checkpoint.declared in _MODEL_TYPES


def is_from_qwentts_cpp(checkpoint: Checkpoint) -> bool:
    """Its converter counts residual units from 0. That of qwen3-tts.cpp keeps the checkpoint's numbers."""
    return any(name.startswith("tok_dec.dec.1.res.0.") for name in checkpoint.tensors)


def with_standard_names(checkpoint: Checkpoint) -> Checkpoint:
    """A file of the decoder alone may leave out the `decoder.` that its names start with."""
    is_bare = any(name.startswith("pre_transformer.") for name in checkpoint.tensors)
    shift = _FIRST_UNIT if is_from_qwentts_cpp(checkpoint) else 0

    def rename(name: str) -> str:
        if not name.startswith("tok_"):
            return f"decoder.{name}" if is_bare else name
        name = _RESIDUAL_UNIT.sub(lambda unit: f"{unit[1]}{int(unit[2]) + shift}", name)
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        return name

    tensors = {rename(name): tensor for name, tensor in checkpoint.tensors.items()}
    unsupported = {rename(name): kind for name, kind in checkpoint.unsupported.items()}
    return dataclasses.replace(checkpoint, tensors=tensors, unsupported=unsupported, used=set())


def unknown_names(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.names() if not (_DECODER_NAME.fullmatch(name) or name.startswith("encoder."))]
