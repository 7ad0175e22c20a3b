"""The C kernels against numpy, over seeded odd sizes, outliers and zero blocks.

They are called directly, on buffers of exactly the size that they ask for, so that the run under
AddressSanitizer sees any overrun.
"""

import ctypes
import functools
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import ROOT, WEIGHT_TYPES, quantize, relative_error, run_python

from meta_backend.backends.cpu import kernels, lower_images, lower_products, lower_tensors
from meta_backend.backends.cpu.filters import arrange, arrange_for_images, image_panels_shape
from meta_backend.backends.jobs import ACTIVATION_CODES
from meta_backend.ir.dtypes import F16, F32, I32
from meta_backend.ir.graph import Value, make_node
from meta_backend.ir.passes.fusion import CONV_ACTIVATIONS, EPILOGUE_ACTIVATIONS, GATES
from meta_backend.ir.primitives import Attention, Cast, Conv, Elementwise, Rope, Slice, Transpose
from meta_backend.ir.primitives.attention import Span
from meta_backend.ir.primitives.fused import Chain, Epilogue, ImageConv, Step, Sum
from meta_backend.ir.runs import runs_of

SANITIZED = os.environ.get("SANITIZED_KERNELS")
# For each engine: the builds that have it, and its bound on the error of a row, relative to |x| |w|.
ENGINES = {
    "f32": (kernels.BUILDS, 1e-6),
    "int8": (("avx512", "avx2"), 1.2e-2),
    "int8-halves": (("avx512", "avx2"), 1.2e-2),
    "int16": (("avx2",), 6e-5),
    "bf16": (("avx512",), 6e-3),
    "amx": (("avx512",), 6e-3),
    "amx-split": (("avx512",), 2e-4),  # what rounding the activations to F16 would cost
}


def open_build(build):
    if build not in kernels.runnable_builds():
        pytest.skip(f"this CPU lacks {build}")
    return kernels.open_library(Path(SANITIZED, f"kernels_{build}.so") if SANITIZED else kernels.build_path(build))


def run_op(function, job, threads, scratch_bytes=0):
    scratch = np.full(scratch_bytes * threads, 0xFF, np.uint8)
    workspace = kernels.Workspace(scratch.ctypes.data, scratch_bytes)
    job.scratch = ctypes.addressof(workspace)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda thread: function(None, thread, threads, ctypes.byref(job)), range(threads)))


ACTIVATIONS = {
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / np.sqrt(2)),
    "quick_gelu": lambda x: x * np.exp(-np.logaddexp(0, -1.702 * x)),
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "elu": lambda x: np.where(x < 0, np.expm1(-abs(x)), x),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
}


def node_on(op, *arrays):
    """The node of `op` for these operands, and an array for its result."""
    types = {"float32": F32, "float16": F16, "int32": I32}
    node = make_node(op, *(Value(array.shape, types[array.dtype.name]) for array in arrays))
    return node, np.full(node.output.shape, 77, next(name for name in types if types[name] is node.output.dtype))


def with_addresses(job, **arrays):
    for field, array in arrays.items():
        setattr(job, field, array.ctypes.data)
    return job


def run_chain(lib, steps, *arrays):
    node, found = node_on(Chain(tuple(steps)), *arrays)
    job = with_addresses(lower_tensors.chain_job(node, node.op, lib), out=found)
    job.operands = tuple(array.ctypes.data for array in arrays)
    run_op(lib.mb_chain, job, 3)
    return found


def activated(lib, name, x):
    return run_chain(lib, [Step(Elementwise(name, 0.25 if name == "leaky_relu" else None), (0,), F32)], x)


def random_epilogue(rng, shape, activation):
    """For results of that shape: the job's structure, and its float64 form, which keeps its arrays alive."""
    shift = (shape[0] if rng.integers(2) else 1, *[1] * (len(shape) - 2), shape[-1])
    shapes = {"bias": shape[-1:], "scale": shape[-1:], "shift": shift, "residual": shape}
    arrays = {name: rng.standard_normal(each, np.float32) for name, each in shapes.items() if rng.integers(3)}
    target = kernels.Epilogue(activation=ACTIVATION_CODES.get(activation, 0))
    target.shift_rows = math.prod(shape[1:-1]) if shift[0] > 1 else 0

    def reference(y):
        y = (y + arrays.get("bias", 0)) * arrays.get("scale", 1) + arrays.get("shift", 0) + arrays.get("residual", 0)
        return np.maximum(y, 0) if activation == "relu" else ACTIVATIONS[activation](y) if activation else y

    return with_addresses(target, **arrays), reference


def matmul_job(lib, engine, x, weights, threads):
    """The job, its results, and the other arrays that it points at. `weights` holds (ggml type, bytes) pairs."""
    (tokens, depth), kept = x.shape, []
    packed = np.full(lib.mb_packed_bytes(engine, tokens, depth), 0xFF, np.uint8)
    run_op(lib.mb_pack, kernels.PackJob(engine, x.ctypes.data, packed.ctypes.data, tokens, depth), threads)
    job = kernels.MatmulJob(engine, packed.ctypes.data, tokens, depth, len(weights))
    for index, (kind, data) in enumerate(weights):
        panels = np.zeros(-(-len(data) // lib.mb_panel_rows()) * lib.mb_panel_bytes(kind, depth), np.uint8)
        lib.mb_repack(kind, data.ctypes.data, len(data), depth, data.shape[1], panels.ctypes.data)
        kept.append((panels, np.full((tokens, len(data)), np.nan, np.float32)))
        job.parts[index] = kernels.MatmulPart(panels.ctypes.data, kind, len(data), kept[-1][1].ctypes.data)
    return job, [out for _, out in kept], (packed, kept)


def multiply(lib, engine, x, weights, threads, gate=0, epilogues=(), addend=None):
    job, results, _kept = matmul_job(lib, engine, x, weights, threads)
    job.gate, job.n_epilogues, job.epilogues = gate, len(epilogues), tuple(epilogues)
    job.addend = addend and ctypes.addressof(addend)
    run_op(lib.mb_matmul, job, threads, lib.mb_matmul_scratch(engine))
    assert job.next == 0
    return results


@pytest.fixture(params=[(build, name) for name, (builds, _) in ENGINES.items() for build in builds], ids="-".join)
def engine(request):
    build, name = request.param
    lib = open_build(build)
    if not (address := lib.mb_engine(name.encode())):
        pytest.skip(f"this CPU lacks the instructions of the {name} engine")
    kinds = [
        kind for kind in map(gguf.GGMLQuantizationType.__getitem__, WEIGHT_TYPES) if lib.mb_supports(address, kind)
    ]
    assert kinds
    return lib, address, kinds, ENGINES[name][1]


def test_matmul(engine):
    lib, address, kinds, bound = engine
    for kind, seed in ((kind, seed) for kind in kinds for seed in range(6)):
        rng, block = np.random.default_rng([kind, seed]), gguf.GGML_QUANT_SIZES[kind][0]
        tokens, depth = int(rng.integers(1, 600 if seed == 0 else 40)), block * int(rng.integers(1, 1400 // block + 1))
        x = rng.standard_normal((tokens, depth), np.float32)
        x[rng.integers(tokens), rng.integers(depth)] = 1e5
        x[rng.integers(tokens), :32] = 3000
        x[rng.integers(tokens), 32:96] = 0
        x[rng.integers(tokens)] *= rng.choice([0, 1e-12, 1e12])
        weights = []
        for _ in range(rng.integers(1, 5)):
            w = rng.standard_normal((rng.integers(9, 300 if seed == 1 else 70), depth)) * rng.choice([1e-4, 1, 30])
            w[0, :256] = 0
            weights.append(quantize(w, kind.name))
        results = multiply(lib, address, x, [(kind, data) for data, _ in weights], threads=1 + seed % 3)
        for found, (_, w) in zip(results, weights, strict=True):
            x64, w64 = np.float64(x), np.float64(w)
            scale = np.linalg.norm(x64, axis=1) * np.linalg.norm(w64) / np.sqrt(depth)
            assert np.all(np.linalg.norm(found - x64 @ w64.T, axis=1) <= 2 * bound * scale), (kind.name, seed)


def test_extreme_codes_do_not_overflow_a_narrow_sum(engine):
    lib, address, kinds, bound = engine
    x = np.float32([[1] * 256, [-1] * 256, [1, 1, -1, -1] * 64])
    for kind in kinds:
        # Constant rows of each sign take the least and greatest codes; the zeros give formats with a minimum a range.
        w = np.float32([[1] * 256, [-1] * 256, ([1] * 31 + [0]) * 8, ([-1] * 31 + [0]) * 8])
        data, values = quantize(w, kind.name)
        (found,) = multiply(lib, address, x, [(kind, data)], threads=1)
        assert relative_error(found, np.float64(x) @ values.T) < max(bound, 1e-5), kind.name


@pytest.mark.parametrize("name", GATES)
def test_gated_matmul_of_mixed_types(engine, name):
    lib, address, kinds, bound = engine
    rng = np.random.default_rng(0)
    x = rng.standard_normal((37, 512), np.float32)
    (gate, gate_values), (up, up_values) = (
        quantize(rng.normal(size=(331, 512)) / 16, k.name) for k in (kinds[0], kinds[-1])
    )
    found, _ = multiply(lib, address, x, [(kinds[0], gate), (kinds[-1], up)], threads=3, gate=ACTIVATION_CODES[name])
    expected = ACTIVATIONS[name](np.float64(x) @ gate_values.T) * (np.float64(x) @ up_values.T)
    assert relative_error(found, expected) < 2 * bound


@pytest.mark.parametrize("depths", [(768, 256), (256, 1280)])
def test_a_second_product_of_another_type_and_depth_is_added(engine, depths):
    lib, address, kinds, bound = engine
    rng, terms, expected = np.random.default_rng(0), [], 0
    for kind, depth in zip((kinds[0], kinds[-1]), depths, strict=True):
        x = rng.standard_normal((571, depth), np.float32)
        data, values = quantize(rng.normal(size=(75, depth)), kind.name)
        terms.append((x, [(kind, data)]))
        expected += np.float64(x) @ values.T
    addend, _, _kept = matmul_job(lib, address, *terms[1], threads=1)
    (found,) = multiply(lib, address, *terms[0], threads=3, addend=addend)
    assert relative_error(found, expected) < bound


@pytest.mark.parametrize("build", kernels.BUILDS)
def test_each_part_of_a_matmul_has_its_own_epilogue(build):
    lib = open_build(build)
    for seed, activation in enumerate([None, *EPILOGUE_ACTIVATIONS]):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((3, 11, 40), np.float32)
        weights = [rng.standard_normal((rows, 40), np.float32) / 6 for rows in (1, 37, 64)]
        targets, references = zip(*(random_epilogue(rng, (3, 11, len(w)), activation) for w in weights), strict=True)
        parts = [(F32.ggml_type, w.view(np.uint8)) for w in weights]
        results = multiply(lib, lib.mb_engine(b"f32"), x.reshape(33, 40), parts, 2, epilogues=targets)
        for found, w, reference in zip(results, weights, references, strict=True):
            assert relative_error(found.reshape(3, 11, -1), reference(np.float64(x) @ w.T)) < 1e-6, activation


@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF], ids=hex)
def test_nan_reaches_its_own_row_and_column_only(engine, bits):
    lib, address, kinds, _ = engine
    x = np.ones((3, 256), np.float32)
    x.view(np.uint32)[1, 40] = bits
    for kind in kinds:
        data, _ = quantize(np.ones((5, 256)), kind.name)
        data[3] = 0xFF  # as a float of any width, and as a block's scale, this is NaN
        (found,) = multiply(lib, address, x, [(kind, data)], threads=1)
        assert (np.isnan(found) == (np.arange(3)[:, None] == 1) | (np.arange(5) == 3)).all(), kind.name


@pytest.mark.parametrize("build", kernels.BUILDS)
@pytest.mark.parametrize("width", [1, 13, 67])
def test_activations_keep_nan_and_ggmls_matmuls_get_it_back(build, width):
    lib, x = open_build(build), np.random.default_rng(0).standard_normal((5, width), np.float32)
    x[1, -1] = x[4, 0] = np.nan
    references = ACTIVATIONS | {"relu": lambda x: np.maximum(x, 0), "leaky_relu": lambda x: np.maximum(x, x / 4)}
    for name in references:
        found = activated(lib, name, x)
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(found, references[name](np.float64(x)), atol=1e-6, err_msg=name)

    product = np.ones((5, 3), np.float32)
    run_op(lib.mb_keep_nan, kernels.KeepNanJob(x.ctypes.data, product.ctypes.data, 5, width, 3), 2)
    np.testing.assert_array_equal(product, np.ones((5, 3)) + 0 * x.sum(1, keepdims=True))


@pytest.mark.parametrize("build", kernels.BUILDS)
def test_attention(build):
    lib = open_build(build)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        lengths, heads = rng.integers(1, 100 if seed % 5 else 400, rng.integers(1, 4)), int(rng.integers(1, 4))
        (d, value_d), rows = rng.choice([1, 7, 32, 64, 72] if seed % 5 else [200, 333], 2), int(lengths.sum())
        group, causal, window = int(rng.integers(1, 4)), bool(rng.integers(2)), [None, None, 20][seed % 3]
        shapes = (heads * group, d), (heads, d), (heads, value_d)
        q, k, v = (rng.standard_normal((1, rows, *shape), np.float32) * (1 + seed % 3) for shape in shapes)
        bias = rng.standard_normal((2 * rng.integers(lengths.max()) + 1, heads * group), np.float32) * 5
        is_hidden = rng.random((1, 1, rows if seed % 2 else 1, rows)) < seed % 4 / 4
        mask, starts = np.where(is_hidden, np.float32(-np.inf), np.float32(0)), np.cumsum(lengths) - lengths
        spans = tuple(map(Span, lengths.tolist(), starts.tolist(), lengths.tolist()))
        op, threads = Attention(spans, d**-0.5, ("mask", "relative_bias"), causal, window), 1 + seed % 4
        node, found = node_on(op, q, k, v, mask, bias)
        job = with_addresses(
            lower_products.attention_job(node, op, threads), out=found, **op.named([q, k, v, mask, bias])
        )
        run_op(lib.mb_attention, job, threads, lib.mb_attention_scratch(ctypes.byref(job)))

        q, k, v = (np.float64(x[0]).swapaxes(0, 1) for x in (q, np.repeat(k, group, 2), np.repeat(v, group, 2)))
        for start, length in zip(starts, lengths, strict=True):
            own, offsets = slice(start, start + length), np.arange(length) - np.arange(length)[:, None]
            scores = (
                q[:, own] @ k[:, own].swapaxes(1, 2) * d**-0.5 + np.broadcast_to(mask[0, 0], (rows, rows))[own, own]
            )
            scores += bias[(len(bias) // 2 + offsets).clip(0, len(bias) - 1)].transpose(2, 0, 1)
            scores[:, (abs(offsets) >= (window or length)) | ((offsets > 0) & causal)] = -np.inf
            weights = np.exp(scores - scores.max(2, keepdims=True, initial=-1e9))
            expected = (weights / weights.sum(2, keepdims=True).clip(1) @ v[:, own]).swapaxes(0, 1)
            assert np.linalg.norm(found[0, own] - expected) <= 1e-5 * np.linalg.norm(expected), seed


@pytest.mark.parametrize("build", kernels.BUILDS)
@pytest.mark.parametrize("width", [1, 13, 1100])
def test_chains_slices_transposes_and_scans(build, width):
    lib, rng = open_build(build), np.random.default_rng(width)
    x, column, row = (rng.standard_normal(shape, np.float32) for shape in ((2, 3, width), (3, 1), (width,)))
    steps = [Step(Cast(F32), (0,), F32), Step(Elementwise("multiply"), (3, 1), F32)]
    steps += [Step(Elementwise("maximum"), (4, 2), F32), Step(Cast(F16), (5,), F16)]
    found = run_chain(lib, steps, np.float16(x), column, row)
    np.testing.assert_array_equal(found, np.float16(np.maximum(np.float16(x) * column, row)))

    for first in (x, np.float16(x)):
        for dim, size in enumerate(first.shape):
            second, indices = (
                -first,
                np.r_[-1, -1, 0 : 2 * size, size - 1 : -1 : -2, rng.integers(2 * size, size=5), -1],
            )
            node, found = node_on(Slice(dim, runs_of(indices)), first, second)
            job = with_addresses(lower_tensors.slice_job(node, node.op), first=first, second=second, out=found)
            run_op(lib.mb_slice, job, 4)
            np.testing.assert_array_equal(found, np.concatenate([first, second, 0 * first], dim).take(indices, dim))
        for dims in ((2, 0, 1), (1, 0, 2)):
            node, found = node_on(Transpose(dims), first)
            run_op(lib.mb_transpose, with_addresses(lower_tensors.transpose_job(node, node.op), x=first, out=found), 2)
            np.testing.assert_array_equal(found, first.transpose(dims))

    for values in (x, np.int32(x * 1e8)):
        for largest, ufunc in enumerate((np.add, np.maximum)):
            found, is_integer = np.empty_like(values), values.dtype == np.int32
            run_op(
                lib.mb_scan, kernels.ScanJob(values.ctypes.data, found.ctypes.data, 2, 3, width, largest, is_integer), 3
            )
            np.testing.assert_array_equal(found, ufunc.accumulate(np.float64(values), 1).astype(values.dtype))


@pytest.mark.parametrize("build", kernels.BUILDS)
@pytest.mark.parametrize("width", [1, 13, 64, 1001])
def test_norms_activations_rope_and_sums(build, width):
    lib, rng = open_build(build), np.random.default_rng(width)
    x = rng.standard_normal((7, width), np.float32) * np.float32([0, 1e-3, 1, 1, 3, 30, 1e5])[:, None]
    gain, found, x64 = rng.standard_normal(width, np.float32), np.empty_like(x), np.float64(x)
    job = kernels.NormJob(x.ctypes.data, gain.ctypes.data, None, found.ctypes.data, 7, width, 1e-6)
    run_op(lib.mb_norm, job, 3)
    np.testing.assert_allclose(found, x64 * gain / np.sqrt(np.mean(x64**2, 1, keepdims=True) + 1e-6), rtol=2e-6)
    job.bias = x[2].ctypes.data
    run_op(lib.mb_norm, job, 3)
    centred = (x64 - x64.mean(1, keepdims=True)) / np.sqrt(x64.var(1, keepdims=True) + 1e-6)
    assert relative_error(found, centred * gain + x[2]) < 1e-6
    for name, reference in ACTIVATIONS.items():
        np.testing.assert_allclose(
            activated(lib, name, x), reference(x64), rtol=2e-6, atol=5e-7 if name == "gelu" else 1e-7
        )

    pairs, turn = rng.normal(size=(7, 3, width, 2)) @ [1, 1j], np.exp(1j * rng.normal(size=(7, 1, width)))
    for adjacent, axis in ((True, -1), (False, -2)):
        heads, expected = (np.stack([z.real, z.imag], axis).astype(np.float32) for z in (pairs, pairs * turn))
        operands = {"x": heads.reshape(7, 3, -1), "cos": np.float32(turn.real), "sin": np.float32(turn.imag)}
        node, turned = node_on(Rope(adjacent), *operands.values())
        run_op(lib.mb_rope, with_addresses(lower_tensors.rope_job(node, node.op), out=turned, **operands), 3)
        assert relative_error(turned, expected.reshape(7, 3, -1)) < 1e-6

    terms = [rng.standard_normal((7, width + 2), np.float32) for _ in range(3)]
    sources = (ctypes.c_void_p * 3)(*(term[:, 2:].ctypes.data for term in terms))
    piece = kernels.CombinePiece(found.ctypes.data, sources, 3, 7, 4 * width, 4 * width, 4 * width + 8)
    run_op(lib.mb_combine, kernels.CombineJob(ctypes.pointer(piece), 1), 3)
    np.testing.assert_array_equal(found, (terms[0] + terms[1] + terms[2])[:, 2:])


@pytest.mark.parametrize("build", kernels.BUILDS)
def test_convolution(build):
    lib = open_build(build)
    for seed in range(40):
        rng, name = np.random.default_rng(seed), [None, *CONV_ACTIVATIONS][seed % 4]
        length, channels, out = (
            int(rng.integers(1, most)) for most in (420, 20 if seed % 3 else 330, 40 if seed % 5 else 600)
        )
        taps, dilation = int(rng.choice([1, 2, 3, 4, 5, 6, 7, 11])), int(rng.choice([1, 9]))
        padding, floats = (
            int(rng.integers((taps - 1) * dilation + 1)),
            functools.partial(rng.standard_normal, dtype=np.float32),
        )
        x, filters, (frequency, gain) = (
            floats((length, channels)) * 3,
            floats((out, taps, channels)),
            floats((2, channels)),
        )
        bias, terms, found = floats(out), floats((2, length, out)), np.full((length, out), np.nan, np.float32)
        panels = arrange(lib, filters)
        addresses = (array.ctypes.data for array in (panels, x, frequency, gain, bias, *terms, found))
        sizes = (length, length, channels, out, taps, dilation, padding, ACTIVATION_CODES.get(name, 0))
        run_op(
            lib.mb_conv,
            kernels.ConvJob(*addresses, *sizes, 0.1),
            1 + seed % 3,
            lib.mb_conv_scratch((taps - 1) * dilation),
        )

        x = np.float64(x)
        x = {
            "elu": ACTIVATIONS["elu"](x),
            "leaky_relu": np.maximum(x, x / 10),
            "snake": x + gain * np.sin(x * frequency) ** 2,
        }.get(name, x)
        x = np.pad(x, ((padding, taps * dilation), (0, 0)))
        expected = sum(x[tap * dilation :][:length] @ filters[:, tap].T for tap in range(taps)) + bias + terms.sum(0)
        assert relative_error(found, expected) < (2e-6 if taps < 3 else 1e-5), seed


def convolve_images(lib, conv, x, filters, schedule, threads, epilogue=None):
    node, found = node_on(ImageConv(conv, Epilogue()), x, filters)
    schedule = schedule or lower_images.choose_schedule(node, node.op, lib.mb_panel_rows(), threads)
    panels = np.zeros(image_panels_shape(lib, filters.shape), np.float32)
    arrange_for_images(filters, panels)
    job = with_addresses(lower_images.image_conv_job(node, node.op, schedule), x=x, panels=panels, out=found)
    job.epilogue = epilogue or kernels.Epilogue()
    run_op(lib.mb_image_conv, job, threads, lib.mb_image_conv_scratch(ctypes.byref(job)))
    assert job.next == 0
    return found


def convolved_in_numpy(conv, x, filters):
    extents = (np.array(filters.shape[2:]) - 1) * conv.dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), *conv.padding, (0, 0)]), extents, (1, 2))
    windows = windows[:, :: conv.stride[0], :: conv.stride[1], :, :: conv.dilation[0], :: conv.dilation[1]]
    return np.tensordot(np.float64(windows), filters, ((3, 4, 5), (1, 2, 3)))


@pytest.mark.parametrize("build", kernels.BUILDS)
@pytest.mark.parametrize("unit", [1, 2, 4, None])
def test_convolution_of_images(build, unit):
    """By each method in random work items, and then as the lowering would choose."""
    lib = open_build(build)
    for seed in range(18):
        rng, activation = np.random.default_rng(seed), [None, "relu", "silu"][seed % 3]
        is_any = unit == 1 or (unit is None and seed % 2)
        taps, stride, dilation = rng.integers(1, [[5], [3], [3]], (3, 2)) if is_any else ((3, 3), (1, 1), (1, 1))
        extents = (np.array(taps) - 1) * dilation + 1
        padding = rng.integers(extents[:, None], size=(2, 2))
        sides = np.maximum(rng.integers(1, 20, 2), extents - padding.sum(1))
        channels, out = rng.integers(1, 20 if seed % 4 else 300), 400 if seed == 9 else rng.integers(1, 100)
        x = rng.standard_normal((rng.integers(1, 4), *sides, channels), np.float32)
        filters = rng.standard_normal((out, channels, *taps), np.float32)
        conv = Conv(tuple(stride), tuple(map(tuple, padding)), tuple(dilation))
        expected = convolved_in_numpy(conv, x, filters)
        epilogue, reference = random_epilogue(rng, expected.shape, activation)
        schedule = unit and lower_images.Schedule(unit, rng.integers(len(x)) + 1, 1 + (out > 64 and seed % 3))
        found = convolve_images(lib, conv, x, filters, schedule, 1 + seed % 4, epilogue)
        assert relative_error(found, reference(expected)) < (3e-6 if unit in (4, None) else 1e-6), seed


@pytest.mark.parametrize("build", kernels.BUILDS)
@pytest.mark.parametrize("unit", [1, 2, 4])
def test_nan_and_infinity_reach_only_the_windows_that_hold_them(build, unit):
    lib, rng, conv = open_build(build), np.random.default_rng(0), Conv((1, 1), ((1, 1), (1, 1)), (1, 1))
    x, filters = rng.standard_normal((36, 9, 9, 3), np.float32), rng.standard_normal((5, 3, 3, 3), np.float32)
    for image, (row, column) in enumerate(np.ndindex(6, 6)):
        x[image, 3 + row, 3 + column, 1] = (np.nan, np.inf, -np.inf)[(row + column) % 3]
    found = convolve_images(lib, conv, x, filters, lower_images.Schedule(unit, 2, 1), 2)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, convolved_in_numpy(conv, x, filters), atol=1e-4)


@pytest.mark.parametrize("build", kernels.BUILDS)
@pytest.mark.parametrize("shape", [(3, 5, 9, 1), (2, 3, 7, 1100), (1, 1000, 1000, 1), (1, 2, 1, 13)], ids=str)
def test_sums_and_squared_deviations(build, shape):
    lib, rng = open_build(build), np.random.default_rng(0)
    x, centre = 100 + rng.random(shape, np.float32), 100 + rng.random((shape[0], 1, 1, shape[3]), np.float32)
    for operands, terms in (({"x": x}, x), ({"x": x, "centre": centre}, (x - centre) ** 2)):
        node, found = node_on(Sum((1, 3)), *operands.values())
        run_op(lib.mb_sum, with_addresses(lower_tensors.sum_job(node, node.op), out=found, **operands), 3)
        np.testing.assert_allclose(found, np.float64(terms).sum((1, 2), keepdims=True), rtol=1.2e-7)


def test_all_of_the_above_under_address_sanitizer(tmp_path):
    cmake = [sys.executable, "-m", "cmake"]
    subprocess.run([*cmake, "-S", ROOT, "-B", tmp_path, "-DMB_SANITIZE=ON"], check=True, timeout=100)
    subprocess.run(
        [*cmake, "--build", tmp_path, "-j2", "--target", *kernels.runnable_builds()], check=True, timeout=200
    )
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True, timeout=10).strip()
    environment = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "SANITIZED_KERNELS": str(tmp_path)}
    done = run_python("-m", "pytest", __file__, "-qs", "-k", "not sanitizer", env=os.environ | environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
