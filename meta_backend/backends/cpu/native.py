"""Adds our C kernels to a program. They are ggml custom ops, so a whole compute step is one ggml graph."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from meta_backend.backends.builder import Builder
from meta_backend.backends.cpu.kernels import op_address
from meta_backend.compat.ggml import Pointer
from meta_backend.ir.graph import Node, Value

if TYPE_CHECKING:
    from meta_backend.backends.cpu.cpu_backend import CpuBackend

CpuBuilder: TypeAlias = Builder["CpuBackend"]


def native(
    b: CpuBuilder,
    kernel: str,
    job: ctypes.Structure,
    result: Value,
    also_read: Sequence[Pointer] = (),
    /,
    **operands: Pointer,
) -> Pointer:
    """The job's `out`, and its fields that `operands` names, get their addresses once the program is placed."""
    out = b.context.custom(op_address(kernel), job, result.shape, [*operands.values(), *also_read], result.dtype)
    for field, tensor in operands.items():
        b.link(job, field, tensor)
    if hasattr(job, "out"):
        b.link(job, "out", out)
    return out


def native_node(b: CpuBuilder, kernel: str, job: ctypes.Structure, node: Node, *fields: str) -> Pointer:
    """The same for a node. `fields` names the job's field for each of its operands."""
    return native(b, kernel, job, node.output, **dict(zip(fields, b.operands(node.inputs), strict=False)))
