"""Plans a graph under a layout: turns the policy's answers into exact placements, and partitions by them."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from meta_backend.errors import PolicyError
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph
from meta_backend.sharding.alignment import find_families, share_out
from meta_backend.sharding.crossings import for_network
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.partition.annotations import Annotations, Scatter, TokenSplit
from meta_backend.sharding.partition.idle_devices import with_idle_devices
from meta_backend.sharding.partition.outline import Outline
from meta_backend.sharding.partition.partitioner import add_axis, make_plan
from meta_backend.sharding.partition.stages import assign_stages, stages_of_weights
from meta_backend.sharding.partition.time_split import on_first_member, split_repeatably, split_time
from meta_backend.sharding.placement import Placement, Split
from meta_backend.sharding.policy.policy_forms import spread
from meta_backend.sharding.policy.presets import first_cut_op, gathered_at_once, input_splits, tensor_splits
from meta_backend.sharding.policy.split_state import Choice, block_along
from meta_backend.sharding.program import Plan
from meta_backend.sharding.sizing import Families, with_sizes

_Alignments = dict[tuple[str, int, int], int]


class _Axis(NamedTuple):
    """What a layout asks of one axis of the grid, for one graph."""

    preset: str | None
    shares: tuple[float, ...]
    """The share of each position along the axis."""
    is_one_host: bool
    """Whether each group along the axis lies within a host."""
    is_last: bool
    choices: Mapping[str, Choice]
    """The policy's answers for the inputs, and for the weights that no earlier graph has used."""
    fixed: Mapping[str, Placement]
    """The placements of the other weights."""
    repeatable: bool


def partition(graph: Graph, layout: Layout, repeatable: bool = False) -> Plan:
    """Plan `graph` under `layout`.

    If `repeatable`, the `time` preset gives the very bits that the first device would give alone.
    """
    return partition_and_fix(graph, layout, repeatable)[0]


def partition_and_fix(graph: Graph, layout: Layout, repeatable: bool = False) -> tuple[Plan, Layout]:
    """The plan of `partition`, and the layout under which later graphs leave the weights where this plan has them."""
    return Planner(graph).partition_and_fix(layout, repeatable)


class Planner:
    """Plans one graph under any number of layouts, and studies its structure only once."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._outline = graph, Outline.of(graph)
        self._families = functools.cache(functools.partial(find_families, graph))

    def partition(self, layout: Layout) -> Plan:
        return self.partition_and_fix(layout)[0]

    def partition_and_fix(self, layout: Layout, repeatable: bool = False) -> tuple[Plan, Layout]:
        if layout.members:
            plan, among = self.partition_and_fix(layout.among_members(), repeatable)
            return with_idle_devices(plan, self.graph, layout.members, len(layout.ratios)), dataclasses.replace(
                among, members=layout.members, grid=layout.grid, ratios=layout.ratios, hosts=layout.hosts
            )

        graph, families, layout = self.graph, self._families, layout.with_usual_presets(self.graph)
        axes, alignments = _axes(graph, layout, repeatable), dict(layout.alignments)
        types = {**layout.weights, **_input_types(graph)}
        first, *others = (_annotate(graph, axis, layout, types, families) for axis in axes)
        plan = make_plan(self._outline, first, len(axes[0].shares))
        for axis, annotations in zip(axes[1:], others, strict=True):
            annotate = functools.partial(_nested, annotations, types, graph, families, alignments, plan)
            plan = add_axis(plan, annotate, len(axis.shares))

        by_axis = enumerate([plan.placements, *(annotations.placements for annotations in others)])
        fixed = {(axis, name): placements[name] for axis, placements in by_axis for name, _ in graph.weights}
        if len(set(layout.hosts)) > 1:
            plan = for_network(plan, layout.hosts, layout.rounded_types)
        return plan, dataclasses.replace(
            layout,
            axes=plan.grid,
            fixed={**layout.fixed, **fixed},
            alignments=alignments,
            stages={**stages_of_weights(plan), **layout.stages} if layout.presets[0] == "layers" else {},
            gathered=layout.gathered.union(*(annotations.gathered for annotations in (first, *others))),
        )


def _input_types(graph: Graph) -> dict[str, TensorType]:
    return {name: TensorType(value.shape, value.dtype) for name, value in graph.inputs.items()}


def _axes(graph: Graph, layout: Layout, repeatable: bool) -> list[_Axis]:
    """Ask the policy about the graph's inputs, and sort all that the layout says by axis."""
    ratios = layout.ratios
    answers = {name: layout.answers.ask(name, found, is_input=True) for name, found in _input_types(graph).items()}
    uses_grid = layout.weights_use_grid or any(isinstance(answer, tuple) for answer in answers.values())
    sizes = layout.axes or (layout.grid if uses_grid else (len(ratios),))
    if uses_grid and sizes != layout.grid:
        raise PolicyError("the policy used the grid for these inputs but not for earlier ones; use it for all")
    answers |= {name: layout.weight_choices[name] for name, _ in graph.weights if (0, name) not in layout.fixed}
    choices = {name: spread(name, answer, sizes) for name, answer in answers.items()}

    ratio_grid = np.reshape(ratios, sizes)
    host_grid = np.reshape(layout.hosts, sizes)
    return [
        _Axis(
            preset=layout.presets[axis] if axis < len(layout.presets) else None,
            shares=tuple(np.moveaxis(ratio_grid, axis, 0).reshape(size, -1).sum(1).tolist()),
            is_one_host=bool((host_grid == host_grid.take([0], axis)).all()),
            is_last=math.prod(sizes[axis + 1 :]) == 1,
            choices={name: each[axis] for name, each in choices.items()},
            fixed={name: layout.fixed[axis, name] for name, _ in graph.weights if name not in choices},
            repeatable=repeatable,
        )
        for axis, size in enumerate(sizes)
    ]


def _annotate(
    graph: Graph, axis: _Axis, layout: Layout, types: Mapping[str, TensorType], families: Families
) -> Annotations:
    """What the policy or the preset of one axis says about a graph."""
    if axis.preset == "time" and axis.repeatable:
        is_only_axis = len(axis.shares) == len(layout.ratios)
        if layout.is_batch_invariant and is_only_axis and len(axis.shares) > 1:
            return split_repeatably(graph, axis.shares)
        return on_first_member(graph)
    if axis.preset == "time":
        return split_time(graph, axis.shares)
    if axis.preset == "layers":
        return assign_stages(graph, axis.shares, axis.fixed, layout.stages)
    chosen = {**axis.choices, **input_splits(axis.preset, graph, families)}
    cuts_weights = axis.preset in ("tensor", "heads") and len(axis.shares) > 1
    gathered = layout.gathered if cuts_weights else frozenset()
    if cuts_weights and (new := chosen.keys() - graph.inputs.keys() - layout.pinned):
        cuts = tensor_splits(graph, families(), only_heads=axis.preset == "heads")
        chosen |= {name: cut for name, cut in cuts.items() if name in new}
        gathered |= gathered_at_once(graph, families())
    placements = {**axis.fixed, **with_sizes(chosen, types, graph, families, axis.shares)}
    if axis.preset == "sequence" and len(axis.shares) > 1:
        of_weights = {name: placement for name, placement in placements.items() if name not in graph.inputs}
        return Annotations(of_weights, tokens=TokenSplit(axis.shares, first_cut_op(graph), axis.is_last))
    return Annotations(placements, scatter=_scatter(axis), gathered=gathered)


def _scatter(axis: _Axis) -> Scatter:
    # Under `heads`, scattering is what divides the work between one attention and the next.
    if axis.preset == "heads" and len(axis.shares) > 1:
        return Scatter(axis.shares, 0)
    return Scatter.where_it_pays(len(axis.shares), axis.is_one_host)


def _nested(
    annotations: Annotations,
    types: Mapping[str, TensorType],
    graph: Graph,
    families: Families,
    alignments: _Alignments,
    plan: Plan,
    rank: int,
) -> Annotations:
    """Where an earlier axis has cut the same dimension, its part is cut in the same proportions."""
    result, program = dict(annotations.placements), plan.programs[rank]
    wholes = (*graph.inputs.values(), *graph.weights.values())
    for whole, part in zip(wholes, (*program.inputs.values(), *program.weights.values()), strict=True):
        name, split = whole.name, annotations.placements.get(whole.name)
        if not isinstance(split, Split) or part.shape[split.dim] == whole.shape[split.dim]:
            continue
        family, block = families()[whole, split.dim], block_along(types[name], split.dim)
        held = _segments_held(plan, rank, name, split.dim)
        if len(held) == len(split.segments) == len(family.segments) and sum(held) == part.shape[split.dim]:
            runs = zip(held, split.segments, (each.family for each in family.segments), strict=True)
        else:
            runs = zip([part.shape[split.dim]], [split.sizes()], [family], strict=True)
        segments = []
        for index, (size, sizes, own) in enumerate(runs):
            unit = math.lcm(sum(sizes) // own.pieces or 1, block)
            if name not in graph.inputs:
                unit = alignments.setdefault((name, split.dim, index), unit)
            unit = block if size % unit else unit
            counts = share_out(size // unit, sizes, range(len(sizes))) if size else [0] * len(sizes)
            segments.append(tuple(count * unit for count in counts))
        result[name] = Split(split.dim, tuple(segments))
    return dataclasses.replace(annotations, placements=result)


def _segments_held(plan: Plan, rank: int, name: str, dim: int) -> list[int]:
    """The size of each segment that the last axis to cut that dimension has left on a device."""
    for each, member in reversed(plan.along_axes(rank)):
        if isinstance(split := each.placements[name], Split) and split.dim == dim:
            return [sizes[member] for sizes in split.segments]
    return []
