"""Weights that change type as a device reads its part: FP8 is widened, and floats can be quantized."""

import dataclasses
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from meta_backend.compat import ggml
from meta_backend.errors import ModelFileError
from meta_backend.io.tensors.lazy_tensor import LazyTensor, Loadable
from meta_backend.ir.dtypes import U8, DType, TensorType
from meta_backend.ir.ranges import Ranges


class _Fp8Type(DType):
    """Only files hold these, so `ir` does not know their names."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _fp8_type, (self.name,)


FP8_TYPES: dict[str, DType] = {name: _Fp8Type(name, U8.ggml_type, 1, 1) for name in ("F8_E4M3", "F8_E5M2")}


def _fp8_type(name: str) -> DType:
    return FP8_TYPES[name]


def fp8_values(dtype: DType) -> np.ndarray:
    """Of each of the 256 codes. E5M2 is the upper byte of an F16, and E4M3 is one with a smaller bias."""
    codes = np.arange(256, dtype=np.uint16)
    if dtype.name == "F8_E5M2":
        values, last_number = (codes << 8).view(np.float16), 124
    else:
        values, last_number = ((codes & 128) << 8 | (codes & 127) << 7).view(np.float16) * np.float32(256), 126
    return np.where(codes & 127 > last_number, np.float32(np.nan), values)


@dataclass(frozen=True)
class ConvertedTensor:
    source: LazyTensor
    dtype: DType
    scale: LazyTensor | None = None
    """One number that multiplies an FP8 source."""

    @property
    def type(self) -> TensorType:
        return TensorType(self.source.type.shape, self.dtype)

    @property
    def is_rounded(self) -> bool:
        """Whether `dtype` was chosen to save memory, although only F32 holds the file's values exactly."""
        return self.scale is not None

    def part(self, dim: int, ranges: Ranges) -> "ConvertedTensor":
        """Blocks are quantized one by one, so the parts hold the bytes that the whole would."""
        return dataclasses.replace(self, source=self.source.part(dim, ranges))

    def chunks(self, chunk_bytes: int) -> Iterator[np.ndarray]:
        stored, target = self.source.type.dtype, self.dtype
        chunks = self.source.chunks(chunk_bytes // target.block_bytes * target.block * stored.block_bytes)
        values = fp8_values(stored) * self._factor() if stored.name in FP8_TYPES else None
        if values is not None and target.block == 1:
            codes = ggml.quantize(values[None], target.ggml_type).view(f"u{target.block_bytes}").ravel()
            yield from (codes.take(chunk).view(np.uint8) for chunk in chunks)
            return

        def convert(raw: np.ndarray) -> np.ndarray:
            floats = gguf.dequantize(raw.ravel(), stored.ggml_type) if values is None else values.take(raw)
            return ggml.quantize(floats.reshape(-1, target.block), target.ggml_type).ravel()

        threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        with ThreadPoolExecutor(threads) as pool:
            for chunk in chunks:
                blocks = chunk.reshape(-1, stored.nbytes((target.block,)))
                yield np.concatenate(list(pool.map(convert, np.array_split(blocks, min(threads, len(blocks))))))

    def _factor(self) -> float:
        factor = read_floats(self.scale).item() if self.scale else 1.0
        if not np.isfinite(factor):
            raise ModelFileError(f"an FP8 weight's scale is {factor}, so the file is damaged; download it again")
        return factor


Weight = LazyTensor | ConvertedTensor


def converted(weight: Weight, dtype: DType) -> ConvertedTensor:
    """`weight`, which is stored as floats, in another type."""
    if isinstance(weight, ConvertedTensor):
        return dataclasses.replace(weight, dtype=dtype)
    return ConvertedTensor(weight, dtype)


def read_bytes(weight: Loadable) -> bytes:
    size = weight.type.dtype.nbytes(weight.type.shape)
    return b"".join(chunk.tobytes() for chunk in weight.chunks(size)) if size else b""


def read_floats(weight: Loadable) -> np.ndarray:
    raw = np.frombuffer(read_bytes(weight), np.uint8)
    return gguf.dequantize(raw, weight.type.dtype.ggml_type).reshape(weight.type.shape)
