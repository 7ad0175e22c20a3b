"""Which of a collective's tensors are short-lived enough to lie in the communicator's own memory."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from meta_backend.collectives.router import Router
from meta_backend.ir.graph import Value
from meta_backend.ir.primitives import Constant, Reshape, Slice
from meta_backend.sharding.program import Collective, CommGroup, Program


def shared_homes(program: Program, peers: Router) -> Iterator[tuple[Value, int]]:
    """Values with the addresses at which they spare their collective a copy."""
    owner: dict[Value, Value] = {}  # a reshape is a view, and a slice may be
    born: dict[Value, int] = {}
    last_read: dict[Value, int] = {}
    collectives: list[Collective] = []
    for step in program.steps:
        # Time counts the collectives that have ended.
        now = len(collectives)
        if isinstance(step, Collective):
            last_read[owner.get(step.source, step.source)] = now
            collectives.append(step)
            continue
        for node in step.nodes:
            last_read.update((owner.get(value, value), now) for value in node.inputs)
            if isinstance(node.op, Reshape) or (isinstance(node.op, Slice) and node.op.is_view(node)):
                owner[node.output] = owner.get(node.inputs[0], node.inputs[0])
            elif not isinstance(node.op, Constant):  # which has memory of its own
                born.update(dict.fromkeys(node.outputs, now))
    last_read.update((owner.get(value, value), len(collectives)) for value in program.outputs.values())

    counts: dict[CommGroup, Iterator[int]] = defaultdict(itertools.count)
    for index, step in enumerate(collectives):
        source, (source_home, result_home) = (
            owner.get(step.source, step.source),
            peers.homes(step, next(counts[step.comm_group])),
        )
        if source_home and born.get(source) == index and last_read[source] <= index + 1:
            yield step.source, source_home
        if result_home and last_read.get(step.result, index) <= index + 1:
            yield step.result, result_home
