"""ComfyUI's int8 and NVFP4 matrices. Where one of ggml's formats can hold their codes, only the scales are rounded."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from meta_backend.errors import ModelFileError
from meta_backend.io.tensors.converted_tensor import FP8_TYPES, fp8_values, read_bytes, read_floats
from meta_backend.io.tensors.decoded_tensor import DecodedTensor
from meta_backend.io.tensors.lazy_tensor import LazyTensor
from meta_backend.ir.dtypes import QUANT_TYPES

Q8_0, Q6_K = QUANT_TYPES["Q8_0"], QUANT_TYPES["Q6_K"]
NVFP4_BLOCK = 16
SCALE_TILE_ROWS, SCALE_TILE_COLUMNS = 128, 4
"""NVFP4's scales lie in tiles of this size, as cuBLAS wants them."""

_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", 32)])
_Q6_K_BLOCK = np.dtype([("low", "u1", (2, 64)), ("high", "u1", (2, 32)), ("steps", "i1", 16), ("scale", "<f2")])
# Twice the value of each E2M1 code, which makes them integers.
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
# For each byte its two codes, of which the high half comes first.
_CODE_PAIRS = np.stack([np.repeat(_DOUBLED_E2M1, 16), np.tile(_DOUBLED_E2M1, 16)], axis=1).view(np.uint16).ravel()


@dataclass(frozen=True, kw_only=True)
class Int8Tensor(DecodedTensor):
    """`source` has a code for each element, and `scale` a number for each row or one for all."""

    SCALE_NAMES = ("weight_scale",)

    scale: LazyTensor
    rotation: int = 0
    """If not 0, each group of so many columns was multiplied by a Hadamard matrix before it was quantized."""

    def floats(self, start: int, stop: int) -> np.ndarray:
        values = self._codes(start, stop).astype(np.float32)
        if self.rotation:
            values = _rotated(values, self.rotation)
        return values * self._scales(start, stop)

    def encoded(self, start: int, stop: int) -> np.ndarray:
        if self.dtype is not Q8_0 or self.rotation:
            return super().encoded(start, stop)
        codes = self._codes(start, stop).reshape(stop - start, -1, Q8_0.block)
        blocks = np.empty(codes.shape[:2], _Q8_0_BLOCK)
        blocks["codes"] = codes
        blocks["scale"] = self._scales(start, stop)
        return blocks

    def _codes(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(read_bytes(self.source.rows(start, stop)), np.int8).reshape(stop - start, -1)

    def _scales(self, start: int, stop: int) -> np.ndarray:
        is_shared = math.prod(self.scale.type.shape) == 1
        return _finite(read_floats(self.scale if is_shared else self.scale.rows(start, stop))).reshape(-1, 1)


@dataclass(frozen=True, kw_only=True)
class Nvfp4Tensor(DecodedTensor):
    """`source` has two codes in a byte. Each 16 share an FP8 number of `block_scales`, and `scale` multiplies all."""

    SCALE_NAMES = ("weight_scale", "weight_scale_2")

    scale: LazyTensor
    block_scales: LazyTensor

    def floats(self, start: int, stop: int) -> np.ndarray:
        values = self._codes(start, stop) * self._scales(start, stop)[..., None]
        return values.reshape(stop - start, -1)

    def encoded(self, start: int, stop: int) -> np.ndarray:
        if self.dtype is not Q6_K:
            return super().encoded(start, stop)
        return _as_q6_k(self._codes(start, stop), self._scales(start, stop))

    def _codes(self, start: int, stop: int) -> np.ndarray:
        packed = np.frombuffer(read_bytes(self.source.rows(start, stop)), np.uint8)
        return _CODE_PAIRS.take(packed).view(np.int8).reshape(stop - start, -1, NVFP4_BLOCK)

    def _scales(self, start: int, stop: int) -> np.ndarray:
        """What each block's doubled codes are multiplied by."""
        first = start // SCALE_TILE_ROWS * SCALE_TILE_ROWS
        last = math.ceil(stop / SCALE_TILE_ROWS) * SCALE_TILE_ROWS
        stored = np.frombuffer(read_bytes(self.block_scales.rows(first, last)), np.uint8)
        # Within a tile, the rows r, r + 32, r + 64 and r + 96 lie side by side.
        tiles = stored.reshape((last - first) // SCALE_TILE_ROWS, -1, 32, 4, SCALE_TILE_COLUMNS)
        in_order = tiles.transpose(0, 3, 2, 1, 4).reshape(last - first, -1)
        codes = in_order[start - first : stop - first, : self.shape[1] // NVFP4_BLOCK]
        return _finite(fp8_values(FP8_TYPES["F8_E4M3"]).take(codes) * (read_floats(self.scale).item() / 2))


def _finite(scales: np.ndarray) -> np.ndarray:
    if not np.isfinite(scales).all():
        raise ModelFileError("a quantized weight's scale is not finite, so the file is damaged; download it again")
    return scales


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    """The regular Hadamard matrix for a power of four. It is scaled to be its own inverse."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    smallest = np.float32(0.5) - np.fliplr(np.eye(4, dtype=np.float32))
    return np.kron(_hadamard(size // 4), smallest)


def _rotated(values: np.ndarray, group: int) -> np.ndarray:
    """The matrix is a Kronecker product, so two small products do the work of a large one."""
    inner = min(group, 16)
    halfway = values.reshape(-1, inner) @ _hadamard(inner)
    return (_hadamard(group // inner) @ halfway.reshape(-1, group // inner, inner)).reshape(values.shape)


def _as_q6_k(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Q6_K also has a scale for each 16 codes: a step of 8 bits, times an F16 number for each 256."""
    scales = scales.reshape(-1, 16)
    # Rounding up keeps the largest step within 8 bits.
    unit = np.nextafter((np.abs(scales).max(1) / 127).astype(np.float16), np.float16(np.inf))
    shifted = (codes + 32).view(np.uint8).reshape(-1, 2, 4, 32)
    low, high = shifted & 15, shifted >> 4
    blocks = np.empty(len(scales), _Q6_K_BLOCK)
    blocks["low"] = (low[:, :, :2] | low[:, :, 2:] << 4).reshape(-1, 2, 64)
    blocks["high"] = high[:, :, 0] | high[:, :, 1] << 2 | high[:, :, 2] << 4 | high[:, :, 3] << 6
    blocks["steps"] = np.rint(scales / unit[:, None])
    blocks["scale"] = unit
    return blocks
