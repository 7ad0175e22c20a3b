"""Runs a plan in numpy, with every device in this process."""

from collections.abc import Generator, Mapping

import numpy as np

from meta_backend.ir.graph import Value
from meta_backend.ir.interpreter import run_nodes
from meta_backend.ir.ranges import take_ranges
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import Collective, Plan, Program, in_lockstep, put_block

Offer = tuple[Collective, np.ndarray]


def simulate(plan: Plan, tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The results of `plan` for the weights and inputs in `tensors`."""
    states = [
        {v: plan.share(rank, v.name, tensors[v.name]) for v in (*program.inputs.values(), *program.weights.values())}
        for rank, program in enumerate(plan.programs)
    ]
    in_lockstep(list(map(_run, plan.programs, states)), exchange)
    return plan.assemble(
        [
            {index: state[value] for index, value in program.outputs.items()}
            for program, state in zip(plan.programs, states, strict=True)
        ]
    )


def _run(program: Program, state: dict[Value, np.ndarray]) -> Generator[tuple[Group, Offer], np.ndarray, None]:
    for step in program.steps:
        if isinstance(step, Collective):
            source = state[step.source] if step.source.nbytes else np.empty(step.source.shape)
            state[step.result] = yield step.group, (step, source)
        else:
            run_nodes(step.nodes, state)


def exchange(offers: list[Offer]) -> list[np.ndarray]:
    """What each member of a collective gets."""
    (step, _), sources, members = offers[0], [source for _, source in offers], range(len(offers))
    if len({(each.kind, each.whole.shape, each.split, each.counts) for each, _ in offers}) > 1:
        raise ValueError(f"devices {step.group} met at different collectives")
    if step.kind == "send":
        return [sources[1], sources[0]]
    if step.counts:
        offered = np.concatenate([source for source in sources if source.size])
        return [take_ranges(offered, 0, tuple(step.routed(origin, member) for origin in members)) for member in members]
    if step.split is None:
        return [np.asarray(np.sum(sources, axis=0))] * len(offers)
    if step.kind == "reduce_scatter":
        return [take_ranges(np.sum(sources, axis=0), step.split.dim, step.split.ranges(member)) for member in members]
    whole = np.empty(step.result.shape, max(sources, key=np.size).dtype)
    for member, source in enumerate(sources):
        put_block(whole, {step.split.dim: step.split.ranges(member)}, source)
    return [whole] * len(offers)
