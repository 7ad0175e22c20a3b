"""Turns a policy's answers into exact placements for the weights and inputs, and those into plans."""

import functools
import math
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from meta_backend.errors import PolicyError
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph
from meta_backend.sharding.alignment import find_families, share_out
from meta_backend.sharding.cost import Prediction
from meta_backend.sharding.explain.plan_summary import disagreements
from meta_backend.sharding.partition.layers import make_layers_plan
from meta_backend.sharding.partition.planner import Scatter, add_axis, make_plan
from meta_backend.sharding.partition.windows import can_split_time, make_time_plan
from meta_backend.sharding.placement import Placement, Split
from meta_backend.sharding.policy.policy_forms import Answer, Answers, spread
from meta_backend.sharding.policy.policy_forms import Policy as Policy
from meta_backend.sharding.policy.presets import GOALS, choose_preset, input_splits, tensor_splits
from meta_backend.sharding.policy.split_state import block_along
from meta_backend.sharding.program import Plan, Program
from meta_backend.sharding.sizing import Families, with_sizes


class Sharding:
    """One policy applied to one set of weights. A weight's placement is fixed by the first graph that uses it."""

    def __init__(
        self,
        policy: Policy,
        weights: Mapping[str, TensorType],
        input_names: Collection[str],
        grid: int | tuple[int, ...],
        pinned: Mapping[str, Answer] | None = None,
    ) -> None:
        if clash := weights.keys() & set(input_names):
            raise PolicyError(f"{min(clash)!r} names both a weight and an input; rename one")
        self._grid = (grid,) if isinstance(grid, int) else grid
        self.reason = ""
        self.predicted: Prediction | None = None
        """For the typical call, if `auto` chose this by cost."""
        self.ratios: Sequence[float] = (1.0,) * math.prod(self._grid)
        """The shares of each split that gives neither sizes nor ratios."""
        self.hosts: Sequence[int] = (0,) * len(self.ratios)
        self._weights, self._pinned = weights, set(pinned or ())
        self._answers = Answers(policy, weights, input_names, self._grid, pinned or {})
        self._presets = self._answers.presets
        # Asked now, so that a mistake is reported before anything is traced or loaded.
        self._choices = {name: self._answers.ask(name, found, is_input=False) for name, found in weights.items()}
        self._fixed: dict[tuple[int, str], Placement] = {}
        """By axis and name, as cuts of the whole weight."""
        self._units: dict[tuple[str, int], int] = {}
        self._warned = False
        self._axes: tuple[int, ...] | None = None

    @property
    def preset(self) -> str | None:
        """None unless every axis has one."""
        return ",".join(filter(None, self._presets)) if all(self._presets) else None

    @property
    def goal(self) -> str | None:
        """What `auto` is to choose for, if the whole policy is that."""
        return None if self._answers.by_axis or self._pinned else GOALS.get(self._presets[0] or "")

    def plan(self, graph: Graph, repeatable: bool = False) -> Plan:
        """If `repeatable`, the `time` preset leaves all to the first device, so that their number changes no bit."""
        plan, by_axis = self._plan(graph, self.ratios, repeatable)
        self._axes = plan.grid
        if not self.preset and not self._warned:
            for warning in disagreements(plan):
                self._warned = True
                warnings.warn(warning, stacklevel=5)
        self._fixed |= {(axis, name): placed[name] for axis, placed in enumerate(by_axis) for name, _ in graph.weights}
        return plan

    def try_plan(self, graph: Graph, ratios: Sequence[float], repeatable: bool = False) -> Plan:
        """The plan under other ratios. It fixes no placement."""
        return self._plan(graph, ratios, repeatable)[0]

    def _plan(
        self, graph: Graph, ratios: Sequence[float], repeatable: bool
    ) -> tuple[Plan, list[Mapping[str, Placement]]]:
        if repeatable and self._presets[0] == "time":
            ratios = [rank == 0 for rank in range(len(ratios))]
        types = {name: TensorType(value.shape, value.dtype) for name, value in graph.inputs.items()}
        answers = {name: self._answers.ask(name, found, is_input=True) for name, found in types.items()}
        on_grid = self._answers.by_axis or any(isinstance(a, tuple) for a in (answers | self._choices).values())
        axes = self._axes or (self._grid if on_grid else (len(ratios),))
        if on_grid and axes != self._grid:
            raise PolicyError("the policy used the grid for these inputs but not for earlier ones; use it for all")
        answers |= {name: self._choices[name] for name, _ in graph.weights if (0, name) not in self._fixed}
        choices = {name: spread(name, answer, axes) for name, answer in answers.items()}

        families, types = functools.cache(lambda: find_families(graph)), {**self._weights, **types}
        by_axis: list[Mapping[str, Placement]] = []
        for axis, size in enumerate(axes):
            shares = tuple(np.moveaxis(np.reshape(ratios, axes), axis, 0).reshape(size, -1).sum(1).tolist())
            preset = self._preset_of(axis, graph, size)
            if preset == "time" and can_split_time(graph):
                plan = make_time_plan(graph, shares)
                by_axis.append(plan.placements)
                continue
            if preset == "layers":
                fixed = {name: self._fixed[0, name] for name, _ in graph.weights if (0, name) in self._fixed}
                plan = make_layers_plan(graph, shares, fixed)
                by_axis.append(plan.placements)
                continue
            hosts = np.reshape(self.hosts, axes)
            is_local = bool((hosts == hosts.take([0], axis)).all())
            # Under `heads`, scattering is what divides the work between one attention and the next.
            scatter = Scatter(shares, 0) if preset == "heads" and size > 1 else Scatter.where_it_pays(size, is_local)
            chosen = {name: each[axis] for name, each in choices.items()} | input_splits(preset, graph, families)
            if preset in ("tensor", "heads") and (new := chosen.keys() - graph.inputs.keys() - self._pinned):
                cuts = tensor_splits(graph, families(), only_heads=preset == "heads")
                chosen |= {name: cut for name, cut in cuts.items() if name in new}
            placed = {name: self._fixed[axis, name] for name, _ in graph.weights if name not in chosen}
            by_axis.append(placed := placed | with_sizes(chosen, types, graph, families, shares))
            if axis == 0:
                plan = make_plan(graph, placed, size, scatter)
            else:
                plan = add_axis(plan, functools.partial(self._nested, placed, types, graph, families), size, scatter)
        return plan, by_axis

    def _preset_of(self, axis: int, graph: Graph, members: int) -> str | None:
        if axis < len(self._presets) and self._presets[axis] in GOALS:
            self._presets[axis], self.reason = choose_preset(graph, members, can_use_time=axis == 0)
        return self._presets[axis] if axis < len(self._presets) else None

    def _nested(
        self, placed: Mapping[str, Placement], types: Mapping[str, TensorType], graph: Graph, families: Families,
        program: Program,
    ) -> dict[str, Placement]:  # fmt: skip
        """Where an earlier axis has cut the same dimension, its part is cut in the same proportions."""
        result = dict(placed)
        wholes = (*graph.inputs.values(), *graph.weights.values())
        for whole, part in zip(wholes, (*program.inputs.values(), *program.weights.values()), strict=True):
            name, split = whole.name, placed[whole.name]
            if isinstance(split, Split) and (size := part.shape[split.dim]) != whole.shape[split.dim]:
                block = block_along(types[name], split.dim)
                unit = math.lcm(whole.shape[split.dim] // families()[whole, split.dim].pieces, block)
                if name not in graph.inputs:
                    unit = self._units.setdefault((name, split.dim), unit)
                unit = block if size % unit else unit
                counts = share_out(size // unit, split.sizes(), range(len(split.sizes())))
                result[name] = Split(split.dim, (tuple(count * unit for count in counts),))
        return result
