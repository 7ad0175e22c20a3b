"""GGUF files, through the gguf package's reader."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from meta_backend.errors import ModelFileError
from meta_backend.formats import tokenizer
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.formats.lazy_tensor import file_stamp


class _Reader(GGUFReader):
    """Adds bounds checks, and reads arrays whole: element by element, a T5 vocabulary takes seconds."""

    def __init__(self, path: Path) -> None:
        self.arrays: dict[int, Any] = {}
        self.tensor_fields: list[ReaderField] = []
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        if self.byte_order == "S":
            raise ValueError("it is big-endian")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.STRING:
            items, stop = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count).copy()
            stop = start + items.nbytes
        raw = self._get(orig_offs, np.uint8, stop - orig_offs)
        self.arrays[id(raw)] = items
        return raw.nbytes, [raw], [0], [GGUFValueType.ARRAY]

    def _strings(self, offset: int, count: int) -> tuple[Any, int]:
        self._get(offset, np.uint64, count)
        view, strings = self.data.data, []
        for _ in range(count):
            start = offset + 8
            offset = start + struct.unpack_from("<Q", view, offset)[0]
            if offset > len(view):
                raise EOFError
            strings.append(str(view[start:offset], "utf-8", "replace"))
        return strings, offset

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        smallest_entry, most_tensors = 24, 1 << 17
        if count > most_tensors:
            raise ValueError(f"it claims {count} tensors")
        self._get(offs, np.uint8, smallest_entry * int(count))
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.tensor_fields = fields

    def metadata(self) -> dict[str, Any]:
        return {
            key: self.arrays[id(field.parts[-1])] if field.types == [GGUFValueType.ARRAY] else field.contents()
            for key, field in self.fields.items()
        }


def read_gguf(path: Path) -> Checkpoint:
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
    if str(metadata.get("split.count", 1)) not in ("0", "1"):
        raise ModelFileError(f"{path} is one part of a split GGUF; join the parts with `llama-gguf-split --merge`")

    checkpoint = Checkpoint(str(path), "gguf", metadata, lambda: tokenizer.from_gguf(str(path), metadata))
    spans = []
    for field in reader.tensor_fields:
        *_, ne, (raw_type,), (offset,) = (part.tolist() for part in field.parts)
        shape, start = tuple(reversed(ne)), int(reader.data_offset) + offset
        known = raw_type in GGML_QUANT_SIZES
        checkpoint.add(
            field.name, GGMLQuantizationType(raw_type).name if known else str(raw_type), shape, path, stamp, start
        )
        if tensor := checkpoint.tensors.get(field.name):
            if (shape[-1] if shape else 1) % tensor.type.dtype.block:
                raise ModelFileError(
                    f"{path} is damaged: {field.name!r} is not made of whole {tensor.type.dtype} blocks"
                )
            spans.append((start, start + tensor.type.dtype.nbytes(shape), field.name))
    _check_spans(path, sorted(spans), stamp[0])
    return checkpoint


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
