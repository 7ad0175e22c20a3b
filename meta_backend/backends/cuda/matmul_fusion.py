"""Passes that spare the loop between two of cuBLAS's BF16 products, where cuBLAS can do its work instead."""

import dataclasses
import math
from collections.abc import Callable

from meta_backend.ir.graph import Graph, Node, Role, Value
from meta_backend.ir.passes.fusion import Fuser
from meta_backend.ir.primitives import Attention, Reshape, Slice
from meta_backend.ir.primitives.fused import Epilogue, JoinedLinear, Projections

# On fewer tokens, a loop costs little more than the launch that takes its place.
FEWEST_TOKENS = 1024
_DEPTH_ALIGNMENT = 64

IsBf16 = Callable[[Value], bool]
"""Whether cuBLAS multiplies by that matrix in BF16."""


def _is_large_linear(node: Node, is_bf16: IsBf16) -> bool:
    is_linear = isinstance(node.op, Projections | JoinedLinear) and is_bf16(node.inputs[1])
    return is_linear and math.prod(node.inputs[0].shape[:-1]) >= FEWEST_TOKENS


def multiply_without_joining(graph: Graph, is_bf16: IsBf16) -> Graph:
    """Let a linear layer whose input is two tensors side by side read them where they lie."""
    fuser = Fuser(graph)
    for node in graph.nodes:
        if not _is_large_linear(node, is_bf16) or len(node.inputs) > 2:
            continue
        x, weight = node.inputs
        join = fuser.makers.get(x)
        if not (join and isinstance(join.op, Slice) and join.op.is_join(join) and len(fuser.users[x]) == 1):
            continue
        first, second = join.inputs
        if join.op.dim == len(x.shape) - 1 and first.shape[-1] % _DEPTH_ALIGNMENT == 0:
            fuser.replace([join, node], Node(JoinedLinear(), (first, weight, second), node.outputs), at=node)
    return fuser.result()


def fuse_bias_and_gelu(graph: Graph, is_bf16: IsBf16) -> Graph:
    """Give a linear layer its bias and its GELU, if their result goes straight into another product."""
    fuser = Fuser(graph)

    def feeds_only_products(value: Value) -> bool:
        def is_product(user: Node | None) -> bool:
            if user and isinstance(user.op, Reshape):
                return feeds_only_products(user.output)
            return bool(user and (isinstance(user.op, Attention) or _is_large_linear(user, is_bf16)))

        return all(map(is_product, fuser.users[value]))

    def followers_of(y: Value) -> list[Node]:
        addition = fuser.only_user(y, ["add"])
        if not addition or addition.inputs[1].role is not Role.DENSE or addition.inputs[1].shape != y.shape[-1:]:
            return []
        gelu = fuser.only_user(addition.output, ["gelu_tanh"])
        followers = [addition, gelu] if gelu else [addition]
        return followers if feeds_only_products(followers[-1].output) else []

    for node in graph.nodes:
        if not isinstance(node.op, Projections) or node.op.gate or not _is_large_linear(node, is_bf16):
            continue
        members, biases, results, epilogues = [node], [], [], []
        for y in node.outputs:
            followers = followers_of(y)
            members += followers
            biases += [addition.inputs[1] for addition in followers[:1]]
            results.append(followers[-1].output if followers else y)
            epilogues.append(Epilogue(("bias",) if followers else (), "gelu_tanh" if len(followers) == 2 else None))
        if biases:
            op = dataclasses.replace(node.op, epilogues=tuple(epilogues))
            fuser.replace(members, Node(op, (*node.inputs, *biases), tuple(results)), at=node)
    return fuser.result()
