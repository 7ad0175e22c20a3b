"""Makes the collectives that cross between hosts cheaper. It rewrites a finished plan, and knows no model."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from meta_backend.ir.dtypes import F32, DType
from meta_backend.sharding.pieces import cut_into_pieces, is_worth_cutting, sums_of_linears
from meta_backend.sharding.program import Collective, CommGroup, Plan, Program
from meta_backend.sharding.reordering import exchanges_first
from meta_backend.sharding.rounding import rounded_values

# A smaller collective is bound by the link's latency, so it is left as it is.
_LEAST_BYTES = 64 << 10


def for_network(plan: Plan, hosts: Sequence[int], rounded_types: Collection[DType]) -> Plan:
    """`hosts` has each rank's host. The matmuls by weights of the `rounded_types` keep 8 bits of their activations."""
    crossings = [steps for steps in _steps_by_collective(plan) if _is_large_crossing(steps[0], hosts)]
    if not crossings:
        return plan
    made, read = rounded_values(plan.programs, rounded_types)
    linears = sums_of_linears(plan.programs)
    marked: dict[Collective, Collective] = {}
    to_cut: set[Collective] = set()
    for steps in crossings:
        first = steps[0]
        was_rounded = all(step.source in made for step in steps if step.source.nbytes)
        will_be_rounded = all(step.result in read for step in steps if step.result.nbytes)
        may_round = first.whole.dtype is F32 and (was_rounded or will_be_rounded)
        may_overlap = len({hosts[rank] for rank in first.group}) == len(first.group)
        marked |= {step: dataclasses.replace(step, may_overlap=may_overlap, may_round=may_round) for step in steps}
        if may_overlap and is_worth_cutting(first) and any(step.source in linears for step in steps):
            to_cut.update(marked[step] for step in steps)
    programs = [exchanges_first(cut_into_pieces(_replaced(each, marked), to_cut, linears)) for each in plan.programs]
    return dataclasses.replace(plan, programs=programs)


def _is_large_crossing(step: Collective, hosts: Sequence[int]) -> bool:
    """A pipeline's send carries the residual stream, and its receiver has nothing to do meanwhile."""
    crosses = len({hosts[rank] for rank in step.group}) > 1
    return crosses and step.kind != "send" and step.whole.nbytes >= _LEAST_BYTES


def _steps_by_collective(plan: Plan) -> list[list[Collective]]:
    """For each collective, the steps of all its members. What is decided for one must hold for all."""
    found: dict[tuple[CommGroup, int], list[Collective]] = defaultdict(list)
    for program in plan.programs:
        counts = Counter[CommGroup]()
        for step in program.steps:
            if isinstance(step, Collective):
                found[step.comm_group, counts[step.comm_group]].append(step)
                counts[step.comm_group] += 1
    return list(found.values())


def _replaced(program: Program, new: Mapping[Collective, Collective]) -> Program:
    steps = [new.get(step, step) if isinstance(step, Collective) else step for step in program.steps]
    return dataclasses.replace(program, steps=steps)
