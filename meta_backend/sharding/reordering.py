"""Orders a program's nodes so that there is work to do while a collective runs."""

import dataclasses
from collections.abc import Iterable, Sequence

from meta_backend.ir.graph import Node, Value
from meta_backend.sharding.program import Compute, Program


def exchanges_first(program: Program) -> Program:
    """Before a collective that may overlap comes only what it needs. The rest is put off until its result is read.

    So queries travel while the keys are projected, and values while the MLP beside them is.
    Collectives keep their order.
    """
    result = dataclasses.replace(program, steps=[])
    put_off: list[Node] = []
    recent: list[Node] = []
    """The nodes since the last collective."""
    under_way: set[Value] = set()

    def emit(nodes: Iterable[Node]) -> None:
        ready, waiting = _split_by_readiness(list(nodes), under_way)
        if ready or waiting:
            result.append(Compute(ready + waiting))

    for step in program.steps:
        if isinstance(step, Compute):
            recent += step.nodes
            continue
        pending = put_off + recent
        due = _ancestors(step.source, pending) if step.may_overlap else set(pending)
        must_wait = any(not under_way.isdisjoint(node.inputs) for node in due)
        if must_wait:
            due.update(_split_by_readiness(put_off, under_way)[0])
        emit(node for node in pending if node in due)
        if must_wait:
            under_way.clear()
        put_off, recent = [node for node in pending if node not in due], []
        result.append(step)
        if step.may_overlap:
            under_way.add(step.result)
    emit(put_off + recent)
    return result


def _ancestors(value: Value, nodes: Sequence[Node]) -> set[Node]:
    wanted, found = {value}, set()
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            found.add(node)
    return found


def _split_by_readiness(nodes: Sequence[Node], under_way: set[Value]) -> tuple[list[Node], list[Node]]:
    """Returns the nodes that can run before the values `under_way` arrive, and those that cannot."""
    missing, ready, waiting = set(under_way), [], []
    for node in nodes:
        if missing.isdisjoint(node.inputs):
            ready.append(node)
        else:
            missing.update(node.outputs)
            waiting.append(node)
    return ready, waiting
