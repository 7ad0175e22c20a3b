"""Functions from a graph to one that computes the same. Those of `PASSES` run on every traced graph, in order."""

from meta_backend.ir.graph import Graph
from meta_backend.ir.passes.cleanup import drop_unit_factors, fold_constants, merge_duplicates, remove_dead_code
from meta_backend.ir.passes.layouts import simplify_layouts
from meta_backend.ir.passes.padding import fold_padding
from meta_backend.ir.passes.recognition import (
    recognise_attention,
    recognise_grouped_heads,
    recognise_norms,
    recognise_rope,
)
from meta_backend.ir.passes.rewriter import Pass
from meta_backend.ir.passes.weights import assign_roles, multiply_before_slicing

PASSES: tuple[Pass, ...] = (
    fold_constants,
    merge_duplicates,
    recognise_norms,
    recognise_rope,
    recognise_attention,
    recognise_grouped_heads,
    drop_unit_factors,
    simplify_layouts,
    fold_padding,
    multiply_before_slicing,
    remove_dead_code,
    assign_roles,
)


def optimize(graph: Graph) -> Graph:
    for each in PASSES:
        graph = each(graph)
    return graph
