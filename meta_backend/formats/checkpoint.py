"""What any kind of model file looks like once its headers have been read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from meta_backend.errors import ModelFileError
from meta_backend.formats.lazy_tensor import FileTensor
from meta_backend.formats.tokenizer import TextTokenizer
from meta_backend.graph.dtypes import WEIGHT_TYPES, Shape, TensorType


@dataclass
class Checkpoint:
    source: str
    flavour: Literal["huggingface", "gguf"]
    settings: dict[str, Any]
    """The contents of config.json, or the GGUF's metadata."""
    open_tokenizer: Callable[[], TextTokenizer]
    tensors: dict[str, FileTensor] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    """The types of tensors that cannot be read, which matter only if a model needs one."""

    def add(self, name: str, type_name: str, shape: Shape, path: Path, stamp: tuple[int, int], offset: int) -> None:
        if type_name in WEIGHT_TYPES:
            self.tensors[name] = FileTensor(path, stamp, offset, TensorType(shape, WEIGHT_TYPES[type_name]))
        else:
            self.unsupported[name] = type_name

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.unsupported

    def require(self, name: str, shape: tuple[int | None, ...]) -> FileTensor:
        """The tensor `name`, which must have `shape`. None stands for any size."""
        if name in self.unsupported:
            raise ModelFileError(
                f"{self.source}: tensor {name!r} has the unsupported type {self.unsupported[name]}; "
                f"use a file in {', '.join(WEIGHT_TYPES)}"
            )
        if name not in self.tensors:
            raise ModelFileError(f"{self.source} lacks the tensor {name!r}; it is incomplete or mislabelled")
        found = self.tensors[name].type.shape
        if len(found) != len(shape) or any(size not in (None, have) for size, have in zip(shape, found, strict=True)):
            raise ModelFileError(
                f"{self.source}: tensor {name!r} has shape {found}, but the model's settings call for "
                f"{str(shape).replace('None', 'any')}; it is damaged or mislabelled"
            )
        return self.tensors[name]
