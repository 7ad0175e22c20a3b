"""Predicts how long one device takes over the nodes between two collectives."""

import itertools
import math
from collections.abc import Sequence

from meta_backend.ir.graph import Cost, Node
from meta_backend.sharding.speeds import Speed

# Most of what a GPU's loops move has 16 bits, and some of it is in the cache or in a product's epilogue.
_GPU_TRAFFIC = 0.3
_GPU_KERNEL_SECONDS = 3e-6


def compute_seconds(nodes: Sequence[Node], speed: Speed, is_gpu: bool) -> float:
    costs = [node.op.cost(node) for node in nodes]
    if not is_gpu:
        return sum(_seconds_on_cpu(cost, speed) for cost in costs)
    products = [_product_seconds_on_gpu(cost, speed) for cost in costs if cost.flops]
    loops = [nbytes * _GPU_TRAFFIC / speed.bytes_per_second for nbytes in _loop_bytes(nodes, costs)]
    return sum(max(seconds, _GPU_KERNEL_SECONDS) for seconds in products + loops)


def _seconds_on_cpu(cost: Cost, speed: Speed) -> float:
    if cost.weight_bytes:
        return max(cost.flops / speed.flops, cost.weight_bytes / speed.weight_bytes_per_second)
    if cost.flops:
        return cost.flops / speed.f32_flops / cost.efficiency
    return cost.traffic / speed.bytes_per_second


def _product_seconds_on_gpu(cost: Cost, speed: Speed) -> float:
    """Reading and decoding a weight hide behind the arithmetic only in part. All products use the same units."""
    if cost.weight_bytes:
        return math.hypot(cost.flops / speed.flops, cost.weight_bytes / speed.weight_bytes_per_second)
    return cost.flops / max(speed.flops, speed.f32_flops) / cost.gpu_efficiency


def _loop_bytes(nodes: Sequence[Node], costs: Sequence[Cost]) -> list[int]:
    """A GPU fuses all that lies between two products, so only what enters or leaves such a run goes through memory."""
    last_reads = {value: at for at, node in enumerate(nodes) for value in node.inputs}
    found = []
    for is_product, group in itertools.groupby(range(len(nodes)), lambda at: costs[at].flops > 0):
        run = list(group)
        unfused = sum(costs[at].traffic for at in run)
        if is_product or not unfused:
            continue
        made = {value for at in run for value in nodes[at].outputs}
        entering = {value for at in run for value in nodes[at].inputs} - made
        leaving = {value for value in made if last_reads.get(value, len(nodes)) > run[-1]}
        # A look-up or a slice reads only a part of its operand.
        found.append(min(sum(value.nbytes for value in entering | leaving), unfused))
    return found
