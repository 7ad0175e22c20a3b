"""What a CUDA device's passes make of a graph. The fused graphs run in NumPy."""

import numpy as np
import pytest
from support import relative_error
from traced import graph_of

import meta_backend as mb
from meta_backend.backends.autotune.probe import Case, rank
from meta_backend.backends.cuda import architecture, cuda, matmul_fusion
from meta_backend.backends.cuda.architecture import Architecture
from meta_backend.backends.cuda.kernel_choice import can_multiply, filter_kernel
from meta_backend.backends.cuda.loop_kernels import write_kernel
from meta_backend.backends.cuda.lowering import CUDA_LOWERING
from meta_backend.backends.matmul_kernels import KERNELS, KernelOptions
from meta_backend.ir.dtypes import F8, F32, WEIGHT_TYPES, TensorType
from meta_backend.ir.graph import Role
from meta_backend.ir.interpreter import run_graph
from meta_backend.ir.primitives.fused import Fusion
from meta_backend.ir.primitives.scaling import scaled_rows
from meta_backend.ir.verifier import verify
from testbed import flux_block

ops = mb.ops


def lowered(function, weights, inputs, kernel="cublas-bf16"):
    graph = graph_of(function, *({name: np.shape(x) for name, x in each.items()} for each in (weights, inputs)))
    kernels = {x: KERNELS[kernel] for x in graph.weights.values() if x.role is Role.MATMUL or len(x.shape) == 4}
    for each in CUDA_LOWERING.program_passes:
        graph = each(graph)
    verify(graph := CUDA_LOWERING.prepare(graph, kernels))
    return graph


def kernels_of(graph):
    """Each node that computes, with the types of its results."""
    nodes = [node for node in graph.nodes if node.label not in ("reshape", "constant", "weight_scales")]
    return [(node.label, *(value.dtype.name for value in node.outputs)) for node in nodes]


def noise(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def residual_mlps(w, x):
    for _ in range(2):
        x = x + ops.linear(ops.silu(ops.linear(ops.rms_norm(x), w["up"])), w["down"])
    return x


def test_the_residual_stream_stays_in_f32_and_is_added_by_the_next_norm():
    graph = lowered(residual_mlps, noise(up=(128, 64), down=(64, 128)), noise(x=(5, 64)))
    mlp = [("linear", "BF16"), ("silu + cast", "BF16"), ("linear", "F32")]
    norms = ("rms_norm + cast", "BF16"), ("add + rms_norm + cast", "BF16", "F32")
    assert kernels_of(graph) == [norms[0], *mlp, norms[1], *mlp, ("add", "F32")]


@pytest.mark.parametrize(
    ("kernel", "least", "most"), [("cublas-f16", 1e-5, 1e-3), ("cublas-int8", 2e-3, 3e-2), ("cublas-fp8", 1e-2, 1e-1)]
)
def test_scaled_operands_take_any_range_and_need_no_loop_of_their_own(kernel, least, most):
    weights, inputs = noise(up=(128, 64), down=(64, 128)), noise(x=(5, 64))
    weights["up"] *= 1e4  # what the second matmul reads is past F16's range
    expected = run_graph(lowered(residual_mlps, weights, inputs, "cublas-f32"), weights | inputs)[0]
    graph = lowered(residual_mlps, weights, inputs, kernel)
    assert least < relative_error(run_graph(graph, weights | inputs)[0], expected) < most
    assert len(kernels_of(graph)) == 9


def test_f16_products_are_written_in_f16_except_for_the_residual_stream():
    graph = lowered(residual_mlps, noise(up=(128, 64), down=(64, 128)), noise(x=(5, 64)), "cublas-f16")
    assert [types for label, *types in kernels_of(graph) if label == "linear"] == [["F16"], ["F32"]] * 2


def test_f8_rounds_as_pytorch_does():
    import torch

    x = np.concatenate([[448], np.geomspace(1e-4, 448, 2000), -np.arange(0, 40, 0.25)]).astype(np.float32)
    np.testing.assert_array_equal(scaled_rows(x, F8), torch.from_numpy(x).to(torch.float8_e4m3fn).float())


def test_on_many_tokens_cublas_adds_biases_and_nothing_is_joined(monkeypatch):
    monkeypatch.setattr(matmul_fusion, "FEWEST_TOKENS", 10)
    weights, inputs = flux_block.seeded_weights(2), flux_block.seeded_inputs(2, 10)
    graph = lowered(flux_block.single_stream_block, weights, inputs)
    labels = [label for label, *_ in kernels_of(graph)]
    assert not [label for label in labels if "gelu" in label or "slice" in label or label == "add + cast"]
    assert relative_error(run_graph(graph, weights | inputs)[0], flux_block.pytorch_block(weights, inputs)) < 2e-3


@pytest.mark.parametrize(("kernel", "most"), [("cublas-f32", 1e-6), ("cublas-f16", 1e-3), ("cublas-bf16", 1e-2)])
def test_convolutions_of_images_beyond_f16s_range(kernel, most):
    import torch

    weights, inputs = noise(filters=(8, 4, 3, 3)), {"x": 1e6 * noise(x=(1, 4, 6, 7))["x"]}
    graph = lowered(lambda w, x: ops.conv2d(x, w["filters"], padding=1), weights, inputs, kernel)
    expected = torch.nn.functional.conv2d(
        torch.from_numpy(inputs["x"]), torch.from_numpy(weights["filters"]), padding=1
    )
    assert relative_error(run_graph(graph, weights | inputs)[0], expected.numpy()) < most


def test_a_tensor_that_is_cut_and_joined_again_is_not_copied():
    def model(w, x):
        y = ops.exp(x)
        return ops.tanh(ops.concatenate([y[:, :3], y[:, 3:]], 1))

    assert kernels_of(lowered(model, {}, noise(x=(4, 8)))) == [("exp + tanh", "F32")]


def test_slices_that_keep_doubling_their_readers_give_kernels_of_a_bounded_size():
    def model(w, x):
        for _ in range(30):
            x = ops.concatenate([x[:, 1:], x[:, :1] * 2], 1)
        return x

    graph, x = lowered(model, {}, inputs := noise(x=(2, 5))), inputs["x"]
    np.testing.assert_array_equal(run_graph(graph, inputs)[0], 64 * x)
    assert max(len(write_kernel(node.op).source) for node in graph.nodes if isinstance(node.op, Fusion)) < 20_000


def test_another_length_of_input_needs_no_other_kernel():
    def sources(tokens):
        graph = lowered(
            flux_block.single_stream_block, flux_block.seeded_weights(2), flux_block.seeded_inputs(2, tokens)
        )
        return [write_kernel(node.op).source for node in graph.nodes if isinstance(node.op, Fusion)]

    assert sources(11) == sources(77)


@pytest.mark.parametrize(
    ("capability", "type_name", "kernels"),
    [
        (75, "Q4_K", "ggml f32 f16 int8"),
        (75, "BF16", "f32 f16 int8"),
        (86, "F16", "f32 tf32 f16 int8"),
        (89, "IQ2_XS", "ggml on-cpu f32 tf32 bf16 fp8"),
        (90, "Q8_0", "ggml f32 tf32 bf16 fp8 wgmma-bf16"),
        (120, "F32", "f32 fp8"),
    ],
)
def test_every_generation_has_16_bits_for_every_smaller_type(capability, type_name, kernels):
    card, weight = Architecture(capability), TensorType((512, 1024), WEIGHT_TYPES[type_name])
    usable = [name.removeprefix("cublas-") for name, kernel in KERNELS.items() if can_multiply(card, kernel, weight)]
    assert usable == kernels.split()
    assert filter_kernel(card, weight.dtype, "exact") is None
    assert (filter_kernel(card, weight.dtype, "default") is None) == (weight.dtype is F32)


def test_only_fast_takes_8_bits():
    outcomes = {"cublas-f32": 1.0, "cublas-bf16": 9.0, "cublas-fp8": 8.0}
    ranked = {p: rank(Case("BF16", "large"), outcomes, KernelOptions(p)) for p in ("exact", "default", "fast")}
    assert ranked["exact"] == ["cublas-f32"]
    assert ranked["default"] == ["cublas-bf16", "cublas-f32"]
    assert ranked["fast"] == ["cublas-fp8", "cublas-bf16", "cublas-f32"]


@pytest.mark.parametrize("forced", ["61", "100", "turing"])
def test_only_an_older_architecture_can_be_forced(monkeypatch, forced):
    monkeypatch.setattr(cuda, "compute_capability", lambda: 90)
    monkeypatch.setenv(architecture.VARIABLE, forced)
    with pytest.raises(mb.DeviceError, match=r"META_BACKEND_CUDA_ARCH .* from 75 to 90"):
        architecture.current.__wrapped__()
