"""Runs a plan in numpy, with every device in this process."""

from collections.abc import Iterator, Mapping

import numpy as np

from meta_backend.graph.ir import Value
from meta_backend.graph.numpy_executor import run_nodes, take_ranges
from meta_backend.sharding.program import Collective, Plan, Program, put_share


def simulate(plan: Plan, tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The results of `plan` for the weights and inputs in `tensors`."""
    states = [
        {v: plan.share(member, v.name, tensors[v.name]) for v in (*program.inputs.values(), *program.weights.values())}
        for member, program in enumerate(plan.programs)
    ]
    runners = [_until_collective(program, state) for program, state in zip(plan.programs, states, strict=True)]
    for steps in zip(*runners, strict=True):
        sources = [
            state[step.source] if step.source.nbytes else np.empty(step.source.shape)
            for step, state in zip(steps, states, strict=True)
        ]
        for member, (step, state) in enumerate(zip(steps, states, strict=True)):
            state[step.result] = _exchange(step, member, sources)
    return plan.assemble(
        [
            {index: state[value] for index, value in program.outputs.items()}
            for program, state in zip(plan.programs, states, strict=True)
        ]
    )


def _until_collective(program: Program, state: dict[Value, np.ndarray]) -> Iterator[Collective]:
    for step in program.steps:
        if isinstance(step, Collective):
            yield step
        else:
            run_nodes(step.nodes, state)


def _exchange(step: Collective, member: int, sources: list[np.ndarray]) -> np.ndarray:
    if step.split is None:
        return np.asarray(np.sum(sources, axis=0))
    if step.kind == "reduce_scatter":
        return take_ranges(np.sum(sources, axis=0), step.split.dim, step.split.ranges(member))
    whole = np.empty(step.result.shape, max(sources, key=np.size).dtype)
    for peer, source in enumerate(sources):
        put_share(whole, step.split, peer, source)
    return whole
