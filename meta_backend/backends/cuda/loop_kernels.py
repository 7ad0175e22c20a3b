"""Writes a Fusion's CUDA kernel: how its threads share out the root's elements, around a LoopBody."""

import math
from typing import NamedTuple

from meta_backend.backends import jobs
from meta_backend.backends.cuda.loop_body import LoopBody
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.passes.loop_fusion import LANES, MOST_ROW_THREADS, lanes_for
from meta_backend.ir.primitives import Norm, Reduce
from meta_backend.ir.primitives.fused import Fusion
from meta_backend.ir.primitives.scaling import LEAST_SCALE, PEAKS, Quantize

FILES = ("ptx", "common", "loops")
"""The sources that come before a generated one."""
_WARP, _THREADS = 32, 256
_CHUNK_THREADS = 512
_BUSY_BLOCKS, _FEWEST_TERMS = 2048, 16


class Grid(NamedTuple):
    blocks: int
    threads: int
    partials: Value | None = None
    """If set, the kernel writes these [outer, terms, inner] in place of its root, and they must be reduced again."""


class LoopKernel(NamedTuple):
    """Its parameters are the Fusion's operands, its results, the table of `runs`, and the `numbers`."""

    name: str
    """It says what the kernel computes, for NVIDIA's profilers."""
    source: str
    grid: Grid
    runs: list[tuple[int, int, int]]
    numbers: list[int]


def write_kernel(op: Fusion) -> LoopKernel:
    body, root = LoopBody(op), op.nodes[-1]
    row_ops = [node for node in op.nodes if isinstance(node.op, Norm | Quantize)]
    if isinstance(root.op, Reduce):
        grid = _reduce(body, op, root.op)
    elif row_ops:
        grid = _by_rows(body, op, row_ops[0].inputs[0].shape[-1])
    else:
        grid = _by_elements(body, op)
    parameters = [
        *(f"const void *__restrict__ x{at}" for at in range(len(op.parameters))),
        *(f"void *__restrict__ y{at}" for at in range(len(op.results))),
        "const run *__restrict__ runs",
        *(f"Index n{at}" for at in range(len(body.numbers))),
    ]
    name = "fused_" + op.label(root).replace(" + ", "_")
    lines = [
        f"typedef {'i64' if body.is_large else 'u32'} Index;",
        f"KERNEL __launch_bounds__({grid.threads}) {name}({', '.join(parameters)}) {{",
        *body.lines,
        "}",
    ]
    return LoopKernel(name, "\n".join(lines), grid, body.runs, body.numbers)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _by_elements(body: LoopBody, op: Fusion) -> Grid:
    count = math.prod(op.results[0].shape)
    lanes = lanes_for(count)
    at = body.index(f"((Index)blockIdx.x * {_THREADS} + threadIdx.x) * {lanes}")
    body.lines.append(f"if ({at} >= {body.number(count)}) return;")
    for result in op.results:
        body.store(result, at, lanes)
    return Grid(-(-count // (lanes * _THREADS)), _THREADS)


def _by_rows(body: LoopBody, op: Fusion, width: int) -> Grid:
    """Each row has a part of a warp, or a block. A thread that is left over repeats another's work, and stores none."""
    root, lanes, rows = op.nodes[-1], lanes_for(width), math.prod(op.results[0].shape) // width
    places = width // lanes
    chunks = 1 if places <= MOST_ROW_THREADS else -(-places // _CHUNK_THREADS)
    row_threads = _power_of_two(places) if places <= _WARP else -(-places // (chunks * _WARP)) * _WARP
    threads = _THREADS if row_threads <= _WARP else row_threads
    count = body.number(rows)
    body.lines += [
        f"const int ROW_THREADS = {row_threads};",
        f"const Index row = (Index)blockIdx.x * {threads // row_threads} + threadIdx.x / ROW_THREADS;",
    ]

    def chunk(number: int) -> tuple[str, str]:
        """A thread's place in that chunk of its row, and whether the place is its own."""
        column = body.index(f"threadIdx.x % ROW_THREADS + {number * row_threads}")
        at = body.index(f"min(row, {count} - 1) * {width} + min({column}, (Index){places - 1}) * {lanes}")
        return at, f"row < {count} && {column} < {places}"

    own = [chunk(number) for number in range(chunks)]
    body.lines.append(f"const bool is_own = {own[0][1]};")
    is_quantizing = isinstance(root.op, Quantize)
    for at, is_own in own:
        for result in op.results[2 if is_quantizing else 0 :]:
            body.store(result, at, lanes, when=is_own)
    if is_quantizing:
        _quantize(body, root, own, lanes)
    return Grid(-(-rows // (threads // row_threads)), threads)


def _quantize(body: LoopBody, root: Node, own: list[tuple[str, str]], lanes: int) -> None:
    (x,), (narrow, scales) = root.inputs, root.outputs
    chunks = [body.value(x, at, lanes) for at, _ in own]
    largest = "0"
    for chunk in chunks:
        largest = f"fold<MAX>({largest}, fabsf({chunk}))"
    peak = body.across_row("max", lanes, largest)
    body.lines.append(
        f"const float scale = largest_of({peak} / {PEAKS[narrow.dtype]}f, {LEAST_SCALE}f), inverse = 1 / scale;"
    )
    for chunk, (at, is_own) in zip(chunks, own, strict=True):
        body.store(narrow, at, lanes, f"{chunk} * inverse", is_own)
    body.store(scales, "row", 1, "scale", "is_own && threadIdx.x % ROW_THREADS == 0")


def _reduce(body: LoopBody, op: Fusion, reduce: Reduce) -> Grid:
    """Of [outer, length, inner]. A block is `across` columns by `down` threads, which share a piece of the length."""
    root = op.nodes[-1]
    outer, length, inner = jobs.around(root.inputs[0].shape, reduce.dim)
    own_inner = inner
    if inner == 1 and length % LANES == 0 and length >= LANES * _WARP:
        length, inner = length // LANES, LANES  # each lane has a result of its own at first
    lanes = lanes_for(inner)
    places = inner // lanes
    down = min(_THREADS // min(_power_of_two(places), _WARP), _power_of_two(-(-length // 4)))
    across = _THREADS // down
    pieces = max(min(_BUSY_BLOCKS * across // (outer * places), length // (down * _FEWEST_TERMS)), 1)
    piece_length = -(-length // pieces)
    pieces = -(-length // piece_length)
    columns, function = outer * pieces * places, reduce.function.upper()

    width, count, rows, step = map(body.number, (across, columns, length, piece_length))
    column = body.index(f"blockIdx.x * {width} + (threadIdx.x & ({width} - 1))")
    line, place = body.divmod(column, places)
    item, piece = body.divmod(line, pieces)
    total = body.array(lanes, "0" if reduce.function == "sum" else "NEGATIVE_INFINITY")
    first = body.index(f"{piece} * {step} + threadIdx.x / {width}")
    stop = body.index(f"{column} < {count} ? min(({piece} + 1) * {step}, {rows}) : 0")
    with body.block(f'_Pragma("unroll 4") for (Index row = {first}; row < {stop}; row += {body.number(down)})'):
        at = body.index(f"({item} * {rows} + row) * {body.number(inner)} + {place} * {lanes}")
        body.assign(total, lanes, f"fold<{function}>({total}[j], {body.value(root.inputs[0], at, lanes)})")
        for result in op.results[1:]:
            body.store(result, at, lanes)
    body.lines.append(f"fold_down<{function}, {lanes}>({total}, {width});")
    body.store(root.output, f"{column} * {lanes}", lanes, f"{total}[j]", f"threadIdx.x < {width} && {column} < {count}")

    terms = pieces * inner // own_inner
    partials = Value((outer, terms, own_inner), root.output.dtype) if terms > 1 else None
    return Grid(-(-columns // across), _THREADS, partials)
