"""A program as the partitioner walks it: the blocks that repeat are single items, and are worked out once."""

from collections import Counter
from collections.abc import Collection, Iterator

from meta_backend.ir.blocks import Block, as_blocks, runs_of_nodes
from meta_backend.ir.graph import Graph, Node
from meta_backend.sharding.program import Collective, Compute, Program


class Outline:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._runs = [list(runs_of_nodes(step.nodes)) if isinstance(step, Compute) else [] for step in program.steps]
        runs = [run for each in self._runs for run in each]
        self._repeated: dict[Node, Block] = {}
        """By their first nodes."""
        if len(set(map(len, runs))) < len(runs):
            moved = [step.source for step in program.steps if isinstance(step, Collective)]
            blocks = as_blocks(runs, [*moved, *program.outputs.values()])
            counts = Counter(block.kind for block in blocks)
            self._repeated = {block.nodes[0]: block for block in blocks if counts[block.kind] > 1}

    @classmethod
    def of(cls, graph: Graph) -> "Outline":
        return cls(Program(graph.inputs, graph.weights, [Compute(graph.nodes)], dict(enumerate(graph.outputs))))

    def items(self, apart: Collection[Node]) -> Iterator[Node | Block | Collective]:
        """In order. A block with any of the nodes in `apart` is given node by node."""
        for step, runs in zip(self.program.steps, self._runs, strict=True):
            if isinstance(step, Collective):
                yield step
            for run in runs:
                block = self._repeated.get(run[0])
                if block and not (apart and any(node in apart for node in run)):
                    yield block
                else:
                    yield from run
