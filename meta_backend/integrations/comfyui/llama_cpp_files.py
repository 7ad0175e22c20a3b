"""Shows a text encoder from llama.cpp as the safetensors file that ComfyUI expects: its names, rows and tokenizer."""

import functools
import json

import torch

from meta_backend.errors import ModelFileError
from meta_backend.integrations.stand_ins import StandIn
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.tensors.views import with_rows
from meta_backend.io.tokenizers import tekken, vocabularies
from meta_backend.ir.ranges import Ranges
from meta_backend.models.text import llama, t5

Tensors = dict[str, torch.Tensor]

_T5 = ("t5", "t5encoder")
_INTERLEAVED = ("llama", "mistral3")
"""The decoders in which llama.cpp stores each pair of rows that RoPE rotates side by side."""
# ComfyUI tells Qwen3-VL from Qwen3 only by its vision tower, which llama.cpp keeps in another file.
_ARCHITECTURES = (*_T5, *_INTERLEAVED, "qwen2", "qwen2vl", "qwen3")


def as_comfyui_stores_it(tensors: Tensors, checkpoint: Checkpoint) -> Tensors:
    """`tensors` are the stand-ins of `checkpoint`. No weight is read."""
    if checkpoint.declared not in _ARCHITECTURES:
        raise ModelFileError(
            f"{checkpoint.source} is a {checkpoint.declared} model under llama.cpp's names. Of those, the nodes read "
            f"{', '.join(_ARCHITECTURES)}; use this text encoder's safetensors file"
        )
    if checkpoint.declared in _INTERLEAVED:
        tensors = tensors | _deinterleaved_queries_and_keys(checkpoint)
    rename = t5.names_in_transformers if checkpoint.declared in _T5 else llama.names_in_transformers
    renamed = {new: tensors[old] for old, new in rename(tensors).items()}
    return renamed | _tokenizer(checkpoint)


def _deinterleaved_queries_and_keys(checkpoint: Checkpoint) -> Tensors:
    head_width = _head_width(checkpoint)
    found = {}
    for name in checkpoint.names():
        if ".attn_q." in name or ".attn_k." in name:
            shape = checkpoint.any_shape(name)
            weight = with_rows(checkpoint.require(name, shape), _deinterleaved_rows(shape[0], head_width))
            found[name] = StandIn.of(weight, torch.float32)
    return found


@functools.lru_cache(2)  # every layer asks for those of its queries and of its keys
def _deinterleaved_rows(count: int, head_width: int) -> Ranges:
    """In each head, ComfyUI wants the even rows, and then the odd ones."""
    order: list[int] = []
    for head in range(0, count, head_width):
        order += range(head, head + head_width, 2)
        order += range(head + 1, head + head_width, 2)
    return tuple((row, row + 1) for row in order)


def _head_width(checkpoint: Checkpoint) -> int:
    key = f"{checkpoint.declared}.attention.head_count"
    heads = checkpoint.settings.get(key)
    query_rows, key_rows = (checkpoint.shape(f"blk.0.attn_{part}.weight", 2)[0] for part in "qk")
    if not isinstance(heads, int) or heads < 1 or query_rows % (2 * heads) or key_rows % (query_rows // heads):
        raise ModelFileError(
            f"{checkpoint.source} is damaged: its {key!r} is {heads}, which does not fit its tensors; download it again"
        )
    return query_rows // heads


def _tokenizer(checkpoint: Checkpoint) -> Tensors:
    """ComfyUI comes with most vocabularies, but takes those of UMT5 and Mistral from the model's file."""
    keys = vocabularies.gguf_keys(checkpoint.settings)
    is_umt5 = "enc.blk.1.attn_rel_b.weight" in checkpoint
    if not is_umt5 and vocabularies.gguf_family(keys) != "tekken":
        return {}
    try:
        if is_umt5:
            return {"spiece_model": _as_tensor(vocabularies.gguf_as_sentencepiece(keys))}
        return {"tekken_model": _as_tensor(json.dumps(tekken.as_tekken(vocabularies.gguf_pieces(keys))).encode())}
    except (KeyError, IndexError, ValueError) as error:
        raise ModelFileError(
            f"{checkpoint.source} has no usable vocabulary ({error!r}), which ComfyUI needs of this model; use "
            "another GGUF of it, or its safetensors file"
        ) from None


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
