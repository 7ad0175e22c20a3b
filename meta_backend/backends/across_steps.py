"""Runs a pass on all of a program at once, so that it can see past the collectives."""

import dataclasses

from meta_backend.ir.graph import Graph, Node, Op
from meta_backend.ir.passes.rewriter import Pass
from meta_backend.sharding.program import Compute, Program

_COLLECTIVE = Op()
"""It stands for a collective in the graph, and no pass knows anything about it."""


def across_steps(program: Program, transform: Pass) -> Program:
    """The pass must keep the nodes in order. What collectives read and write stays the same, as its outputs do."""
    graph, collectives = Graph(outputs=list(program.outputs.values())), []
    for step in program.steps:
        if isinstance(step, Compute):
            graph.nodes += step.nodes
        else:
            graph.nodes.append(Node(_COLLECTIVE, (step.source,), (step.result,)))
            graph.outputs += [step.source, step.result]
            collectives.append(step)
    if (transformed := transform(graph)) is graph:
        return program

    result, in_order = dataclasses.replace(program, steps=[]), iter(collectives)
    for node in transformed.nodes:
        result.append(next(in_order) if node.op is _COLLECTIVE else Compute([node]))
    return result
