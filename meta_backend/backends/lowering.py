"""How a kind of device turns nodes into kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from meta_backend.backends.matmul_kernels import Kernel
from meta_backend.compat.ggml import Pointer
from meta_backend.ir.graph import Graph, Node, Op, Value
from meta_backend.ir.passes.legalization import legalize
from meta_backend.ir.passes.rewriter import Pass

if TYPE_CHECKING:
    from meta_backend.backends.builder import Builder

Kernels = Mapping[Value, Kernel]
"""The kernel that each stored matrix was laid out for."""
LowerOp = Callable[["Builder[Any]", Node, Any], Pointer | None]
"""Adds a node, whose op it is also given. Returns its one result, or None if it has defined the results itself."""


class Lowering(NamedTuple):
    """Making one needs no device, so its passes can be checked in NumPy anywhere."""

    ops: Mapping[type[Op], LowerOp]
    """For each op that is left after the passes."""
    supports: Callable[[Node], bool]
    """Whether a primitive can stay. Any other is decomposed, or else runs on the host."""
    passes: Callable[[Kernels], Sequence[Pass]]
    program_passes: Sequence[Pass] = ()
    """These come first, and see all of a program's steps as one graph."""

    def prepare(self, graph: Graph, kernels: Kernels) -> Graph:
        """One compute step in the form in which its nodes are lowered one by one."""
        graph = legalize(graph, self.supports)
        for each in self.passes(kernels):
            graph = each(graph)
        return graph
