"""What any kind of model file looks like once its headers have been read."""

import dataclasses
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.settings import matches, named
from meta_backend.io.hub.folder import Folder
from meta_backend.io.tensors.converted_tensor import FP8_TYPES, ConvertedTensor, Weight, read_bytes, read_floats
from meta_backend.io.tensors.decoded_tensor import DecodedTensor
from meta_backend.io.tensors.lazy_tensor import ArrayTensor, FileTensor, LazyTensor
from meta_backend.ir.dtypes import BF16, F32, U8, WEIGHT_TYPES, Shape, TensorType

TYPES = WEIGHT_TYPES | FP8_TYPES | {U8.name: U8}
_PLAIN_TYPES = {"BOOL": "?", "U8": "u1", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8", "F64": "<f8"}
_WEIGHT_SCALES = ("scale_weight", "weight_scale")
# These say how to round activations to FP8, which is never done here.
_IGNORED = ("scale_input", "input_scale", "comfy_quant")
# No model has these as weights: FP8's notes, and buffers that PyTorch makes anew from the settings.
NOTES = (*_IGNORED, "scaled_fp8", "inv_freq", "position_ids")
_ALL_WEIGHT_SCALES = (*_WEIGHT_SCALES, "weight_scale_2")


def is_a_note(name: str) -> bool:
    """Whether the tensor only says something about a weight, as a scale does."""
    return name.rpartition(".")[2] in (*NOTES, *_ALL_WEIGHT_SCALES)


@dataclass
class Checkpoint:
    source: str
    settings: dict[str, Any] = field(default_factory=dict)
    """The contents of config.json, or the GGUF's metadata."""
    folder: Folder | None = None
    """Where its tokenizer may be."""
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    """The types of tensors that cannot be read, which matter only if a model needs one."""
    plain: dict[str, tuple[FileTensor, Shape, str]] = field(default_factory=dict)
    """The integers, booleans and doubles, which only `array` reads: their bytes, their shape and NumPy's type."""
    decoded: dict[str, DecodedTensor] = field(default_factory=dict)
    """What the names of `tensors` or `unsupported` stand for, if their layout is one that devices must decode."""
    prefix: str = ""
    """Comes before every name that is asked for."""
    is_loose_file: bool = False
    """The config.json beside it may be that of another model."""
    used: set[str] = field(default_factory=set)
    """The whole names of the tensors that a model has asked for."""

    def add(self, name: str, type_name: str, shape: Shape, path: Path, stamp: tuple[int, int], offset: int) -> None:
        if name in self:
            raise ModelFileError(f"{self.source} is damaged: it has two tensors called {name!r}")
        if type_name in TYPES:
            self.tensors[name] = FileTensor(path, stamp, offset, TensorType(shape, TYPES[type_name]))
        else:
            self.unsupported[name] = type_name
        if plain_type := _PLAIN_TYPES.get(type_name):
            nbytes = math.prod(shape) * np.dtype(plain_type).itemsize
            self.plain[name] = FileTensor(path, stamp, offset, TensorType((nbytes,), U8)), shape, plain_type

    @property
    def declared(self) -> str | None:
        """The architecture that the settings name."""
        found = self.settings.get("general.architecture", self.settings.get("model_type"))
        return None if found is None else str(found)

    @property
    def is_gguf(self) -> bool:
        """Whether the settings are a GGUF's metadata."""
        return "general.architecture" in self.settings

    @property
    def is_whole_folder(self) -> bool:
        """Whether a folder was named, so that the settings are surely those of these tensors."""
        return self.folder is not None and not self.is_loose_file

    def within(self, prefix: str) -> "Checkpoint":
        return dataclasses.replace(self, prefix=prefix, tensors=dict(self.tensors), used=set())

    def names(self) -> list[str]:
        return [n.removeprefix(self.prefix) for n in (*self.tensors, *self.unsupported) if n.startswith(self.prefix)]

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors or self.prefix + name in self.unsupported

    def shape(self, name: str, dims: int) -> Shape:
        return self._stored(name, (None,) * dims).type.shape

    def find(self, name: str) -> LazyTensor | DecodedTensor | None:
        """The tensor before any scale is applied, for its shape. None if it is missing or cannot be read."""
        return self.decoded.get(self.prefix + name) or self.tensors.get(self.prefix + name)

    def any_shape(self, name: str) -> Shape:
        """The shape of a tensor of any rank, or of integers."""
        if tensor := self.find(name):
            return tensor.type.shape
        if self.prefix + name in self.plain:
            return self.plain[self.prefix + name][1]
        raise self._unsupported(self.prefix + name)

    def rank(self, name: str) -> int | None:
        """How many dimensions a tensor has. None if it is missing or cannot be read."""
        tensor = self.find(name)
        return None if tensor is None else len(tensor.type.shape)

    def floats(self, name: str, shape: Shape) -> np.ndarray:
        return read_floats(self.require(name, shape))

    def array(self, name: str, shape: Shape | None = None) -> np.ndarray:
        """Read a tensor of any type now. If `shape` is given, it must have that."""
        if self.prefix + name not in self.plain:
            wanted = self.any_shape(name) if shape is None and name in self else shape
            return self.floats(name, wanted or ())
        raw, found, plain_type = self.plain[self.prefix + name]
        if shape not in (None, found) and (shape, found) != ((), (1,)):  # GGUF has no scalars
            raise self._wrong_shape(name, found, shape)
        return np.frombuffer(read_bytes(raw), plain_type).reshape(found if shape is None else shape)

    def require(self, name: str, shape: tuple[int | None, ...], is_matrix: bool = False) -> Weight:
        """The weight `name`, which must have `shape`. None stands for any size. FP8 is widened, with its scale."""
        tensor, (layer, _, kind) = self._stored(name, shape), name.rpartition(".")
        scales = self._scales.get(layer, []) if kind == "weight" else []
        self.used.update(self.prefix + each for each in (name, *scales))
        if isinstance(tensor, DecodedTensor):
            if extra := [each for each in scales if each.rpartition(".")[2] not in tensor.SCALE_NAMES]:
                raise self._extra_scale(extra[0])
            return tensor
        is_fp8 = tensor.type.dtype.name in FP8_TYPES
        for index, scale in enumerate(scales):
            if index or not is_fp8 or not scale.endswith(_WEIGHT_SCALES):
                raise self._extra_scale(scale)
        if not is_fp8:
            return tensor
        if not scales and is_matrix and self._has_scaled_weights:
            raise ModelFileError(
                f"{self.source} has scaled FP8 weights, but lacks {self.prefix + layer + '.scale_weight'!r} "
                "(or .weight_scale); it is incomplete"
            )
        factor = self.tensors.get(self.prefix + scales[0]) if scales else None
        if scales and not (factor and math.prod(factor.type.shape) == 1 and factor.type.dtype.name in WEIGHT_TYPES):
            raise self._extra_scale(scales[0])
        # BF16 holds every FP8 number. A vector is decoded to F32 in any case.
        return ConvertedTensor(tensor, BF16 if len(shape) > 1 else F32, factor)

    def refuse_unused(self, harmless: Collection[str] = ()) -> None:
        """Call this once a model has asked for all its weights. One that is left over might change the result.

        `harmless` has patterns, such as "lm_head.*", for the whole names of tensors that are known not to.
        """
        left = [name for name in (*self.tensors, *self.unsupported) if name not in self.used]
        left = [name for name in left if name.rpartition(".")[2] not in NOTES and not matches(name, harmless)]
        if not left:
            return
        if left[0].endswith(_WEIGHT_SCALES):
            raise self._extra_scale(left[0].removeprefix(self.prefix))
        raise ModelFileError(
            f"{self.source} has the unexpected tensor {named(left)}; its architecture is not supported, or it holds "
            "an adapter that must be merged first. If a tensor plays no part in the result, save the file without it"
        )

    def refuse_stray_scales(self) -> None:
        """A scale without its weight shows that a converter renamed only one of the two."""
        for name in self.names():
            layer, _, kind = name.rpartition(".")
            if kind in _ALL_WEIGHT_SCALES and f"{layer}.weight" not in self:
                raise self._extra_scale(name)

    def cut_rows(self, name: str, shape: Shape, into: list[str]) -> None:
        """Replace a fused tensor by its equal parts."""
        whole, rows = self._stored(name, shape), shape[0] // len(into)
        if isinstance(whole, DecodedTensor):
            raise self._unsupported(self.prefix + name)
        for index, part in enumerate(into):
            self.tensors[self.prefix + part] = whole.rows(index * rows, (index + 1) * rows)
        del self.tensors[self.prefix + name]

    def transpose(self, name: str, into: str) -> None:
        """For a small matrix that is stored as [in, out]."""
        self.tensors[self.prefix + into] = ArrayTensor.copy_of(into, self.floats(name, self.shape(name, 2)).T)

    @functools.cached_property
    def _scales(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.names():
            layer, _, kind = name.rpartition(".")
            if layer and "scale" in kind and kind not in (*_IGNORED, "scaled_fp8", "logit_scale"):
                found.setdefault(layer, []).append(name)
        return found

    @functools.cached_property
    def _has_scaled_weights(self) -> bool:
        return "scaled_fp8" in self or any(name.endswith(_WEIGHT_SCALES) for name in self.names())

    def _extra_scale(self, name: str) -> ModelFileError:
        return ModelFileError(
            f"{self.source} has the scale {self.prefix + name!r}, which cannot be applied. An FP8 weight may have a "
            f"single float called {' or '.join(_WEIGHT_SCALES)}, and ComfyUI's int8 and NVFP4 have their own. "
            "Use another file of this model"
        )

    def _stored(self, name: str, shape: tuple[int | None, ...]) -> LazyTensor | DecodedTensor:
        tensor = self.find(name)
        name = self.prefix + name
        if name not in self.tensors and name not in self.unsupported:
            raise ModelFileError(f"{self.source} lacks the tensor {name!r}; it is incomplete or mislabelled")
        if tensor is None or tensor.type.dtype == U8:
            raise self._unsupported(name)
        found = tensor.type.shape
        fits = all(have and size in (None, have) for size, have in zip(shape, found, strict=False))
        if len(found) != len(shape) or not fits:
            raise self._wrong_shape(name, found, shape)
        return tensor

    def _unsupported(self, name: str) -> ModelFileError:
        return ModelFileError(
            f"{self.source}: tensor {name!r} has the unsupported type {self.unsupported.get(name, U8)}; "
            f"use a file in {', '.join([*FP8_TYPES, *WEIGHT_TYPES])}, or ComfyUI's int8 or NVFP4"
        )

    def _wrong_shape(self, name: str, found: Shape, wanted: object) -> ModelFileError:
        return ModelFileError(
            f"{self.source}: tensor {name!r} has shape {found}, but the rest of the model calls for "
            f"{str(wanted).replace('None', 'any')}; it is damaged or mislabelled"
        )
