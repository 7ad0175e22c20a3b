"""A CUDA device's convolutions by stored filters."""

import ctypes
import functools
import math
from ctypes import c_int

from meta_backend.backends import jobs
from meta_backend.backends.cuda import cuda_conv, cuda_kernels, workspace
from meta_backend.backends.cuda.blas import Product
from meta_backend.backends.cuda.launching import THREADS, CudaBuilder, blocks_for, link, result, run_plan
from meta_backend.compat.ggml import gg
from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Node
from meta_backend.ir.primitives import Conv
from meta_backend.ir.primitives.fused import FusedConv

_PIXEL_ALIGNMENT, _WIDE_WORD, _NARROW_WORD = 64, 16, 2


class _Window(ctypes.Structure):
    _fields_ = (
        ("words", c_int),
        *((name, c_int * 2) for name in ("image", "result", "taps", "stride", "dilation", "before")),
    )


def signal_conv(b: CudaBuilder, node: Node, op: FusedConv) -> None:
    job = cuda_conv.Job(**jobs.conv_settings(node, op))
    link(b, job, node, ("x", "weights", *op.extras))
    b.launches.append(functools.partial(cuda_conv.launch, job, cuda_conv.best_tile(job), b.backend.stream))


def image_conv(b: CudaBuilder, node: Node, op: Conv) -> None:
    """The image and the filters have their channels last. F32 is kept from cuDNN, whose fast algorithms round."""
    dtype, shapes = node.output.dtype, tuple(value.shape for value in (*node.inputs, node.output))
    is_pointwise = shapes[1][1:3] == op.stride == (1, 1)
    if dtype is not F32 and not is_pointwise and (plan := b.backend.cudnn.convolution(shapes, op, dtype)):
        run_plan(b, node, plan)
    else:
        _by_patches(b, node, op, is_pointwise)


def _by_patches(b: CudaBuilder, node: Node, op: Conv, is_pointwise: bool) -> None:
    """A matmul of the filters and the patches, which are written out for a few pixels at a time."""
    backend, dtype, (x, filters) = b.backend, node.output.dtype, node.inputs
    (count, *taps, channels), pixels = filters.shape, math.prod(node.output.shape[:-1])
    depth = math.prod(filters.shape[1:])
    fitting = workspace.MOST_PATCH_BYTES // dtype.nbytes((_PIXEL_ALIGNMENT, depth))
    step = pixels if is_pointwise else min(max(fitting, 1) * _PIXEL_ALIGNMENT, pixels)
    image, matrix = b.operands(node.inputs)
    patches = image if is_pointwise else b.placeholder((step, depth), dtype, ())
    out = result(b, node.output, [image, matrix, patches])

    word = _WIDE_WORD if dtype.nbytes((channels,)) % _WIDE_WORD == 0 else _NARROW_WORD
    sides = x.shape[1:3], node.output.shape[1:3], tuple(taps), op.stride, op.dilation
    window = _Window(dtype.nbytes((channels,)) // word, *sides, tuple(before for before, _ in op.padding))

    def start() -> None:
        for first in range(0, pixels, step):
            tokens = min(step, pixels - first)
            if not is_pointwise:
                words = dtype.nbytes((tokens, depth)) // word
                arguments = gg.get_data(image), gg.get_data(patches), first, words, window
                cuda_kernels.launch(f"patches_{word}", blocks_for(words), THREADS, backend.stream, *arguments)
            product = Product(dtype.name.lower(), dtype, tokens, count, depth, count, depth)
            target = gg.get_data(out) + dtype.nbytes((first, count))
            backend.blas.multiply(product, gg.get_data(patches), gg.get_data(matrix), target)

    b.launches.append(start)
