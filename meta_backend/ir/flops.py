"""The arithmetic in an op, counted the plain way whatever the kernel does."""

import math

from meta_backend.ir.graph import Node


def flops_of(node: Node) -> int:
    if node.op in ("conv1d", "conv2d"):
        return 2 * math.prod(node.output.shape) * math.prod(node.inputs[1].shape[1:])
    if node.op in ("linear", "matmul"):
        return 2 * math.prod(node.output.shape) * node.inputs[0].shape[-1]
    if node.op == "attention":
        return 4 * node.output.shape[1] * sum(length**2 for length in node.attrs["lengths"])
    return 0
