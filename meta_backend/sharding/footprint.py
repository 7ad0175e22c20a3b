"""Counts the memory that a model takes on one device."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Role, Value
from meta_backend.sharding.overlap import overlapped_peak_bytes
from meta_backend.sharding.program import Collective, CommGroup, Plan, Program, WeightKey


class MemoryKind(Protocol):
    """What this module needs to know of a kind of device. The backends describe each kind."""

    @property
    def can_stream(self) -> bool: ...

    @property
    def packing_bytes(self) -> int: ...

    def scratch_bytes(self, matrices: Collection[TensorType], streamed: Collection[TensorType] = ()) -> int: ...

    def activation_bytes(self, program: Program, own_groups: Collection[CommGroup] = ()) -> int | None: ...


class Use(NamedTuple):
    """Where in its program a matrix is first multiplied by, and how often in all."""

    flops_before: int
    """The work since the first use of the matrix before it, behind which its copy can hide."""
    times: int


@dataclass(frozen=True)
class Footprint:
    """One device's weights, its peak of activations, and the scratch buffers of its matmuls and collectives.

    A streamed weight stays in pinned host memory, and passes through the scratch buffers each time that it is used.
    """

    kind: MemoryKind | None
    """A device of no known kind has no scratch buffers, and cannot stream."""
    weights: Mapping[WeightKey, Value]
    activation_bytes: int
    streamable: Mapping[WeightKey, Use]
    """The weights that could be streamed, in the order of their first use."""
    streamed: frozenset[WeightKey] = frozenset()
    packing_bytes: int = 0
    """The buffer through which its collectives pass. It is a part of `scratch_bytes`."""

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
        streamed = [matrices[key] for key in self.streamed]
        return self.kind.scratch_bytes(list(matrices.values()), streamed) + self.packing_bytes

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
            max(self.packing_bytes, other.packing_bytes),
        )


def footprints_of(plan: Plan, kinds: Sequence[MemoryKind | None]) -> list[Footprint]:
    """The footprint of each device, with no weight streamed."""
    peaks = activation_bytes_on(plan, kinds)
    return [
        Footprint(
            kind,
            program.weights,
            peaks[rank],
            streamable=_streamable(program) if kind and kind.can_stream else {},
            packing_bytes=kind.packing_bytes if kind and _own_groups(plan, rank, kinds) else 0,
        )
        for rank, (kind, program) in enumerate(zip(kinds, plan.programs, strict=True))
    ]


def activation_bytes_on(plan: Plan, kinds: Sequence[MemoryKind | None]) -> list[int]:
    """The peak of each device, with what its kind needs beyond the plan's own tensors."""
    key = tuple(kinds)
    if key not in plan.peaks_by_kinds:
        peaks = []
        for rank, (kind, program) in enumerate(zip(kinds, plan.programs, strict=True)):
            own = kind.activation_bytes(program, _own_groups(plan, rank, kinds)) if kind else None
            if own is None and any(isinstance(step, Collective) and step.may_overlap for step in program.steps):
                own = overlapped_peak_bytes(program, lambda step: step.may_overlap)
            peaks.append(plan.activation_bytes[rank] if own is None else own)
        plan.peaks_by_kinds[key] = peaks
    return plan.peaks_by_kinds[key]


def with_allowances(activations: Sequence[int], plan: Plan, kinds: Sequence[MemoryKind | None]) -> list[int]:
    """`activations` has each device's bytes as the plan counts them. This adds what its kind needs beyond those."""
    peaks = zip(activations, plan.activation_bytes, activation_bytes_on(plan, kinds), strict=True)
    return [nbytes + on_kind - planned for nbytes, planned, on_kind in peaks]


def _own_groups(plan: Plan, rank: int, kinds: Sequence[MemoryKind | None]) -> set[CommGroup]:
    """The groups in which a device meets only its own kind. A device of no known kind might be of that one."""
    alike = (kinds[rank], None)
    return {group for group in plan.comm_groups[rank] if all(kinds[member] in alike for member in group[0])}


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
