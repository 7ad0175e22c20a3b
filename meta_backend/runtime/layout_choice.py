"""Chooses a model's policy and shares for the devices that it has, once, from a typical graph."""

import functools
from collections.abc import Callable, Mapping, Sequence

from meta_backend.backends.autotune.probe import work_of
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph
from meta_backend.runtime import profiling
from meta_backend.runtime.executor import Executor
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.sharding.layout import Policy, Sharding
from meta_backend.sharding.search.auto import choose, choose_shares, is_worth_choosing
from meta_backend.sharding.search.capacity import Limit


def choose_layout(
    sharding: Sharding,
    remake: Callable[[Policy, tuple[int, ...]], Sharding],
    graph: Graph,
    types: Mapping[str, TensorType],
    executor: Executor,
    config: MeshConfig,
    limits: Sequence[Limit],
    options: KernelOptions,
) -> Sharding:
    """`sharding` with its ratios set, or for `auto` the one that won."""
    ratios, work = config.ratios, work_of(graph, types)
    if sharding.goal and is_worth_choosing(graph, executor.hosts):
        hardware = profiling.profile_hardware(executor, work, options)
        return choose(graph, remake, hardware, limits, config.grid, ratios, sharding.goal)[0]

    may_differ = bool(work) and (len(set(executor.hardware)) > 1 or executor.spans_hosts)
    speeds = functools.partial(profiling.speeds, executor, work, options) if may_differ else list
    choose_shares(sharding, functools.partial(sharding.try_plan, graph), executor.hosts, limits, ratios, speeds)
    return sharding
