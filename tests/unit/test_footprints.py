"""What each kind of device needs beyond the plan's own tensors."""

import types

import pytest

import meta_backend as mb
from meta_backend import ops
from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.cpu.kind import CPU
from meta_backend.backends.cuda.kind import CUDA
from meta_backend.backends.executable import Executable
from meta_backend.backends.ggml.ggml_gpu_backend import GgmlGpuBackend
from meta_backend.backends.ggml.kind import VULKAN
from meta_backend.backends.matmul_kernels import KERNELS
from meta_backend.backends.weights import Stored, allocate
from meta_backend.ir.dtypes import F32, TensorType
from meta_backend.ir.graph import Role, Value, make_node
from meta_backend.ir.primitives import Elementwise
from meta_backend.ir.tracing import trace
from meta_backend.runtime.admission import CallMemory, admit
from meta_backend.runtime.pinning import require_pinnable
from meta_backend.runtime.worker import DeviceMemory
from meta_backend.sharding.footprint import Footprint, footprints_of
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import partition
from meta_backend.sharding.program import Collective, Compute, Plan, Program
from meta_backend.sharding.search.banding import plan_bands
from meta_backend.sharding.search.capacity import Limit

TENSOR_BYTES = 1 << 20


def two_streams():
    """One stream's sum is read only after the other stream has worked."""
    x, total = (Value((TENSOR_BYTES // 4,), F32) for _ in range(2))
    term = make_node(Elementwise("relu"), x)
    other = make_node(Elementwise("tanh"), x)
    mixed = make_node(Elementwise("add"), x, other.output)
    result = make_node(Elementwise("add"), total, mixed.output)
    reduce = Collective("all_reduce", (0, 1), term.output, total, None, "")
    program = Program({"x": x}, {}, [Compute([term]), reduce, Compute([other, mixed, result])], {0: result.output})
    return Plan((0, 1), {}, [program, program], {})


def test_two_cards_keep_the_source_of_an_overlapped_collective_and_have_a_packing_buffer():
    plan = two_streams()
    assert plan.activation_bytes == [4 * TENSOR_BYTES] * 2
    for card in footprints_of(plan, [CUDA, CUDA]):
        assert (card.activation_bytes, card.scratch_bytes) == (5 * TENSOR_BYTES, 16 << 20)
    for through_the_host in footprints_of(plan, [CUDA, CPU]):
        assert (through_the_host.activation_bytes, through_the_host.scratch_bytes) == (4 * TENSOR_BYTES, 0)


def block(w, x, **options):
    q, k, v = ((x @ w[name].T).reshape(-1, 8, 64).swapaxes(0, 1) for name in "qkv")
    x = x + ops.attention(q, k, v, **options).swapaxes(0, 1).reshape(-1, 512)
    return x + ops.relu(x @ w["up"].T) @ w["down"].T


def decoder(w, x):
    for _ in range(2):
        x = x + ops.conv2d(ops.silu(ops.conv2d(x, w["f"], padding=1)), w["f"], padding=1)
    return ops.conv2d(x, w["f"], stride=2, padding=((0, 1), (0, 1)))


BLOCK = dict.fromkeys("qkv", (512, 512)) | {"up": (2048, 512), "down": (512, 2048)}
NETWORKS = {
    "attention": (block, BLOCK, (4096, 512)),
    "causal attention": (lambda w, x: block(w, x, causal=True), BLOCK, (1024, 512)),
    "convolutions": (decoder, {"f": (16, 16, 3, 3)}, (1, 16, 256, 256)),
}


def planned(name):
    function, shapes, input_shape = NETWORKS[name]
    weights = {key: TensorType(shape, F32) for key, shape in shapes.items()}
    graph, _ = trace(function, weights, {"x": TensorType(input_shape, F32)})
    return graph, weights, partition(graph, Layout.of("mirrored", weights, ["x"], 1))


@pytest.mark.parametrize("name", NETWORKS)
def test_the_allowance_of_a_ggml_gpu_covers_its_arena(name):
    """The program is lowered and given its memory, but it does not run."""
    plan, host = planned(name)[2], CpuBackend(1)
    backend, stored = GgmlGpuBackend(host.device, "vulkan:0", host), {}
    for key, weight in plan.programs[0].weights.items():
        tensor, owner = allocate(backend, weight.shape, F32)
        stored[key] = Stored(tensor, KERNELS["ggml"] if key[1] is Role.MATMUL else None, backend, owner)
    Executable(backend, plan.programs[0], stored, None)._lower()
    (footprint,) = footprints_of(plan, [VULKAN])
    assert backend.arena_bytes() <= footprint.activation_bytes < 2 * backend.arena_bytes()


def test_bands_and_calls_are_judged_with_the_allowance():
    graph, weights, plan = planned("convolutions")
    enough_for_a_cpu = footprints_of(plan, [CPU])[0].total_bytes
    assert not plan_bands(graph, weights, [Limit("the device", [0], enough_for_a_cpu, CPU)], 1)
    assert plan_bands(graph, weights, [Limit("the device", [0], enough_for_a_cpu, VULKAN)], 1)

    plan = planned("attention")[2]
    memory = [DeviceMemory(plan.activation_bytes[0], 0)]
    card = {"admitted": [], "representatives": [0], "names": ["a card"], "spans_hosts": False}
    card["collective_rpc"] = lambda method: memory
    admit(types.SimpleNamespace(kinds=[CUDA], **card), CallMemory.of(plan))
    with pytest.raises(mb.DeviceError, match="the call does not fit in memory"):
        admit(types.SimpleNamespace(kinds=[VULKAN], **card), CallMemory.of(plan))


def test_each_host_is_asked_for_the_memory_to_pin():
    key, pinnable = ("w", Role.MATMUL), {0: 10**6, 1: 7 * 10**6}
    resident = Footprint(CUDA, {key: Value((1000, 1000), F32)}, 0, {})
    streaming = resident.streaming([key])
    executor = types.SimpleNamespace(hosts=[0, 1, 1], kinds=[CUDA] * 3, spans_hosts=True, label="device {}".format)
    executor.rpc = lambda rank, method: pinnable[rank]
    require_pinnable(executor, [], [resident, streaming, resident])
    with pytest.raises(mb.DeviceError, match=r"8.0 MB of its weights .* 7.0 MB is free on the host of device 1\."):
        require_pinnable(executor, [], [resident, streaming, streaming])
    require_pinnable(executor, [resident, streaming, resident], [resident, streaming, streaming])
