"""Settles a model's policy and shares for the devices that it has, once, from a typical graph."""

import functools
from collections.abc import Callable, Mapping, Sequence

from meta_backend.cluster import survey
from meta_backend.cluster.allowance import Allowance
from meta_backend.cluster.group import ActorGroup
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.device.probe import work_of
from meta_backend.graph.dtypes import TensorType
from meta_backend.graph.ir import Graph
from meta_backend.sharding.auto import choose, is_worth_choosing, settle_shares
from meta_backend.sharding.capacity import Limit
from meta_backend.sharding.policy import Policy, Sharding


def settle(
    sharding: Sharding,
    remake: Callable[[Policy, tuple[int, ...]], Sharding],
    graph: Graph,
    types: Mapping[str, TensorType],
    group: ActorGroup,
    allowance: Allowance,
    limits: Sequence[Limit],
    options: KernelOptions,
) -> Sharding:
    """`sharding` with its ratios set, or for `auto` the one that won."""
    ratios, work = allowance.ratios, work_of(graph, types)
    if sharding.goal and is_worth_choosing(graph, group.hosts):
        hardware = survey.survey(group, work, options)
        return choose(graph, remake, hardware, limits, allowance.grid, ratios, sharding.goal)[0]

    may_differ = bool(work) and (len(set(group.hardware)) > 1 or group.spans_hosts)
    speeds = functools.partial(survey.speeds, group, work, options) if may_differ else list
    settle_shares(sharding, functools.partial(sharding.try_plan, graph), group.hosts, limits, ratios, speeds)
    return sharding
