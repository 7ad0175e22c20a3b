"""What the planner produces: for each device, a list of steps as picklable data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from meta_backend.graph.dtypes import I32, TensorType
from meta_backend.graph.ir import Node, Role, Value
from meta_backend.graph.numpy_executor import take_ranges
from meta_backend.sharding.placement import Group, Overlapping, Placement, Split

CollectiveKind = Literal["all_reduce", "reduce_scatter", "all_gather"]
WeightKey = tuple[str, Role]


@dataclass
class Compute:
    nodes: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class Collective:
    kind: CollectiveKind
    group: Group
    source: Value
    result: Value
    split: Split | None
    """How the result of a reduce-scatter, or the source of an all-gather, is divided."""
    label: str
    """The weight or input that the tensor last came from, for people."""

    @property
    def whole(self) -> Value:
        return self.result if self.kind == "all_gather" else self.source


Step = Compute | Collective


@dataclass
class Program:
    inputs: dict[str, Value] = field(default_factory=dict)
    weights: dict[WeightKey, Value] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: dict[int, Value] = field(default_factory=dict)
    """The results that this device sends back, by their position among the graph's outputs."""

    @property
    def output_bytes(self) -> int:
        return sum(value.nbytes for value in self.outputs.values())

    def view_outputs(self, memory: np.ndarray) -> dict[int, np.ndarray]:
        """The results as they lie one after another in `memory`."""
        views, start = {}, 0
        for index, value in self.outputs.items():
            views[index] = np.ndarray(value.shape, np.int32 if value.dtype == I32 else np.float32, memory.data, start)
            start += value.nbytes
        return views

    def peak_activation_bytes(self) -> int:
        """The most that inputs and intermediate tensors need at once, if none is computed in place."""
        uses = [
            use
            for step in self.steps
            for use in (
                [(*node.inputs, node.output) for node in step.nodes]
                if isinstance(step, Compute)
                else [(step.source, step.result)]
            )
        ]
        weights, live, peak = set(self.weights.values()), set(self.outputs.values()), 0
        for *operands, result in reversed(uses):
            live.update(operand for operand in operands if operand not in weights)
            peak = max(peak, sum(value.nbytes for value in live))
            live.discard(result)
        return peak


@dataclass
class Plan:
    group: Group
    placements: Mapping[str, Placement]
    """Of the weights and inputs, by name."""
    programs: list[Program]
    outputs: Sequence[tuple[TensorType, Placement]]

    @property
    def collectives(self) -> list[Collective]:
        return [step for step in self.programs[0].steps if isinstance(step, Collective)]

    def weight_bytes(self) -> list[int]:
        return [sum(value.nbytes for value in program.weights.values()) for program in self.programs]

    def share(self, member: int, name: str, array: np.ndarray) -> np.ndarray:
        """The part of the weight or input `name` that one device gets."""
        placement = self.placements[name]
        if isinstance(placement, Overlapping):
            return array[slice(*placement.spans[member])]
        return take_ranges(array, placement.dim, placement.ranges(member)) if isinstance(placement, Split) else array

    def assemble(self, returned: Sequence[Mapping[int, np.ndarray]]) -> list[np.ndarray]:
        """Join what the devices sent back into whole, writable results."""
        results = []
        for index, (found, placement) in enumerate(self.outputs):
            whole = np.empty(found.shape, np.int32 if found.dtype == I32 else np.float32)
            for member, pieces in enumerate(returned):
                if index in pieces and isinstance(placement, Split):
                    put_share(whole, placement, member, pieces[index])
                elif index in pieces:
                    whole[...] = pieces[index]
            results.append(whole)
        return results


def put_share(whole: np.ndarray, split: Split, member: int, share: np.ndarray) -> None:
    outer, taken = (slice(None),) * split.dim, 0
    for start, stop in split.ranges(member):
        whole[(*outer, slice(start, stop))] = share[(*outer, slice(taken, taken + stop - start))]
        taken += stop - start
