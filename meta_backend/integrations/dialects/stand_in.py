"""Stands in for a file's tensor while diffusers converts a checkpoint, and records which rows go where."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from meta_backend.ir.dtypes import Shape
from meta_backend.ir.ranges import Ranges, length_of, within


class ConversionError(Exception):
    """The tensor cannot be cut or joined as its name calls for."""

    def __init__(self, tensor: "StandIn") -> None:
        super().__init__(tensor.name)
        self.tensor = tensor


@dataclass(frozen=True)
class StandIn:
    """Some rows of one tensor. It has only those methods of a tensor that move whole rows."""

    name: str
    """As the file has it."""
    shape: Shape
    rows: Ranges | None = None
    """None stands for the whole tensor."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def chunk(self, count: int, dim: int = 0) -> list["StandIn"]:
        return self.split([1] * count, dim)

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["StandIn"]:
        """The sizes count as proportions, because diffusers gives those of the published model's width."""
        if dim != 0 or not self.shape or any(size * self.shape[0] % sum(sizes) for size in sizes):
            raise ConversionError(self)
        edges = itertools.accumulate((size * self.shape[0] // sum(sizes) for size in sizes), initial=0)
        return [self._with_rows(within(self._all_rows, (piece,))) for piece in itertools.pairwise(edges)]

    def __getitem__(self, index: Any) -> "StandIn":
        """Drop the dimensions of size 1 by which a convolution differs from a linear layer."""
        ones = self.shape[2:]
        if index != (slice(None), slice(None), *[0] * len(ones)) or any(size != 1 for size in ones):
            raise ConversionError(self)
        return dataclasses.replace(self, shape=self.shape[:2])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: tuple[Any, ...] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        known: dict[Any, Callable[..., Any]] = {torch.chunk: cls.chunk, torch.split: cls.split, torch.cat: cls._joined}
        return known[function](*arguments, **options or {}) if function in known else NotImplemented

    @staticmethod
    def _joined(pieces: Sequence["StandIn"], dim: int = 0) -> "StandIn":
        first = pieces[0]
        if dim != 0 or any(piece.name != first.name for piece in pieces):
            raise ConversionError(first)
        return first._with_rows(tuple(run for piece in pieces for run in piece._all_rows))

    @property
    def _all_rows(self) -> Ranges:
        return ((0, self.shape[0]),) if self.rows is None else self.rows

    def _with_rows(self, rows: Ranges) -> "StandIn":
        return StandIn(self.name, (length_of(rows), *self.shape[1:]), rows)
