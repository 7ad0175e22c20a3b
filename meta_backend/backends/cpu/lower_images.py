"""A CPU's convolutions of images that have their channels last: which method, and in what work items."""

import ctypes
import dataclasses
import math
from typing import NamedTuple

from meta_backend.backends.cpu import kernels
from meta_backend.backends.cpu.epilogues import set_epilogue
from meta_backend.backends.cpu.image_filters import PANELS
from meta_backend.backends.cpu.native import CpuBuilder, native
from meta_backend.compat.ggml import Pointer
from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Node, Value, make_node
from meta_backend.ir.primitives import Conv
from meta_backend.ir.primitives.fused import ImageConv, Projections

# What a work item keeps in L2: the patches of a direct convolution, or Winograd's sums.
_CACHED_FLOATS = 1 << 18
_FEWEST_PIXELS, _MOST_PIXELS = 48, 192
_MOST_UNITS = 64
# Taking one vector to a point or from it costs about as much as this many multiplications.
_TRANSFORM_COST = 8
_LANES = 16
_POINTWISE = Conv((1, 1), ((0, 0), (0, 0)), (1, 1))


class Schedule(NamedTuple):
    """See image_conv_job in csrc/kernels.h."""

    unit: int
    blocks: int
    shares: int


def _count_units(node: Node, unit: int) -> int:
    batch, height, width, _ = node.output.shape
    return batch * math.ceil(height / unit) * math.ceil(width / unit)


def _direct_schedule(node: Node, panels: int, threads: int) -> Schedule:
    """Threads share out the pixels or the filters, whichever are more, since each reads all of the others."""
    pixels, (filters, *window) = _count_units(node, 1), node.inputs[1].shape
    most_pixels = min(max(_CACHED_FLOATS // math.prod(window), _FEWEST_PIXELS), _MOST_PIXELS)
    blocks = math.ceil(pixels / most_pixels)
    if threads == 1:
        return Schedule(1, blocks, 1)
    if pixels >= filters:
        blocks = min(math.ceil(blocks / threads) * threads, math.ceil(pixels / _FEWEST_PIXELS))
        return Schedule(1, blocks, min(math.ceil(threads / blocks), panels))
    return Schedule(1, blocks, min(math.ceil(4 * threads / blocks), panels))


def _winograd_cost(node: Node, schedule: Schedule, panels: int, threads: int) -> float:
    """The work of the busiest thread, in multiplications. Each item transforms its own patches and filters."""
    (unit, blocks, shares), (filters, channels, _, _) = schedule, node.inputs[1].shape
    units, own_filters = math.ceil(_count_units(node, unit) / blocks), filters * math.ceil(panels / shares) / panels
    transformed = units * max(channels, _LANES) + own_filters * channels + units * own_filters
    item = (unit + 2) ** 2 * (units * own_filters * channels + _TRANSFORM_COST * transformed)
    return item * math.ceil(blocks * shares / threads)


def _winograd_schedules(node: Node, unit: int, panels: int, panel_rows: int, threads: int) -> list[Schedule]:
    """The few that have large items, whose sums still fit the cache."""
    units = _count_units(node, unit)
    fewest_blocks = math.ceil(units / _MOST_UNITS)
    schedules = []
    for blocks in range(fewest_blocks, min(fewest_blocks + threads, units + 1)):
        panel_floats = (unit + 2) ** 2 * math.ceil(units / blocks) * panel_rows
        fewest_shares = math.ceil(panels / max(round(_CACHED_FLOATS / panel_floats), 1))
        most_shares = min(fewest_shares + math.ceil(threads / blocks), panels)
        schedules += [Schedule(unit, blocks, shares) for shares in range(fewest_shares, most_shares + 1)]
    return schedules


def choose_schedule(node: Node, op: ImageConv, panel_rows: int, threads: int) -> Schedule:
    filters = node.inputs[1]
    panels = math.ceil(filters.shape[0] / panel_rows)
    direct = _direct_schedule(node, panels, threads)
    if filters.shape[2:] != (3, 3) or op.conv.stride != (1, 1) or op.conv.dilation != (1, 1):
        return direct
    costs = {direct: node.flops / 2 / min(threads, direct.blocks * direct.shares)}
    for unit in (2, 4):
        for schedule in _winograd_schedules(node, unit, panels, panel_rows, threads):
            costs[schedule] = _winograd_cost(node, schedule, panels, threads)
    return min(costs, key=costs.__getitem__)


def image_conv_job(node: Node, op: ImageConv, schedule: Schedule) -> kernels.ImageConvJob:
    (x, filters, *_), (batch, *result, out), conv = node.inputs, node.output.shape, op.conv
    job = kernels.ImageConvJob(batch=batch, channels=x.shape[-1], filters=out, **schedule._asdict())
    job.image, job.result, job.taps = x.shape[1:3], tuple(result), filters.shape[2:]
    job.stride, job.dilation, job.before = conv.stride, conv.dilation, tuple(before for before, _ in conv.padding)
    return job


def _convolve(b: CpuBuilder, node: Node, op: ImageConv, panels: int, x: Pointer, result: Value) -> Pointer:
    library = kernels.library()
    job = image_conv_job(node, op, choose_schedule(node, op, library.mb_panel_rows(), b.backend.threads))
    job.panels = panels
    job.scratch = b.backend.scratch(library.mb_image_conv_scratch(ctypes.byref(job)))
    read = set_epilogue(b, job.epilogue, op.epilogue, node.inputs[2:], result)
    return native(b, "image_conv", job, result, read, x=x)


def image_conv(b: CpuBuilder, node: Node, op: ImageConv) -> Pointer:
    x, filters, *extras = node.inputs
    panels = b.weights[filters].layouts[PANELS][op.plane or 0]
    node = Node(dataclasses.replace(op, plane=None), (x, op.flat(filters), *extras), node.outputs)
    return _convolve(b, node, op, panels.ctypes.data, b.tensors[x], node.output)


def suits_convolution(matrix: Value) -> bool:
    """Whether a matmul's panels are also those of 1 x 1 filters, and so shallow that many tokens fit the cache."""
    library, depth = kernels.library(), matrix.shape[1]
    is_unpadded = library.mb_panel_bytes(F32.ggml_type, depth) == F32.nbytes((library.mb_panel_rows(), depth))
    return matrix.dtype is F32 and is_unpadded and depth * _FEWEST_PIXELS <= _CACHED_FLOATS


def projections_as_convs(b: CpuBuilder, node: Node, op: Projections) -> None:
    """Weights that need no decoding gain nothing from large blocks of tokens, so those need not be packed first."""
    x, weights, extras = op.split(node.inputs)
    row = Value((1, 1, math.prod(x.shape[:-1]), x.shape[-1]), F32)
    for weight, epilogue, operands, output in zip(weights, op.epilogues, extras, node.outputs, strict=True):
        conv = ImageConv(_POINTWISE, epilogue)
        as_conv = make_node(conv, row, Value((*weight.shape, 1, 1), F32), *operands)
        b.define(output, _convolve(b, as_conv, conv, b.weights[weight].address, b.tensors[x], output))
