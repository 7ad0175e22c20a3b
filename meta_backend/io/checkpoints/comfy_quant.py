"""Finds the layers that ComfyUI has quantized to int8 or NVFP4.

Each has a note in JSON, as the tensor LAYER.comfy_quant or in the file's metadata. Without a note, integers are not
taken for weights, since nothing else tells whether they are rotated.
"""

import dataclasses
import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import named
from meta_backend.io.tensors.comfy_tensors import (
    NVFP4_BLOCK,
    Q6_K,
    Q8_0,
    SCALE_TILE_COLUMNS,
    SCALE_TILE_ROWS,
    Int8Tensor,
    Nvfp4Tensor,
)
from meta_backend.io.tensors.converted_tensor import read_bytes
from meta_backend.io.tensors.lazy_tensor import FileTensor, LazyTensor
from meta_backend.ir.dtypes import BF16, F16, F32, U8, DType, TensorType

_IN_METADATA = "_quantization_metadata"
_DENOISER_PREFIX = "model.diffusion_model."
_MOST_NOTE_BYTES, _USUAL_ROTATION = 4096, 256
_ROTATIONS = tuple(4**power for power in range(1, 9))
_USED_KEYS = ("format", "params", "convrot", "convrot_groupsize")
# These repeat what the tensors show, or say how to round activations, which is never done here.
_HARMLESS_KEYS = ("full_precision_matrix_mult", "per_row", "group_size", "orig_dtype", "orig_shape")


class _UnusableError(Exception):
    """Says what a layer's weight is, such that it cannot be decoded."""


def add_quantized_layers(checkpoint: Checkpoint, metadata: Mapping[str, str]) -> None:
    """A layer that cannot be decoded is only marked, since it may belong to a model that nobody asks for."""
    listed = _listed_notes(checkpoint, metadata)
    for name in checkpoint.names():
        layer, _, kind = name.rpartition(".")
        try:
            if kind == "weight" and (note := _note_of(checkpoint, layer, listed)) is not None:
                _add_layer(checkpoint, layer, note)
        except _UnusableError as problem:
            checkpoint.tensors.pop(name, None)
            checkpoint.unsupported[name] = str(problem)


def _listed_notes(checkpoint: Checkpoint, metadata: Mapping[str, str]) -> dict[str, Any]:
    if _IN_METADATA not in metadata:
        return {}
    try:
        return dict(json.loads(metadata[_IN_METADATA]).get("layers", {}))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ModelFileError(f"{checkpoint.source} has a damaged {_IN_METADATA}; download it again") from None


def _note_of(checkpoint: Checkpoint, layer: str, listed: Mapping[str, Any]) -> dict[str, Any] | None:
    """As in ComfyUI, the metadata wins over a tensor, and a note's own keys over those in its "params"."""
    note = listed.get(layer, listed.get(layer.removeprefix(_DENOISER_PREFIX)))
    stored = checkpoint.plain.get(f"{layer}.comfy_quant")
    try:
        if note is None and stored:
            size = min(stored[0].type.shape[0], _MOST_NOTE_BYTES)
            note = json.loads(read_bytes(stored[0].rows(0, size)))
        return None if note is None else {**note.get("params", {}), **note}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise _UnusableError(f"that is named in the damaged note {layer}.comfy_quant") from None


def _add_layer(checkpoint: Checkpoint, layer: str, note: Mapping[str, Any]) -> None:
    name = f"{layer}.weight"
    layout = note.get("format")
    unknown_layout = _UnusableError(f"of ComfyUI's that is noted as {json.dumps(note)}")
    if note.get("convrot") and (layout != "int8_tensorwise" or name not in checkpoint.plain):
        raise unknown_layout
    if name not in checkpoint.plain:  # FP8 needs no note
        return
    raw, shape, plain_type = checkpoint.plain[name]
    if (layout, plain_type) not in (("int8_tensorwise", "i1"), ("nvfp4", "u1")) or len(shape) != 2:
        raise unknown_layout
    codes = dataclasses.replace(raw, whole=TensorType(shape, U8))
    if layout == "nvfp4":
        checkpoint.decoded[name] = _nvfp4(checkpoint, layer, codes)
    else:
        checkpoint.decoded[name] = _int8(checkpoint, layer, codes, note)
    checkpoint.unsupported.pop(name, None)
    checkpoint.tensors[name] = codes
    if unknown := [key for key in note if key not in (*_USED_KEYS, *_HARMLESS_KEYS)]:
        warnings.warn(f"{checkpoint.source} notes {named(unknown)} for its layers, which is not applied", stacklevel=1)


def _int8(checkpoint: Checkpoint, layer: str, codes: FileTensor, note: Mapping[str, Any]) -> Int8Tensor:
    rows, columns = codes.type.shape
    scale = _scale(checkpoint, f"{layer}.weight_scale", "int8", rows)
    rotation = note.get("convrot_groupsize", _USUAL_ROTATION) if note.get("convrot") else 0
    if note.get("convrot") and (rotation not in _ROTATIONS or columns % rotation):
        raise _UnusableError(f"int8, rotated in groups of {rotation!r}, which must be a power of 4 in {columns}")
    return Int8Tensor(codes, _first_fitting(columns, Q8_0), scale=scale, shape=(rows, columns), rotation=int(rotation))


def _nvfp4(checkpoint: Checkpoint, layer: str, codes: FileTensor) -> Nvfp4Tensor:
    rows, columns = codes.type.shape[0], 2 * codes.type.shape[1]
    scale = _scale(checkpoint, f"{layer}.weight_scale_2", "NVFP4", 1)
    tiled_rows = math.ceil(rows / SCALE_TILE_ROWS) * SCALE_TILE_ROWS
    tiled_columns = math.ceil(columns / NVFP4_BLOCK / SCALE_TILE_COLUMNS) * SCALE_TILE_COLUMNS
    tiled = (tiled_rows, tiled_columns)
    blocks = checkpoint.tensors.get(f"{layer}.weight_scale")
    if not blocks or blocks.type.shape != tiled or blocks.type.dtype.name not in ("F8_E4M3", "U8"):
        raise _UnusableError(f"NVFP4, without FP8 scales {layer}.weight_scale of shape {tiled}")
    if columns % NVFP4_BLOCK:
        raise _UnusableError(f"NVFP4, with rows that are not made of blocks of {NVFP4_BLOCK}")
    dtype = _first_fitting(columns, Q6_K, Q8_0)
    return Nvfp4Tensor(codes, dtype, scale=scale, shape=(rows, columns), block_scales=blocks)


def _scale(checkpoint: Checkpoint, name: str, layout: str, rows: int) -> LazyTensor:
    scale = checkpoint.tensors.get(name)
    shapes = ((), (1,), (1, 1), (rows,), (rows, 1))
    if not scale or scale.type.shape not in shapes or scale.type.dtype not in (F32, F16, BF16):
        amount = "one float" if rows == 1 else f"one float or {rows}"
        raise _UnusableError(f"{layout}, without {amount} in {name}")
    return scale


def _first_fitting(columns: int, *dtypes: DType) -> DType:
    return next((dtype for dtype in dtypes if columns % dtype.block == 0), BF16)
