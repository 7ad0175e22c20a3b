"""Counts the memory that a model takes on one device."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Role, Value
from meta_backend.sharding.program import Plan, Program, WeightKey


class MemoryKind(Protocol):
    """What this module needs to know of a kind of device. The backends describe each kind."""

    @property
    def can_stream(self) -> bool: ...

    def scratch_bytes(self, matrices: Collection[TensorType], streamed: Collection[TensorType] = ()) -> int: ...


class Use(NamedTuple):
    """Where in its program a matrix is first multiplied by, and how often in all."""

    flops_before: int
    """The work since the first use of the matrix before it, behind which its copy can hide."""
    times: int


@dataclass(frozen=True)
class Footprint:
    """One device's weights, its peak of activations, and the scratch buffers of its matmuls.

    A streamed weight stays in pinned host memory, and passes through the scratch buffers each time that it is used.
    """

    kind: MemoryKind | None
    """A device of no known kind has no scratch buffers, and cannot stream."""
    weights: Mapping[WeightKey, Value]
    activation_bytes: int
    streamable: Mapping[WeightKey, Use]
    """The weights that could be streamed, in the order of their first use."""
    streamed: frozenset[WeightKey] = frozenset()

    def bytes_of(self, keys: Collection[WeightKey]) -> int:
        return sum(self.weights[key].nbytes for key in keys)

    @functools.cached_property
    def streamed_bytes(self) -> int:
        return self.bytes_of(self.streamed)

    @functools.cached_property
    def resident_bytes(self) -> int:
        """The size of the weights that stay on the device."""
        return self.bytes_of(self.weights) - self.streamed_bytes

    @functools.cached_property
    def scratch_bytes(self) -> int:
        if self.kind is None:
            return 0
        matrices = {
            key: TensorType(value.shape, value.dtype)
            for key, value in self.weights.items()
            if key[1] is Role.MATMUL and value.nbytes
        }
        return self.kind.scratch_bytes(list(matrices.values()), [matrices[key] for key in self.streamed])

    @property
    def total_bytes(self) -> int:
        return self.resident_bytes + self.activation_bytes + self.scratch_bytes

    def streaming(self, keys: Collection[WeightKey]) -> "Footprint":
        """The footprint if these weights are streamed too."""
        return dataclasses.replace(self, streamed=self.streamed.union(keys))

    def keeping(self, names: Collection[str]) -> "Footprint":
        """The footprint if the weights with these names may not be streamed."""
        streamable = {key: use for key, use in self.streamable.items() if key[0] not in names}
        return dataclasses.replace(self, streamable=streamable)

    def without(self, names: Collection[str]) -> "Footprint":
        """The footprint once the weights with these names are freed. None of them may be streamable."""
        weights = {key: value for key, value in self.weights.items() if key[0] not in names}
        return dataclasses.replace(self, weights=weights)

    def with_activations(self, nbytes: int) -> "Footprint":
        return dataclasses.replace(self, activation_bytes=nbytes)

    def joined(self, other: "Footprint") -> "Footprint":
        """The footprint of a model that has both programs, and runs one at a time."""
        return Footprint(
            self.kind,
            {**self.weights, **other.weights},
            max(self.activation_bytes, other.activation_bytes),
            {**self.streamable, **other.streamable},
            self.streamed | other.streamed,
        )


def footprints_of(plan: Plan, kinds: Sequence[MemoryKind | None]) -> list[Footprint]:
    """The footprint of each device, with no weight streamed."""
    return [
        Footprint(kind, program.weights, peak, _streamable(program) if kind and kind.can_stream else {})
        for kind, program, peak in zip(kinds, plan.programs, plan.activation_bytes, strict=True)
    ]


def _streamable(program: Program) -> dict[WeightKey, Use]:
    uses: dict[WeightKey, Use] = {}
    flops = 0
    for node in program.nodes:
        for value in node.inputs:
            if value.role is not Role.MATMUL:
                continue
            key = value.name, value.role
            if key in uses:
                uses[key] = uses[key]._replace(times=uses[key].times + 1)
            else:
                uses[key] = Use(flops, 1)
                flops = 0
        flops += node.flops
    return uses
