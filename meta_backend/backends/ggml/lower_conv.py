"""Convolutions in ggml's ops. None of them writes out its operand's patches, which for a VAE would take gigabytes."""

import functools
import itertools
import struct

from meta_backend.backends.backend import Context
from meta_backend.backends.builder import Builder
from meta_backend.backends.ggml.lower_slices import joined_runs
from meta_backend.backends.jobs import around
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import F32, resized
from meta_backend.ir.graph import Node, Role
from meta_backend.ir.primitives import Conv
from meta_backend.ir.primitives.layout import padded_runs


def takes_conv(node: Node, op: Conv) -> bool:
    """The others decompose into these, or if they have groups, into matmuls."""
    if node.inputs[1].role is Role.FILTER:
        return len(node.output.shape) == 2
    return len(op.stride) == 2 and not op.channels_last and op.groups(node) == 1


def conv(b: Builder, node: Node, op: Conv) -> Pointer:
    return _of_a_signal(b, node, op) if node.inputs[1].role is Role.FILTER else _of_an_image(b, node, op)


def _of_a_signal(b: Builder, node: Node, op: Conv) -> Pointer:
    """A matmul for each tap of the stored filters."""
    (x, filters), terms = node.inputs, []
    (length, channels), (out, taps, _) = x.shape, filters.shape
    for tap in range(taps):
        start = tap * op.dilation[0] - op.padding[0][0]
        matrix = gg.view_1d(b.ctx, b.tensors[filters], out * channels, tap * F32.nbytes((out, channels)))
        runs = padded_runs(start, start + node.output.shape[0], length)
        shifted = b.reshape(joined_runs(b, b.tensors[x], (1, length, channels), runs), (node.output.shape[0], channels))
        terms.append(gg.mul_mat(b.ctx, b.reshape(gg.cont(b.ctx, matrix), (out, channels)), shifted))
    return functools.reduce(lambda first, second: gg.add(b.ctx, first, second), terms)


def _of_an_image(b: Builder, node: Node, op: Conv) -> Pointer:
    """ggml's direct convolution pads both ends of a side alike, and computes as many windows as its result has."""
    (x, filters), shape = b.operands(node.inputs), node.inputs[0].shape
    for dim, (before, after) in enumerate(op.padding, 2):
        if after > before:
            length = shape[dim] + after - before
            padded = joined_runs(b, x, around(shape, dim), padded_runs(0, length, shape[dim]))
            shape = resized(shape, dim, length)
            x = b.reshape(padded, shape)
    padding = [before for before, _ in op.padding]
    parameters = struct.pack("6i", *op.stride[::-1], *padding[::-1], *op.dilation[::-1])
    result = b.context.tensor(node.output.shape)
    ggml.make_op(result, _op_code(b"CONV_2D"), parameters, {0: filters, 1: x})
    return result


@functools.cache
def _op_code(name: bytes) -> int:
    """The ops' numbers change between versions of ggml."""
    context = Context(1)
    tensor = context.tensor((1,))

    def name_of(code: int) -> bytes:
        ggml.make_op(tensor, code, b"", {})
        return gg.op_desc(tensor)

    return next(code for code in itertools.count() if name_of(code) == name)
