"""GGUF files, through the gguf package's reader."""

import functools
import itertools
import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.hub.folder import Folder
from meta_backend.io.tensors.decoded_tensor import BlockStream
from meta_backend.io.tensors.lazy_tensor import FileTensor, file_stamp
from meta_backend.ir.dtypes import F16, Shape

# A few times what the largest real files have, and little enough to refuse a bad one within a second.
_MOST_HEADER_BYTES, _MOST_STRINGS, _MOST_KEYS, _MOST_TENSORS, _MOST_DIMS = 32 << 20, 1 << 20, 4096, 8192, 8
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)")


def _check_count(count: int, most: int, things: str) -> None:
    if count > most:
        raise ValueError(f"it claims {count:,} {things}")


def _decode_strings(stored: memoryview, bounds: list[int]) -> list[str]:
    data = stored.tobytes()
    return [data[start + 8 : stop].decode(errors="replace") for start, stop in itertools.pairwise(bounds)]


class _Reader(GGUFReader):
    """Adds bounds checks, and reads arrays whole: element by element, a T5 vocabulary takes seconds.

    Arrays are only measured at first, so a damaged header is refused before any of them is decoded.
    """

    def __init__(self, path: Path) -> None:
        self._array_readers: dict[int, Callable[[], Any]] = {}
        self.tensor_fields: list[ReaderField] = []
        self._strings_read = 0
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check_end(offset + np.dtype(dtype).itemsize * int(count))
        if self.byte_order == "S":
            raise ValueError("it is big-endian")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise EOFError
        _check_count(end, _MOST_HEADER_BYTES, "bytes")

    def _build_fields(self, offs: int, count: int) -> Any:
        _check_count(count, _MOST_KEYS, "keys")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        read: Callable[[], Any]
        if kind == GGUFValueType.STRING:
            bounds = self._string_bounds(start, count)
            stop = start + bounds[-1]
            read = functools.partial(_decode_strings, self.data.data[start:stop], bounds)
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            read, stop = numbers.copy, start + numbers.nbytes
        raw = self._get(orig_offs, np.uint8, stop - orig_offs)
        self._array_readers[id(raw)] = read
        return raw.nbytes, [raw], [0], [GGUFValueType.ARRAY]

    def _string_bounds(self, offset: int, count: int) -> list[int]:
        """Find where each string starts and where the last ends, counting from `offset`.

        A string starts with the 8 bytes of its length.
        """
        self._get(offset, np.uint64, count)
        self._strings_read += count
        _check_count(self._strings_read, _MOST_STRINGS, "strings")
        rest = self.data.data[offset:_MOST_HEADER_BYTES]
        length_at = struct.Struct("<Q").unpack_from
        bounds, end, limit = [0], 0, len(rest)
        for _ in range(count):
            end += 8 + length_at(rest, end)[0]
            if end > limit:
                raise EOFError
            bounds.append(end)
        return bounds

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        _check_count(count, _MOST_TENSORS, "tensors")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            _check_count(len(field.parts[3]), _MOST_DIMS, "dimensions for one tensor")
        self.tensor_fields = fields

    def metadata(self) -> dict[str, Any]:
        return {key: self._value(field) for key, field in self.fields.items()}

    def _value(self, field: ReaderField) -> Any:
        if field.types == [GGUFValueType.ARRAY]:
            return self._array_readers[id(field.parts[-1])]()
        return field.contents()


def read_gguf(folder: Folder, name: str) -> Checkpoint:
    """`name` may be any part of a split file."""
    checkpoint = _read_part(folder.path / name)
    count = checkpoint.settings.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return checkpoint
    if not (match := _PART_NAME.fullmatch(name)):
        raise ModelFileError(
            f"{checkpoint.source} is one of {count} parts, which are found by their names; name them "
            f"NAME-00001-of-{count:05}.gguf and so on"
        )
    whole = Checkpoint(checkpoint.source)
    for index in range(count):
        part_name = f"{match[1]}-{index + 1:05}-of-{count:05}{match[2]}"
        if not (path := folder.get(part_name)):
            raise ModelFileError(f"part {part_name} is missing from {folder}; download it too")
        part = _read_part(path)
        place = [str(part.settings.get(f"split.{key}")) for key in ("no", "count", "tensors.count")]
        expected = [str(index), str(count), str(checkpoint.settings.get("split.tensors.count"))]
        if place != expected or any(tensor in whole for tensor in part.names()):
            raise ModelFileError(f"{path} is not part {index + 1} of {whole.source}; download all parts again")
        whole.settings = part.settings | whole.settings
        whole.tensors |= part.tensors
        whole.unsupported |= part.unsupported
        whole.plain |= part.plain
        whole.decoded |= part.decoded
    return whole


def _read_part(path: Path) -> Checkpoint:
    stamp = file_stamp(path)
    try:
        reader = _Reader(path)
        metadata = reader.metadata()
    except (EOFError, struct.error):
        raise ModelFileError(
            f"{path} is truncated or damaged: its header runs past its end; download it again"
        ) from None
    except (ValueError, KeyError, OverflowError) as error:
        raise ModelFileError(f"{path} has a damaged or unsupported GGUF header: {error}") from None

    checkpoint = Checkpoint(str(path), metadata)
    spans = []
    for field in reader.tensor_fields:
        *_, ne, (raw_type,), (offset,) = (part.tolist() for part in field.parts)
        stored_shape, start = tuple(reversed(ne)), int(reader.data_offset) + offset
        shape = _original_shape(metadata, field.name, stored_shape)
        known = raw_type in GGML_QUANT_SIZES
        checkpoint.add(
            field.name, GGMLQuantizationType(raw_type).name if known else str(raw_type), shape, path, stamp, start
        )
        if tensor := checkpoint.tensors.get(field.name):
            dtype = tensor.type.dtype
            if not _has_whole_blocks(shape, dtype.block):
                if not _has_whole_blocks(stored_shape, dtype.block):
                    raise ModelFileError(f"{path} is damaged: {field.name!r} is not made of whole {dtype} blocks")
                _decode_later(checkpoint, field.name)
            spans.append((start, start + dtype.nbytes(shape), field.name))
    _check_spans(path, sorted(spans), stamp[0])
    return checkpoint


def _original_shape(metadata: dict[str, Any], name: str, stored: Shape) -> Shape:
    """ComfyUI's converter reshapes a tensor whose rows do not fit a block."""
    original = metadata.get(f"comfy.gguf.orig_shape.{name}")
    if not isinstance(original, np.ndarray) or original.dtype != np.int32 or original.ndim != 1:
        return stored
    shape = tuple(original.tolist())
    return shape if math.prod(shape) == math.prod(stored) and min(shape, default=0) >= 0 else stored


def _has_whole_blocks(shape: Shape, block: int) -> bool:
    return (shape[-1] if shape else 1) % block == 0


def _decode_later(checkpoint: Checkpoint, name: str) -> None:
    """No kernel takes blocks that run on from one row into the next."""
    blocks = checkpoint.tensors.pop(name)
    assert isinstance(blocks, FileTensor)
    checkpoint.unsupported[name] = f"{blocks.type.dtype} in blocks that span rows"
    checkpoint.decoded[name] = BlockStream.of(blocks, blocks.type.shape, F16)


def _check_spans(path: Path, spans: list[tuple[int, int, str]], size: int) -> None:
    reached = 0
    for start, stop, name in spans:
        if stop > size:
            raise ModelFileError(
                f"{path} is truncated: it has {size:,} bytes, but {name!r} ends at {stop:,}; download it again"
            )
        if start < reached:
            raise ModelFileError(f"{path} is damaged: {name!r} overlaps the tensor before it; download it again")
        reached = stop
