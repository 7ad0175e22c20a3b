"""Brings an exported program to the ops of the table, with no op that works in place."""

from typing import Any

import torch

from meta_backend.compat import torch_export
from meta_backend.frontends.torch.aten import TABLE
from meta_backend.frontends.torch.aten.complex_numbers import COMPLEX_TABLE
from meta_backend.frontends.torch.aten.table import READS_SHAPE, full_name

RESTATEMENTS = frozenset({"aten._assert_tensor_metadata.default"})
"""These only say again what a capture records about a tensor."""
_USUAL_IN_PLACE = "add_.Tensor sub_.Tensor mul_.Tensor div_.Tensor clamp_ relu_ leaky_relu_ hardtanh_ silu_ sigmoid_"
_IN_PLACE = frozenset(map(full_name, _USUAL_IN_PLACE.split()))
DROPOUTS = frozenset(map(full_name, ["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"]))
TAKEN = frozenset({*TABLE, *COMPLEX_TABLE, *READS_SHAPE, *RESTATEMENTS})


def rewritten(program: Any) -> Any:
    """PyTorch's own rewriting traces everything twice more, so it runs only if simpler means are not enough."""
    for node in program.graph.nodes:
        if _name(node) == "aten.detach_.default" or (_name(node) in _IN_PLACE and _overwrites_its_own_tensor(node)):
            node.target = torch_export.find_op(_name(node).replace("_.", "."))
        elif _name(node) in DROPOUTS and not node.args[2]:
            # In inference it gives its operand itself, but PyTorch's rewriting would take that for a copy.
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    varying = {node for node in program.graph.find_nodes(op="placeholder") if _is_data(node, program)}
    for node in program.graph.nodes:
        if not varying.isdisjoint(node.all_input_nodes) and _name(node) not in READS_SHAPE:
            varying.add(node)
        # What depends on no data is computed at import, whatever its op.
        is_taken = _name(node) in TAKEN or node not in varying or not torch_export.is_overload(node.target)
        if not is_taken or torch_export.writes_in_place(node.target) or _name(node).startswith("higher_order"):
            program.graph_module.recompile()
            return program.run_decompositions(torch_export.decompositions(keeping=TABLE.keys()))
    return program


def _name(node: torch.fx.Node) -> str:
    return torch_export.op_name(node.target) if node.op == "call_function" else ""


def _is_data(node: torch.fx.Node, program: Any) -> bool:
    signature = program.graph_signature
    is_unsaved = signature.inputs_to_buffers.get(node.name) in signature.non_persistent_buffers
    return not (is_unsaved or node.name in signature.inputs_to_lifted_tensor_constants)


def _overwrites_its_own_tensor(node: torch.fx.Node) -> bool:
    """Whether nothing else can see the tensor that `node` overwrites, as in `x = relu_(conv(x))`."""
    target, *others = node.all_input_nodes
    is_private = target is node.args[0] and len(target.users) == 1 and torch_export.makes_new_tensor(target.target)
    # Out of place, it would promote its operands' types.
    dtypes = {getattr(each.meta["val"], "dtype", None) for each in (target, *others)}
    return is_private and len(dtypes) == 1
