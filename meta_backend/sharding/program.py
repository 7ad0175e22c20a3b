"""What the planner produces: for each device, a list of steps as picklable data."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from meta_backend.ir.copying import copy_into
from meta_backend.ir.dtypes import TensorType, numpy_type
from meta_backend.ir.graph import Node, Role, Value
from meta_backend.ir.primitives import Slice, Zeros
from meta_backend.ir.ranges import Ranges, take_ranges, within
from meta_backend.sharding.placement import Group, Overlapping, Placement, Split

CollectiveKind = Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "halo_exchange", "send"]
CommGroup = tuple[Group, bool]
"""A group, and whether its first member only sends to its second."""
WeightKey = tuple[str, Role]
Block = dict[int, Ranges]
"""What one device has of a tensor: the pieces of each dimension that is not whole."""


@dataclass
class Compute:
    """Nodes that a device runs without waiting for another."""

    nodes: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class Reason:
    """Why a tensor moves, for people."""

    op: str = ""
    """What needs it in another form."""
    origin: str = ""
    """The weight or input that its present form follows from."""
    rival: str = ""
    """The one that the wanted form follows from."""
    dim: int = 0
    """In an exchange, the dimension along which it is wanted."""


@dataclass(frozen=True)
class Collective:
    """One member's part in moving a tensor within a group. Every member has such a step, in the same order."""

    kind: CollectiveKind
    group: Group
    source: Value
    result: Value
    split: Split | None
    """How the result of a reduce-scatter, or the source of an all-gather, is divided."""
    label: str
    """The weight or input that the tensor last came from, for people."""
    reason: Reason = field(default_factory=Reason)
    counts: tuple[tuple[int, ...], ...] = ()
    """For an all-to-all or a halo exchange: `counts[a][b]` rows of the first dimension go from member a to member b.

    The source has its rows in the order of their destinations, and the result in the order of their origins.
    """
    may_overlap: bool = False
    """It joins one device of each of several hosts, which can compute while it runs."""
    may_round: bool = False
    """Between hosts its floats may travel as BF16, because a matmul before or after it rounds them as much."""

    @property
    def whole(self) -> Value:
        """All that moves. A send's source is empty on the device that receives, and its result on the other."""
        if self.counts:
            return Value((sum(map(sum, self.counts)), *self.source.shape[1:]), self.source.dtype)
        return self.result if self.kind == "all_gather" or not self.source.nbytes else self.source

    def routed(self, origin: int, destination: int) -> tuple[int, int]:
        """The rows that go from one member to another, counted in all the members' sources laid end to end."""
        start = sum(map(sum, self.counts[:origin])) + sum(self.counts[origin][:destination])
        return start, start + self.counts[origin][destination]

    def as_gather(self) -> "Collective":
        """The all-gather that lays all the members' sources end to end."""
        split = Split(0, (tuple(map(sum, self.counts)),))
        return Collective("all_gather", self.group, self.source, self.whole, split, self.label)

    @property
    def comm_group(self) -> CommGroup:
        return self.group, self.kind == "send"


Step = Compute | Collective


class Access(NamedTuple):
    """The memory that one node or collective touches."""

    reads: Sequence[Value]
    writes: Sequence[Value]
    temporary_bytes: int = 0
    """What it needs beside those, only while it runs."""


def accesses_of(step: Step) -> list[Access]:
    if isinstance(step, Compute):
        return [Access(node.inputs, node.outputs) for node in step.nodes]
    return [Access((step.source,), (step.result,))]


@dataclass
class Program:
    """All that one device does in a call. Its values are that device's parts, and none that a node reads is empty."""

    inputs: dict[str, Value] = field(default_factory=dict)
    weights: dict[WeightKey, Value] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: dict[int, Value] = field(default_factory=dict)
    """The results that this device sends back, by their position among the graph's outputs."""

    def add(self, node: Node) -> None:
        """Empty shards are dealt with here, so that no executor meets an empty tensor."""
        if 0 in node.output.shape:
            return
        sources = [value for value in node.inputs if 0 not in value.shape]
        if len(sources) < len(node.inputs):
            if isinstance(node.op, Slice) and sources:  # an empty source shifts no index
                node = Node(node.op, tuple(sources), node.outputs)
            else:
                node = Node(Zeros(node.output.shape, node.output.dtype), (), node.outputs)
        if not self.steps or not isinstance(last := self.steps[-1], Compute):
            self.steps.append(last := Compute())
        last.nodes.append(node)

    def append(self, step: Step) -> None:
        """Nodes that follow nodes join their step."""
        if isinstance(step, Compute) and self.steps and isinstance(last := self.steps[-1], Compute):
            last.nodes += step.nodes
        else:
            self.steps.append(step)

    @property
    def nodes(self) -> Iterator[Node]:
        return (node for step in self.steps if isinstance(step, Compute) for node in step.nodes)

    @property
    def comm_groups(self) -> set[CommGroup]:
        return {step.comm_group for step in self.steps if isinstance(step, Collective)}

    @property
    def output_bytes(self) -> int:
        return sum(value.nbytes for value in self.outputs.values())

    def view_outputs(self, memory: np.ndarray) -> dict[int, np.ndarray]:
        """The results as they lie one after another in `memory`."""
        views, start = {}, 0
        for index, value in self.outputs.items():
            views[index] = np.ndarray(value.shape, numpy_type(value.dtype), memory.data, start)
            start += value.nbytes
        return views

    def peak_activation_bytes(self) -> int:
        """The most that inputs and intermediate tensors need at once, if none is computed in place."""
        return self.peak_bytes([access for step in self.steps for access in accesses_of(step)])

    def peak_bytes(self, accesses: Sequence[Access]) -> int:
        """As `peak_activation_bytes`, for a device that runs the program as these accesses, in order."""
        weights, live = set(self.weights.values()), {value: value.nbytes for value in self.outputs.values()}
        total, peak = sum(live.values()), 0
        for operands, results, temporary_bytes in reversed(accesses):
            for value in operands:
                if value not in live and value not in weights:
                    live[value] = value.nbytes
                    total += live[value]
            peak = max(peak, total + temporary_bytes)
            for value in results:
                total -= live.pop(value, 0)
        return peak


@dataclass
class Plan:
    """The programs of all devices for one graph, with the placements that led to them."""

    group: Group
    placements: Mapping[str, Placement]
    """Of the weights and inputs by name, along the grid's first axis."""
    programs: list[Program]
    outputs: Mapping[int, tuple[TensorType, Placement]]
    inner: Sequence[Sequence["Plan"]] = ()
    """For each further axis of the grid, how it divides each program of the axes before."""

    @property
    def grid(self) -> tuple[int, ...]:
        return len(self.group), *(len(plans[0].group) for plans in self.inner)

    @property
    def collectives(self) -> list[Collective]:
        """Each one once, or on a grid those of the first group along each axis."""
        if self.is_pipeline:
            leaders = self.programs[:: len(self.programs) // len(self.group)]
            steps = (step for program in leaders for step in program.steps if isinstance(step, Collective))
            return [step for step in steps if step.kind != "send" or step.source.nbytes]
        first_working = next((program for program in self.programs if program.steps), self.programs[0])
        programs = self.programs if self.inner else [first_working]
        return max(([step for step in program.steps if isinstance(step, Collective)] for program in programs), key=len)

    @functools.cached_property
    def comm_groups(self) -> list[set[CommGroup]]:
        return [program.comm_groups for program in self.programs]

    @functools.cached_property
    def is_pipeline(self) -> bool:
        return any(is_send for comm_groups in self.comm_groups for _, is_send in comm_groups)

    @functools.cached_property
    def activation_bytes(self) -> list[int]:
        """The peak on each device."""
        return [program.peak_activation_bytes() for program in self.programs]

    @functools.cached_property
    def flops(self) -> list[int]:
        """The work of each device."""
        return [sum(node.flops for node in program.nodes) for program in self.programs]

    @functools.cached_property
    def peaks_by_kinds(self) -> dict[tuple[object, ...], list[int]]:
        """What `footprint.activation_bytes_on` has found for this plan. Every call asks for it."""
        return {}

    def weight_bytes(self) -> list[int]:
        return [sum(value.nbytes for value in program.weights.values()) for program in self.programs]

    def along_axes(self, rank: int) -> list[tuple["Plan", int]]:
        """For each axis, the plan that divides this device's program, and its position in that group."""
        found, beneath = [], len(self.programs)
        for plans, size in zip(([self], *self.inner), self.grid, strict=True):
            found.append((plans[rank // beneath], rank % beneath // (beneath // size)))
            beneath //= size
        return found

    def block(self, rank: int, key: str | int) -> Block:
        """Of a weight or input by its name, or of a result by its position."""
        if (rank, key) not in self._blocks:
            block: Block = {}
            for plan, member in self.along_axes(rank):
                placement = plan.placements[key] if isinstance(key, str) else plan.outputs[key][1]
                if isinstance(placement, Split | Overlapping):
                    dim, ranges = placement.dim, placement.ranges(member)
                    block[dim] = within(block[dim], ranges) if dim in block else ranges
            self._blocks[rank, key] = block
        return self._blocks[rank, key]

    @functools.cached_property
    def _blocks(self) -> dict[tuple[int, str | int], Block]:
        return {}

    def share(self, rank: int, name: str, array: np.ndarray) -> np.ndarray:
        """The part of the weight or input `name` that one device gets."""
        return take_block(array, self.block(rank, name))

    def assemble(self, returned: Sequence[Mapping[int, np.ndarray]]) -> list[np.ndarray]:
        """Join what the devices sent back into whole, writable results."""
        return [self.assemble_one(index, returned) for index in self.outputs]

    def assemble_one(self, index: int, returned: Sequence[Mapping[int, np.ndarray]]) -> np.ndarray:
        found, _ = self.outputs[index]
        whole = np.empty(found.shape, numpy_type(found.dtype))
        for rank, pieces in enumerate(returned):
            if index in pieces:
                put_block(whole, self.block(rank, index), pieces[index])
        return whole


def take_block(array: np.ndarray, block: Block) -> np.ndarray:
    for dim, ranges in block.items():
        array = take_ranges(array, dim, ranges)
    return array


def put_block(whole: np.ndarray, block: Block, part: np.ndarray) -> None:
    def pieces(dim: int) -> list[tuple[slice, slice]]:
        ranges = block.get(dim, ((0, whole.shape[dim]),))
        ends = itertools.accumulate(stop - start for start, stop in ranges)
        return [(slice(a, b), slice(end - (b - a), end)) for (a, b), end in zip(ranges, ends, strict=True)]

    for piece in itertools.product(*map(pieces, range(max(block, default=-1) + 1))):
        there, here = ([pair[side] for pair in piece] for side in (0, 1))
        copy_into(whole[tuple(there)] if there else whole, part[tuple(here)] if here else part)


Offer = TypeVar("Offer")
Answer = TypeVar("Answer")


def in_lockstep(
    ranks: Sequence[Generator[tuple[Group, Offer], Answer, None]], meet: Callable[[list[Offer]], Sequence[Answer]]
) -> None:
    """Run each rank until it names a group and makes an offer. Once all members have, `meet` answers each."""
    ready: deque[tuple[int, Answer | None]] = deque((rank, None) for rank in range(len(ranks)))
    waiting: dict[Group, dict[int, Offer]] = {}
    while ready:
        rank, answer = ready.popleft()
        try:
            group, offer = ranks[rank].send(answer)  # type: ignore[arg-type]
        except StopIteration:
            continue
        offers = waiting.setdefault(group, {})
        offers[rank] = offer
        if len(offers) == len(group):
            del waiting[group]
            ready.extend(zip(group, meet([offers[member] for member in group]), strict=True))
    if waiting:
        raise ValueError(f"the groups {list(waiting)} wait for devices that never come")
