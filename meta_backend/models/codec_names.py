"""The tensors of the Qwen3-TTS 12 Hz codec, under the names of its Hugging Face checkpoint."""

import dataclasses
import re

from meta_backend.formats.checkpoint import Checkpoint

_MODEL_TYPES = ("qwen3_tts_tokenizer_12hz", "qwen3-tts-tokenizer", "qwen3-tts-decoder-12hz")

# From the names of qwen3-tts.cpp. Each applies to the result of those before.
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


def with_standard_names(checkpoint: Checkpoint) -> Checkpoint:
    """A file of the decoder alone may leave out the `decoder.` that its names start with."""
    is_bare = any(name.startswith("pre_transformer.") for name in checkpoint.tensors)

    def rename(name: str) -> str:
        if not name.startswith("tok_"):
            return f"decoder.{name}" if is_bare else name
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        return name

    tensors = {rename(name): tensor for name, tensor in checkpoint.tensors.items()}
    unsupported = {rename(name): kind for name, kind in checkpoint.unsupported.items()}
    return dataclasses.replace(checkpoint, tensors=tensors, unsupported=unsupported)


def unknown_names(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.names() if not (_DECODER_NAME.fullmatch(name) or name.startswith("encoder."))]
