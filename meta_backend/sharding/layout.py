"""How one set of weights is laid out over the devices."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from meta_backend.errors import PolicyError
from meta_backend.ir.dtypes import DType, TensorType
from meta_backend.ir.graph import Graph
from meta_backend.sharding.cost import Prediction
from meta_backend.sharding.demand import ONE_CALL, Demand
from meta_backend.sharding.placement import Group, Placement
from meta_backend.sharding.policy.policy_forms import Answer, Answers, Choices
from meta_backend.sharding.policy.policy_forms import Policy as Policy
from meta_backend.sharding.policy.presets import GOALS, choose_preset
from meta_backend.sharding.program import WeightKey


@dataclass(frozen=True, eq=False)
class Layout:
    """One policy applied to one set of weights, with each device's share. It never changes.

    `Layout.of` makes one with equal shares, `choose_layout` fits it to the hardware, and `partition` plans a graph
    under it. A weight's placement is fixed by the first graph that uses it: `partition_and_fix` returns the layout
    that later graphs must use.
    """

    weights: Mapping[str, TensorType]
    input_names: Collection[str]
    grid: tuple[int, ...]
    answers: Answers
    """The policy, which is asked about each graph's inputs."""
    weight_choices: Mapping[str, Choices]
    """What the policy answered for each weight."""
    pinned: frozenset[str]
    """The weights that are on the devices already, which no preset may cut in another way."""
    presets: tuple[str | None, ...]
    """The preset of each axis that the policy names, or None where it is not a preset."""
    ratios: tuple[float, ...]
    """The devices' shares of each split that gives neither sizes nor ratios."""
    hosts: tuple[int, ...]
    """The number of each rank's host."""
    rounded_types: frozenset[DType] = frozenset()
    """The types of weight whose matmuls keep only 8 bits of their activations, on every device."""
    is_batch_invariant: bool = False
    """Whether convolutions and attention give a whole tile of rows the same bits on any of the devices."""
    members: Group | None = None
    """The only ranks that take part, in a row, if the others are left out. `axes`, `fixed` and `stages` count those."""
    demand: Demand = ONE_CALL
    """How many calls at a time `auto` chooses for."""
    reason: str = ""
    """Why `auto` chose the presets."""
    predicted: Prediction | None = None
    """The time of the typical call, if `auto` chose by cost."""
    axes: tuple[int, ...] | None = None
    """The grid that the first graph was planned on: the mesh's own, or all the devices in a row."""
    fixed: Mapping[tuple[int, str], Placement] = field(default_factory=dict)
    """The placements that earlier graphs have fixed, by axis and weight, as cuts of the whole weight."""
    alignments: Mapping[tuple[str, int, int], int] = field(default_factory=dict)
    """By weight, dimension and segment: where several axes cut it, the multiple at which earlier graphs have."""
    stages: Mapping[WeightKey, frozenset[int]] = field(default_factory=dict)
    """In a pipeline, the stages on which earlier graphs have put each weight in each of its roles."""
    gathered: frozenset[str] = frozenset()
    """The split weights whose products earlier graphs have found best gathered at once."""

    @classmethod
    def of(
        cls,
        policy: Policy,
        weights: Mapping[str, TensorType],
        input_names: Collection[str],
        grid: int | tuple[int, ...],
        pinned: Mapping[str, Answer] | None = None,
    ) -> "Layout":
        """Ask the policy about every weight, so that a mistake is reported before anything is traced or loaded."""
        if clash := weights.keys() & set(input_names):
            raise PolicyError(f"{min(clash)!r} names both a weight and an input; rename one")
        grid = (grid,) if isinstance(grid, int) else grid
        answers = Answers(policy, weights, input_names, grid, pinned or {})
        return cls(
            weights=weights,
            input_names=input_names,
            grid=grid,
            answers=answers,
            weight_choices={name: answers.ask(name, found, is_input=False) for name, found in weights.items()},
            pinned=frozenset(pinned or ()),
            presets=tuple(answers.presets),
            ratios=(1.0,) * math.prod(grid),
            hosts=(0,) * math.prod(grid),
        )

    @property
    def preset(self) -> str | None:
        """The presets' names, joined by commas. It is None unless every axis has one."""
        return ",".join(filter(None, self.presets)) if all(self.presets) else None

    @property
    def goal(self) -> str | None:
        """What `auto` is to choose for, if the whole policy is that."""
        return None if self.answers.by_axis or self.pinned else GOALS.get(self.presets[0] or "")

    @property
    def weights_use_grid(self) -> bool:
        """Whether the weights are placed along each axis of the grid, rather than on all the devices in a row."""
        return self.answers.by_axis or any(isinstance(choice, tuple) for choice in self.weight_choices.values())

    @property
    def working_ranks(self) -> Group:
        """The devices that have a share."""
        return tuple(rank for rank, share in enumerate(self.ratios) if share)

    def with_policy(self, policy: Policy, grid: tuple[int, ...]) -> "Layout":
        """A new layout of the same weights on the same devices."""
        return dataclasses.replace(
            Layout.of(policy, self.weights, self.input_names, grid),
            hosts=self.hosts,
            rounded_types=self.rounded_types,
            is_batch_invariant=self.is_batch_invariant,
        )

    def with_ratios(self, ratios: Sequence[float]) -> "Layout":
        return dataclasses.replace(self, ratios=tuple(ratios))

    def among_members(self) -> "Layout":
        """The layout for a mesh of only the `members`."""
        members = self.members or range(len(self.ratios))
        ratios = tuple(self.ratios[rank] for rank in members)
        hosts = tuple(self.hosts[rank] for rank in members)
        return dataclasses.replace(self, members=None, grid=(len(members),), ratios=ratios, hosts=hosts)

    def with_usual_presets(self, graph: Graph) -> "Layout":
        """Replace each `auto` by the usual preset for such a graph."""
        presets, reason = list(self.presets), self.reason
        sizes = self.grid if self.weights_use_grid else (len(self.ratios),)
        for axis, preset in enumerate(self.presets):
            if preset in GOALS:
                presets[axis], reason = choose_preset(graph, sizes[axis], can_use_time=axis == 0)
        return dataclasses.replace(self, presets=tuple(presets), reason=reason)
