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
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.partition.annotations import Annotations, Scatter, split_time
from meta_backend.sharding.partition.partitioner import add_axis, make_plan
from meta_backend.sharding.partition.stages import assign_stages
from meta_backend.sharding.placement import Placement, Split
from meta_backend.sharding.policy.policy_forms import spread
from meta_backend.sharding.policy.presets import input_splits, tensor_splits
from meta_backend.sharding.policy.split_state import Choice, block_along
from meta_backend.sharding.program import Plan, Program
from meta_backend.sharding.sizing import Families, with_sizes


class _Axis(NamedTuple):
    """What a layout asks of one axis of the grid, for one graph."""

    preset: str | None
    shares: tuple[float, ...]
    """The share of each position along the axis."""
    is_one_host: bool
    """Whether each group along the axis lies within a host."""
    choices: Mapping[str, Choice]
    """The policy's answers for the inputs, and for the weights that no earlier graph has used."""
    fixed: Mapping[str, Placement]
    """The placements of the other weights."""
    repeatable: bool


def partition(graph: Graph, layout: Layout, repeatable: bool = False) -> Plan:
    """Plan `graph` under `layout`.

    If `repeatable`, the `time` preset leaves all the work to the first device, so that their number changes no bit.
    """
    return partition_and_fix(graph, layout, repeatable)[0]


def partition_and_fix(graph: Graph, layout: Layout, repeatable: bool = False) -> tuple[Plan, Layout]:
    """The plan of `partition`, and the layout under which later graphs leave the weights where this plan has them."""
    layout = layout.with_usual_presets(graph)
    alignments = dict(layout.alignments)
    plan, placements = _partition_axes(graph, _axes(graph, layout, repeatable), layout, alignments)
    fixed = {(axis, name): placed[name] for axis, placed in enumerate(placements) for name, _ in graph.weights}
    return plan, dataclasses.replace(layout, axes=plan.grid, fixed={**layout.fixed, **fixed}, alignments=alignments)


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
            choices={name: each[axis] for name, each in choices.items()},
            fixed={name: layout.fixed[axis, name] for name, _ in graph.weights if name not in choices},
            repeatable=repeatable,
        )
        for axis, size in enumerate(sizes)
    ]


def _partition_axes(
    graph: Graph, axes: list[_Axis], layout: Layout, alignments: dict[tuple[str, int], int]
) -> tuple[Plan, list[Mapping[str, Placement]]]:
    """The plan, and each axis's placements as cuts of the whole tensors. It adds to `alignments`."""
    families = functools.cache(lambda: find_families(graph))
    types = {**layout.weights, **_input_types(graph)}
    first, *others = (_annotate(graph, axis, layout.pinned, types, families) for axis in axes)
    plan = make_plan(graph, first, len(axes[0].shares))
    placements = [plan.placements, *(annotations.placements for annotations in others)]
    for axis, annotations in zip(axes[1:], others, strict=True):
        plan = add_axis(
            plan, functools.partial(_nested, annotations, types, graph, families, alignments), len(axis.shares)
        )
    return plan, placements


def _annotate(
    graph: Graph, axis: _Axis, pinned: frozenset[str], types: Mapping[str, TensorType], families: Families
) -> Annotations:
    """What the policy or the preset of one axis says about a graph."""
    if axis.preset == "time":
        return split_time(graph, axis.shares, axis.repeatable)
    if axis.preset == "layers":
        return assign_stages(graph, axis.shares, axis.fixed)
    chosen = {**axis.choices, **input_splits(axis.preset, graph, families)}
    if axis.preset in ("tensor", "heads") and (new := chosen.keys() - graph.inputs.keys() - pinned):
        cuts = tensor_splits(graph, families(), only_heads=axis.preset == "heads")
        chosen |= {name: cut for name, cut in cuts.items() if name in new}
    placements = {**axis.fixed, **with_sizes(chosen, types, graph, families, axis.shares)}
    return Annotations(placements, scatter=_scatter(axis))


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
    alignments: dict[tuple[str, int], int],
    program: Program,
) -> Annotations:
    """Where an earlier axis has cut the same dimension, its part is cut in the same proportions."""
    result = dict(annotations.placements)
    wholes = (*graph.inputs.values(), *graph.weights.values())
    for whole, part in zip(wholes, (*program.inputs.values(), *program.weights.values()), strict=True):
        name, split = whole.name, annotations.placements[whole.name]
        if isinstance(split, Split) and (size := part.shape[split.dim]) != whole.shape[split.dim]:
            block = block_along(types[name], split.dim)
            unit = math.lcm(whole.shape[split.dim] // families()[whole, split.dim].pieces, block)
            if name not in graph.inputs:
                unit = alignments.setdefault((name, split.dim), unit)
            unit = block if size % unit else unit
            counts = share_out(size // unit, split.sizes(), range(len(split.sizes())))
            result[name] = Split(split.dim, (tuple(count * unit for count in counts),))
    return dataclasses.replace(annotations, placements=result)
