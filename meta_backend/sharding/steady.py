"""Takes out of a plan the work that stays the same from call to call, as that on a prompt does from step to step."""

import dataclasses
from collections.abc import Collection, Generator, Iterable, Sequence
from typing import NamedTuple

from meta_backend.ir.graph import Node, Value
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import Collective, Compute, Plan, Program, in_lockstep

# If the products of the steady inputs are larger than this on a device, only the inputs themselves are kept.
MOST_KEPT_BYTES = 256 << 20
_Work = Node | Collective


class SteadyPlans(NamedTuple):
    prelude: Plan
    """It takes the steady inputs. Each device keeps its results, and none goes back to the driver."""
    each_call: Plan
    """It takes the other inputs, and what the prelude has left under the names that `kept_name` gives."""


def kept_name(position: int) -> str:
    return f"(kept {position})"


def split_off_steady(plan: Plan, steady: Collection[str]) -> SteadyPlans:
    """The prelude gets every product and collective that depends on no input but the `steady` ones."""
    early: list[set[_Work]] = [set() for _ in plan.programs]
    searches = [_find_early_work(program, steady, found) for program, found in zip(plan.programs, early, strict=True)]
    in_lockstep(searches, lambda offers: [any(offers)] * len(offers))
    pairs = [_split(program, steady, found) for program, found in zip(plan.programs, early, strict=True)]
    if any(prelude.output_bytes > MOST_KEPT_BYTES for prelude, _ in pairs):
        pairs = [_split(program, steady, set()) for program in plan.programs]
    preludes, rests = map(list, zip(*pairs, strict=True))
    return SteadyPlans(
        dataclasses.replace(plan, programs=preludes, outputs={}), dataclasses.replace(plan, programs=rests)
    )


def _find_early_work(
    program: Program, steady: Collection[str], found: set[_Work]
) -> Generator[tuple[Group, bool], bool, None]:
    """At a collective, the members tell each other whether what they put into it varies."""
    varying = {value for name, value in program.inputs.items() if name not in steady}
    for work in _in_order(program):
        varies = not varying.isdisjoint(_operands(work))
        if isinstance(work, Collective):
            varies = yield work.group, varies
        if varies:
            varying.update(_results(work))
        elif isinstance(work, Collective) or work.flops:
            found.add(work)


def _split(program: Program, steady: Collection[str], early: set[_Work]) -> tuple[Program, Program]:
    """Cheap ops on a kept tensor are done again in each call, where they fuse with what reads them."""
    works = _in_order(program)
    later, read = _needed([work for work in works if work not in early], program.outputs.values())
    steady_inputs = {name: value for name, value in program.inputs.items() if name in steady}
    offered = [*steady_inputs.values(), *(value for work in works if work in early for value in _results(work))]
    kept = dict(enumerate(value for value in offered if value in read and value.nbytes))

    first = [work for work in works if work in early or isinstance(work, Node)]
    prelude = _program(steady_inputs, program, _needed(first, kept.values())[0], kept)
    inputs = {name: value for name, value in program.inputs.items() if name not in steady}
    inputs |= {kept_name(position): value for position, value in kept.items()}
    return prelude, _program(inputs, program, later, program.outputs)


def _needed(works: Sequence[_Work], wanted: Iterable[Value]) -> tuple[list[_Work], set[Value]]:
    """The work that `wanted` depends on, and the values that are read. Other devices count on every collective."""
    read, needed = set(wanted), []
    for work in reversed(works):
        if isinstance(work, Collective) or not read.isdisjoint(work.outputs):
            read.update(_operands(work))
            needed.append(work)
    return needed[::-1], read


def _program(inputs: dict[str, Value], source: Program, works: Iterable[_Work], outputs: dict[int, Value]) -> Program:
    program = Program(inputs, source.weights, [], outputs)
    for work in works:
        program.append(work if isinstance(work, Collective) else Compute([work]))
    return program


def _in_order(program: Program) -> list[_Work]:
    return [work for step in program.steps for work in _works_of(step)]


def _works_of(step: Compute | Collective) -> Sequence[_Work]:
    return step.nodes if isinstance(step, Compute) else [step]


def _operands(work: _Work) -> Sequence[Value]:
    return work.inputs if isinstance(work, Node) else (work.source,)


def _results(work: _Work) -> Sequence[Value]:
    return work.outputs if isinstance(work, Node) else (work.result,)
