"""Each pass leaves a valid graph that gives the same results in NumPy, and does what it is for."""

from collections import Counter

import image_block
import numpy as np
import pytest
import reference_ops
from op_cases import CASES, Case
from random_programs import RandomProgram
from random_signals import RandomSignalNetwork
from support import plan_of, relative_error
from traced import graph_of, types_of

import meta_backend as mb
from meta_backend.backends.cpu.lowering import CPU_LOWERING
from meta_backend.backends.cuda.lowering import CUDA_LOWERING
from meta_backend.backends.executable import prepared
from meta_backend.backends.ggml.lowering import GGML_LOWERING
from meta_backend.backends.matmul_kernels import KERNELS
from meta_backend.ir.graph import Role
from meta_backend.ir.interpreter import run_graph
from meta_backend.ir.passes import PASSES
from meta_backend.ir.passes.channels_last import move_channels_last
from meta_backend.ir.passes.legalization import legalize
from meta_backend.ir.primitives.fused import Chain
from meta_backend.ir.tracing import record
from meta_backend.ir.verifier import verify
from testbed import flux_block

BACKENDS = [(CPU_LOWERING, "tile-f32"), (CUDA_LOWERING, "cublas-f32"), (GGML_LOWERING, "ggml")]
ops = mb.ops


def kernels_for(graph, name):
    return {value: KERNELS[name] for (_, role), value in graph.weights.items() if role is Role.MATMUL}


def check_every_pass(function, weights, inputs, expected):
    def check(graph, after):
        verify(graph)
        for found, wanted in zip(run_graph(graph, weights | inputs), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-4, 1e-4, err_msg=f"after {after}")

    graph, _ = record(function, types_of(weights), types_of(inputs))
    check(graph, "tracing")
    for each in PASSES:
        check(graph := each(graph), each)
    for lowering, kernel in BACKENDS:
        lowered = graph
        for each in lowering.program_passes:
            check(lowered := each(lowered), each)
        check(lowered := legalize(lowered, lowering.supports), "legalize")
        for each in lowering.passes(kernels_for(graph, kernel)):
            check(lowered := each(lowered), each)
    return graph


def labels(graph):
    return Counter(node.label for node in graph.nodes if node.label not in ("reshape", "constant"))


def test_every_case():
    for case in map(Case, CASES):
        function, weights, _ = case.program([mb.MIRRORED] * len(case.shapes))
        check_every_pass(function, weights, {}, [case.expected])


def test_random_programs():
    for seed in range(150):
        program = RandomProgram(seed, 1)
        check_every_pass(program, program.weights, {"x": program.x}, program.expected)


def test_random_signal_networks():
    for net in map(RandomSignalNetwork, range(25)):
        check_every_pass(net, net.weights, {"x": net.x}, [net.expected])


def rotate_half(o, x):
    return o.concatenate([-x[..., 4:], x[..., :4]], -1)


def rotate_pairs(o, x):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    return o.stack([-pairs[..., 1], pairs[..., 0]], -1).reshape(x.shape)


def turned(a, b, angles, o):
    return [a * o.cos(angles) - b * o.sin(angles), a * o.sin(angles) + b * o.cos(angles)]


def scores(x):
    return x @ x.swapaxes(-1, -2)


def mean(x):
    return x.mean(-1, keepdims=True)


def by_matrices(x, matrices):
    pairs = x[..., :4].reshape(2, 5, 2, 1, 2)
    return matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]


# For x of [2, 5, 8], g of [8] and t of [5, 8]: a function, and the ops that the passes leave of it.
WRITTEN_OUT = {
    "rms": (lambda o, x, g, t: g * (x * o.rsqrt(mean(x**2) + 1e-6)), "rms_norm"),
    "rms by division": (lambda o, x, g, t: x / o.sqrt(1e-6 + (x * x).sum(-1, keepdims=True) / 8), "rms_norm"),
    "layer": (lambda o, x, g, t: (x - mean(x)) * (o.var(x, -1, keepdims=True) + 1e-5) ** -0.5 * g + g, "layer_norm"),
    "a gain and a bias": (lambda o, x, g, t: o.layer_norm(x) * g + g, "layer_norm"),
    "a second gain": (lambda o, x, g, t: o.rms_norm(x, g) * g + g, "rms_norm multiply add"),
    "another axis": (
        lambda o, x, g, t: x / o.sqrt((x * x).mean(1, keepdims=True) + 1),
        "multiply sum multiply add sqrt divide",
    ),
    "rope by halves": (lambda o, x, g, t: x * o.cos(t) + rotate_half(o, x) * o.sin(t), "cos sin rope"),
    "rope by pairs": (lambda o, x, g, t: rotate_pairs(o, x) * o.sin(t) + x * o.cos(t), "cos sin rope"),
    "joined halves": (
        lambda o, x, g, t: o.concatenate(turned(x[..., :4], x[..., 4:], t[:, :4], o), -1),
        "slice cos sin rope",
    ),
    "stacked pairs": (
        lambda o, x, g, t: o.stack(turned(x[..., ::2], x[..., 1::2], t[:, :4], o), -1).reshape(x.shape),
        "slice cos sin rope",
    ),
    "any 2 x 2 matrices": (
        lambda o, x, g, t: by_matrices(x, t.reshape(5, 2, 2, 2)),
        "slice " * 9 + "multiply rope",
    ),
    "no rotation": (lambda o, x, g, t: x * t + rotate_half(o, x * 2) * t, "multiply " * 4 + "slice " * 3 + "add"),
    "attention": (lambda o, x, g, t: o.softmax(scores(x) / 3 + t[:, :5]) @ x, "slice attention" + " transpose" * 4),
    "scores that are read": (lambda o, x, g, t: (p := o.softmax(scores(x))) @ (p @ x), "matmul softmax matmul matmul"),
    "constants": (lambda o, x, g, t: x * o.exp(o.asarray(np.ones((8, 8)), x).sum(0).T / 9), "multiply"),
    "duplicates": (lambda o, x, g, t: o.tanh(x * 2) + o.tanh(x * 2), "multiply tanh add"),
    "transposes": (lambda o, x, g, t: o.rope(o.rms_norm(x.swapaxes(0, 1)), g, g).swapaxes(0, 1), "rms_norm rope"),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_what_the_passes_leave(name):
    (function, left), rng = WRITTEN_OUT[name], np.random.default_rng(0)
    inputs = {
        key: rng.standard_normal(shape, np.float32) for key, shape in {"x": (2, 5, 8), "g": 8, "t": (5, 8)}.items()
    }
    expected = function(reference_ops, *map(np.float64, inputs.values()))
    graph = check_every_pass(lambda w, **given: function(ops, *given.values()), {}, inputs, [expected])
    assert labels(graph) == Counter(left.split())


def test_a_softmax_over_hidden_keys_stays_nan_when_it_becomes_attention():
    inputs = {"x": np.ones((3, 4), np.float32), "mask": np.float32([[0], [-np.inf], [0]])}
    expected = [[1] * 4, [np.nan] * 4, [1] * 4]
    graph = check_every_pass(lambda w, x, mask: ops.softmax(scores(x) + mask) @ x, {}, inputs, [expected])
    assert "attention" in labels(graph)


def test_only_a_use_that_has_a_kernel_for_it_keeps_a_weight_as_it_is_stored():
    def uses(w, x):
        return x @ w["a"].T, ops.einsum("ti,oi->to", x, w["b"]), x @ w["c"], w["a"][np.array([0])], w["d"] * 2

    graph = graph_of(uses, dict.fromkeys("abcde", (4, 4)), {"x": (3, 4)})
    assert [f"{name} {role.value}" for name, role in graph.weights] == [
        "a matmul",
        "b matmul",
        "c dense",
        "a dense",
        "d dense",
    ]


def test_fluxs_block_becomes_a_few_fused_ops_and_on_cuda_stays_in_bf16_between_them():
    weights, inputs = flux_block.seeded_weights(2), flux_block.seeded_inputs(2, 10)
    expected = flux_block.pytorch_block(weights, inputs)
    graph = check_every_pass(flux_block.single_stream_block, weights, inputs, [expected])
    assert labels(CPU_LOWERING.prepare(graph, kernels_for(graph, "tile-f32"))) == {
        "add": 1, "layer_norm": 1, "linear": 2, "rms_norm": 2, "rope": 2, "attention": 1, "slice": 1,
    }  # fmt: skip

    narrowed = CUDA_LOWERING.prepare(graph, kernels_for(graph, "cublas-bf16"))
    verify(narrowed)
    large = [node for node in narrowed.nodes if node.outputs[0].shape[-2:-1] != (1,) and node.label != "reshape"]
    assert [(node.label, node.outputs[0].dtype.name) for node in large] == [
        ("add", "F32"), ("layer_norm + cast", "BF16"), ("linear", "BF16"),
        ("add + rms_norm + rope + cast", "BF16"), ("add + rms_norm + rope + cast", "BF16"),
        ("add + cast", "BF16"), ("attention", "BF16"), ("add + gelu_tanh + slice + cast", "BF16"), ("linear", "F32"),
        ("add + multiply", "F32"),
    ]  # fmt: skip
    assert 1e-5 < relative_error(run_graph(narrowed, weights | inputs)[0], expected) < 2e-3


def test_on_a_cpu_two_linear_layers_that_are_only_added_become_one_if_they_share_a_kernel():
    rng = np.random.default_rng(0)
    shapes = {"base": (6, 8), "down": (2, 8), "up": (6, 2), "bias": 6}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    x = rng.standard_normal((5, 8), np.float32)
    base = x @ weights["base"].T
    result = np.maximum(base + x @ weights["down"].T @ weights["up"].T + weights["bias"], 0)

    def adapted(w, x):
        base = ops.linear(x, w["base"])
        return ops.relu(base + ops.linear(ops.linear(x, w["down"]), w["up"]) + w["bias"]), base

    graph = check_every_pass(lambda w, x: adapted(w, x)[0], weights, {"x": x}, [result])
    alike = kernels_for(graph, "tile-f32")
    assert labels(CPU_LOWERING.prepare(graph, alike)) == {"linear": 1, "linear + linear": 1}
    unlike = alike | {graph.weights["up", Role.MATMUL]: KERNELS["tile-int8"]}
    assert "linear + linear" not in labels(CPU_LOWERING.prepare(graph, unlike))
    graph = check_every_pass(adapted, weights, {"x": x}, [result, base])
    assert "linear + linear" not in labels(CPU_LOWERING.prepare(graph, kernels_for(graph, "tile-f32")))


def test_on_a_cpu_images_keep_their_channels_last_and_convolutions_take_in_what_follows():
    weights, inputs, expected = image_block.seeded(channels=4, height=6, width=8)
    traced = check_every_pass(image_block.block, weights, inputs, [expected])
    graph = CPU_LOWERING.prepare(move_channels_last(traced), {})
    on_images = [node.label for node in graph.nodes if node.inputs and np.prod(node.inputs[0].shape) >= 2 * 4 * 6 * 8]
    assert Counter(on_images) == {"conv2d": 3, "sum": 2, "subtract + multiply + silu": 1, "pool": 1, "slice": 1}
    assert labels(graph)["transpose"] == 2
    assert [node.op.epilogue for node in graph.nodes if node.label == "conv2d"] == [
        (("bias", "shift"), None),
        (("scale", "shift"), None),
        (("residual",), "relu"),
        ((), None),
        ((), None),
    ]


def test_channels_stay_last_across_the_collectives_of_a_split_by_rows():
    weights, inputs, _ = image_block.seeded(channels=4, height=32, width=8)
    plan = plan_of(image_block.block, weights, inputs, {"x": mb.split(2)}, 2)
    program = prepared(plan.programs[0], CPU_LOWERING, {})
    assert plan.collectives and program.comm_groups == plan.programs[0].comm_groups
    whole_images = [node for node in program.nodes if node.label == "transpose" and min(node.output.shape[1:]) > 2]
    assert [node.output.shape[-1] == 3 for node in whole_images] == [True, False]


def test_a_split_by_rows_makes_no_more_element_wise_passes_over_an_image_than_one_device():
    weights, inputs, _ = image_block.seeded(channels=4, height=32, width=8)
    plan = plan_of(image_block.block, weights, inputs, {"x": mb.split(2)}, 2)
    chains = [node for node in prepared(plan.programs[0], CPU_LOWERING, {}).nodes if isinstance(node.op, Chain)]
    assert [node.label for node in chains if node.output.shape == (2, 16, 8, 4)] == ["subtract + multiply + silu"]


@pytest.mark.parametrize(("frames", "planes"), [(1, 1), (4, 3)])
def test_a_causal_video_convolution_does_its_own_padding_and_skips_the_taps_that_meet_only_that(frames, planes):
    rng = np.random.default_rng(0)
    weights, inputs = {"w": rng.normal(size=(5, 2, 3, 3, 3))}, {"x": rng.normal(size=(2, 2, frames, 6, 5))}
    weights, inputs = ({name: x.astype(np.float32) for name, x in each.items()} for each in (weights, inputs))
    sides = [(0, 0), (0, 0), (2, 0), (1, 1), (0, 2)]

    def causal(w, x):
        return ops.conv3d(ops.pad(x, sides), w["w"])

    graph = check_every_pass(causal, weights, inputs, [reference_ops.conv3d(np.pad(inputs["x"], sides), weights["w"])])
    assert labels(graph) == {"conv3d": 1}
    assert labels(move_channels_last(graph))["conv2d"] == planes
