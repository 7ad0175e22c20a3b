"""GPUs, alone, together and beside CPUs. Seeded weights, so that a host with no network can run them."""

import contextlib
import functools
import itertools
import os
import signal
import time

import numpy as np
import pytest
import value_checks
from file_forms import save_llama_cpp_decoder
from ggml_graphs import GRAPHS, any_split, check_graph
from op_cases import CASES, Case
from packed_weights import quantized
from random_programs import RandomProgram
from random_signals import RandomSignalNetwork
from seeded_models import reference, sample_batch, seeded
from seeded_voice import seeded_voice
from support import (
    CODEBOOK_TYPES,
    QUANT_TYPES,
    ROOT,
    WEIGHT_TYPES,
    quantize,
    relative_error,
    run_python,
    save_seeded_t5,
    transformers_encoder,
    transformers_states,
    worst_window_db,
)

import meta_backend as mb
from meta_backend.api.function import input_types
from meta_backend.backends import gpus
from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.cuda import architecture, cuda_conv
from meta_backend.backends.cuda.cuda_backend import CudaBackend
from meta_backend.collectives.router import Router
from meta_backend.compat import ggml
from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.ir import dtypes
from meta_backend.ir.tracing import trace
from meta_backend.models.audio import convolutions
from meta_backend.runtime.device_runtime import Request, Runtime
from meta_backend.runtime.devices import parse_devices
from meta_backend.sharding.partition import annotations, time_split
from meta_backend.sharding.partition.outline import Outline
from meta_backend.sharding.partition.partitioner import make_plan
from meta_backend.tasks.voice import Voice
from meta_backend.tasks.voice_spec import VoiceSpec

CARDS = {gpu.name: gpu for gpu in gpus.usable_gpus()}
LAYOUTS = {"cuda": ["cuda:0", "cuda:0,cuda:0", "cuda:0,cpu"], "vulkan": ["vulkan:0,vulkan:0", "cpu,vulkan:0"]}
pytestmark = pytest.mark.gpu


def half_kernel():
    """The one for BF16 weights."""
    return "cublas-bf16" if architecture.current().has_bf16 else "cublas-f16"


def needing(kind):
    return pytest.mark.skipif(f"{kind}:0" not in CARDS, reason=f"needs a GPU, and ggml-python built for {kind}")


@pytest.fixture(scope="module", params=[pytest.param(d, marks=needing(k)) for k, each in LAYOUTS.items() for d in each])
def mesh(request):
    # Equal shares, or a CPU beside a GPU would be given nothing.
    with mb.Mesh(request.param, threads=2, ratios=[1] * len(request.param.split(","))) as started:
        yield started


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sizes = {"d_model": 256, "d_kv": 64, "d_ff": 512, "num_heads": 5, "num_layers": 3}
    types = ("float32", "bfloat16", "float16")
    return {dtype: save_seeded_t5(tmp_path_factory.mktemp(dtype), dtype=dtype, **sizes) for dtype in types}


def batch():
    ids, mask = np.random.default_rng(0).integers(1, 96, size=(4, 200)), np.ones((4, 200), int)
    mask[1, 3:] = mask[2, :130] = mask[3, 65:] = ids[3, 65:] = 0
    return ids, mask


def test_random_programs(mesh, monkeypatch):
    monkeypatch.setattr(annotations, "SCATTER_MIN_BYTES", 0)
    monkeypatch.setattr(annotations, "SCATTER_MIN_DEVICES", 2)
    for seed in range(40):
        program = RandomProgram(seed, len(mesh.devices))
        run = mesh.compile(program, program.weights, program.policy)
        for _ in range(3):  # launched piece by piece, captured, and replayed
            for found, expected in zip(run(program.x), program.expected, strict=True):
                np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=f"seed {seed}")


def test_every_op(mesh):
    for case in map(Case, CASES):
        for last in (False, True):
            placements = [mb.split(-1 if last else 0)] * len(case.shapes)
            run = mesh.compile(*case.program(placements), precision="exact")
            for _ in range(3):
                case.check(run(), (mesh, case.shapes, placements))


def test_booleans_mask_and_a_query_that_sees_no_key_gives_zeros(mesh):
    for form in value_checks.MASK_FORMS:
        value_checks.check_mask_form(mesh, form)
    value_checks.check_a_query_that_sees_no_key(mesh)


def test_nan_stays_nan_in_every_op(mesh):
    value_checks.check_relus_at_the_extremes(mesh)
    for name in CASES:
        value_checks.check_nan_through_an_op(mesh, name)


@pytest.mark.parametrize("type_name", [*WEIGHT_TYPES, *CODEBOOK_TYPES[:3]])
def test_nan_stays_nan_in_every_matmul(mesh, type_name):
    value_checks.check_nan_through_a_matmul(mesh, type_name, None)
    if mesh.devices != ("cuda:0",):
        return
    checked = []
    for kernel in ("ggml", "cublas-f32", "cublas-tf32", "cublas-bf16", "cublas-f16", "wgmma-bf16"):
        with contextlib.suppress(mb.InputError):  # it does not apply to this type, or the probe dropped it
            value_checks.check_nan_through_a_matmul(mesh, type_name, kernel)
            checked.append(kernel)
    assert checked


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("causal", [False, True])
def test_packed_attention_in_both_directions_with_grouped_heads(mesh, causal, window):
    value_checks.check_packed_attention(mesh, causal, window, policy="heads")


@needing("cuda")
@pytest.mark.parametrize("head_dim", [64, 128])
def test_flash_attention_in_both_directions_with_grouped_heads(head_dim):
    with mb.Mesh("cuda:0") as mesh:
        for causal, window in itertools.product((False, True), (None, 9)):
            value_checks.check_packed_attention(mesh, causal, window, head_dim, kernel=half_kernel())


def test_casts_integers_and_long_attention(mesh):
    value_checks.check_casts(mesh)
    value_checks.check_large_integers(mesh)
    value_checks.check_the_least_float_as_a_mask(mesh)
    value_checks.check_long_attention(mesh, {"q": mb.split(1)})


def test_all_to_all_and_halos_in_every_type(mesh):
    value_checks.check_exchanges(mesh)


@needing("cuda")
@pytest.mark.parametrize("tokens", [300, 1100])
def test_fluxs_block_in_bf16(tokens):
    import torch

    from testbed.flux_block import pytorch_block, seeded_inputs, seeded_weights, single_stream_block

    weights, inputs = seeded_weights(4), seeded_inputs(4, tokens)
    weights = {name: torch.from_numpy(x).bfloat16() if x.ndim == 2 else x for name, x in weights.items()}
    with mb.Mesh("cuda:0", executor="inline") as mesh:
        run = mesh.compile(single_stream_block, weights, kernel=half_kernel())
        for _ in range(3):
            assert relative_error(run(**inputs), pytorch_block(weights, inputs)) < 2e-3


def tiny_flux_denoiser():
    import diffusers
    import torch

    layers = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 4, "attention_head_dim": 128}
    module = diffusers.FluxTransformer2DModel(
        in_channels=16, joint_attention_dim=64, pooled_projection_dim=32, **layers
    )
    return module, {
        "hidden_states": torch.randn(1, 192, 16),
        "encoder_hidden_states": torch.randn(1, 24, 64),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(16.0), torch.arange(12.0)),
        "txt_ids": torch.zeros(24, 3),
    }


def tiny_vae_decoder():
    import diffusers
    import torch

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=(32, 64), norm_num_groups=8, **blocks)
    return vae.decoder, {"sample": torch.randn(1, 4, 24, 20)}


@pytest.mark.parametrize(
    ("build", "policy"), [(tiny_flux_denoiser, "tensor"), (tiny_flux_denoiser, "sequence"), (tiny_vae_decoder, "time")]
)
def test_diffusers_modules_equal_eager_pytorch(mesh, build, policy):
    import torch

    torch.manual_seed(0)
    module, inputs = build()
    compiled = mesh.compile_torch(module.eval(), policy=policy)
    with torch.no_grad():
        expected = module(**inputs)[0].numpy()
        for _ in range(3):
            assert relative_error(compiled(**inputs)[0].numpy(), expected) < 1e-4


def test_ggml_graphs(mesh):
    for name in GRAPHS:
        check_graph(mesh, name, any_split(0))


@needing("cuda")
def test_grids_and_layers_use_nccl(folders):
    ids, mask = batch()
    expected = transformers_states(transformers_encoder(folders["float32"]), ids, mask)
    with mb.Mesh("4xcuda:0", grid=(2, 2)) as mesh:
        for policy in (("batch", "tensor"), ("layers", "tensor"), "heads", "layers", "auto", "auto:throughput"):
            found = mb.load(folders["float32"], mesh, policy).encode(input_ids=ids, attention_mask=mask)
            assert relative_error(found.last_hidden_state, expected) < 1e-4, policy
        assert set(mesh._dispatcher.executor().transports.values()) == {"NCCL"}


@needing("cuda")
def test_two_ray_nodes_use_nccl_or_tcp():
    script = """
import os, numpy as np, ray, meta_backend as mb
from ray.cluster_utils import Cluster
from meta_backend.compat.ray import quiet_local_node
from meta_backend.runtime.ray import session
with session._quiet_environment(), quiet_local_node(loopback=True):
    cluster = Cluster()
    for node in "ab":
        os.environ["NCCL_HOSTID"] = node  # they share the card
        cluster.add_node(num_cpus=2, num_gpus=1, include_dashboard=False, object_store_memory=1 << 28)
    w = dict(zip("ab", np.random.default_rng(0).standard_normal((2, 64, 64)) / 8))
    for devices, transports in (("cuda:0@each", {"NCCL"}), ("cuda:0@each,cpu@each", {"TCP"})):
        with mb.Mesh(devices, address=cluster.address, ratios=[1] * 2 * devices.count("@")) as mesh:
            for policy in (mb.split(0), mb.split(1), "layers"):
                found = mesh.compile(lambda w, x: x @ w["a"].T @ w["b"].T, w, policy)(np.eye(64))
                assert np.abs(found - w["a"].T @ w["b"].T).max() < 1e-5
            assert mesh._dispatcher.executor().spans_hosts
            assert transports <= set(mesh._dispatcher.executor().transports.values())
    cluster.shutdown()
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "default"), ("bfloat16", "exact"), ("float16", "exact")])
def test_t5_in_f32_equals_transformers(mesh, folders, dtype, precision):
    encoder, (ids, mask) = mb.load(folders[dtype], mesh, "tensor", precision=precision), batch()
    expected = transformers_states(transformers_encoder(folders[dtype]), ids, mask)
    assert relative_error(encoder.encode(input_ids=ids, attention_mask=mask).last_hidden_state, expected) < 1e-4


def test_t5_in_bf16_errs_at_most_a_quarter_more_than_transformers_in_bf16(mesh, folders):
    import torch

    model, (ids, mask) = transformers_encoder(folders["bfloat16"]), batch()
    expected = transformers_states(model, ids, mask)
    theirs = relative_error(transformers_states(model.to(torch.bfloat16), ids, mask), expected)
    kernel = half_kernel() if mesh.devices[0] == "cuda:0" else None
    encoder = mb.load(folders["bfloat16"], mesh, "tensor", kernel=kernel)
    for _ in range(3):
        found = encoder.encode(input_ids=ids, attention_mask=mask).last_hidden_state
        assert relative_error(found, expected) <= 1.25 * theirs


WIDE = {"hidden_size": 256, "intermediate_size": 512}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("clip-g", WIDE | {"max_position_embeddings": 150}),
        ("qwen3", WIDE | {"head_dim": 128}),
        ("qwen2.5-vl", {}),
        ("gemma3", WIDE | {"head_dim": 64, "num_key_value_heads": 1, "sliding_window": 70}),
    ],
)
def test_other_architectures_in_f32_and_in_bf16(mesh, tmp_path, name, settings):
    import torch

    model, (ids, mask) = seeded(name, **settings).bfloat16(), sample_batch(150)
    model.save_pretrained(tmp_path)
    theirs, expected = (
        reference(model, ids, mask),
        reference(type(model).from_pretrained(tmp_path, dtype=torch.float32), ids, mask),
    )
    exact = mb.load(tmp_path, mesh, "tensor", precision="exact")
    fast = mb.load(tmp_path, mesh, "tensor", kernel=half_kernel() if mesh.devices[0] == "cuda:0" else None)
    for _ in range(2):
        found = [each.encode(input_ids=ids, attention_mask=mask, layers=range(4)) for each in (exact, fast)]
        for field, array in expected.items():
            assert relative_error(getattr(found[0], field), array) < 1e-4, field
            assert relative_error(getattr(found[1], field), array) <= 1.25 * relative_error(theirs[field], array), field


def test_random_signal_networks(mesh):
    for seed in range(20):
        net = RandomSignalNetwork(seed)
        for policy in ("time", net.random_policy()):
            run = mesh.compile(net, net.weights, policy)
            assert max(relative_error(run(net.x), net.expected) for _ in range(2)) < 1e-5, seed


def activated_convolution(w, x, *, activation, padding, dilation, sums):
    factors = {"snake": (w["frequency"], w["gain"]), "leaky_relu": (0.1,)}.get(activation, ())
    y = convolutions.conv1d(
        getattr(mb.ops, activation)(x, *factors) if activation else x, w["w"], None, padding, dilation
    )
    return sum((w[name] for name in sums), y)


@needing("cuda")
def test_the_fused_convolution_with_every_tile_at_odd_sizes(monkeypatch):
    runtime, tiles = Runtime(CudaBackend(CpuBackend(1)), Router()), list(cuda_conv.TILES)
    for seed in range(200):
        monkeypatch.setattr(cuda_conv, "best_tile", lambda job, seed=seed: tiles[seed % len(tiles)])
        rng, activation = np.random.default_rng(seed), [None, "elu", "leaky_relu", "snake"][seed % 4]
        length, channels, out = (int(rng.choice([1, 4 * rng.integers(1, 60), *rng.integers(1, 300, 2)])) for _ in "lco")
        taps, dilation = int(rng.choice([1, 2, 3, 7, 11])), int(rng.choice([1, 9, 32, 70]))
        halo, sums = (taps - 1) * dilation, ("first", "bias", "second")[: rng.integers(4)]
        padding = (before := int(rng.integers(halo + 1)), halo - before)
        shapes = {"w": (out, taps, channels), "frequency": channels, "gain": channels, "bias": out}
        shapes |= {"first": (length, out), "second": (length, out)}
        w = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        x = 3 * rng.standard_normal((length, channels), np.float32)

        layer = functools.partial(
            activated_convolution, activation=activation, padding=padding, dilation=dilation, sums=sums
        )
        graph, _ = trace(layer, input_types(w), input_types({"x": x}))
        (program,) = make_plan(Outline.of(graph), time_split.split_time(graph, [1]), 1).programs
        runtime.load(seed, {key: ArrayTensor.copy_of(key[0], w[key[0]]) for key in program.weights}, {})
        reply = runtime.run(Request(seed, 0, {"x": x}, program, profile=True))
        assert [timing.op for timing in reply.timings] == ["conv1d"]

        x = np.float64(x)
        x = {
            "elu": np.where(x < 0, np.expm1(x), x),
            "leaky_relu": np.maximum(x, x / 10),
            "snake": x + w["gain"] * np.sin(x * w["frequency"]) ** 2,
        }.get(activation, x)
        x = np.pad(x, (padding, (0, 0)))
        expected, squares = (
            sum(x[tap * dilation :][:length] ** n @ w["w"][:, tap].T ** n for tap in range(taps))
            + sum(w[name] ** n for name in sums)
            for n in (1, 2)
        )
        # Against the size of what is summed, because a lone result may cancel.
        assert np.linalg.norm(reply.results[0] - expected) <= 2e-6 * squares.sum() ** 0.5, seed


def test_a_voice_equals_a_cpus(mesh, meshes):
    spec, ids = VoiceSpec(seeded_voice()), np.random.default_rng(0).integers(256, size=201)
    expected = Voice(spec, meshes(1), "auto").synthesize(ids, speaker=1, seed=0)
    assert 0.01 < expected.std() < 0.7  # neither silent nor clipped
    voice = Voice(spec, mesh, "auto")
    for _ in range(3):
        assert worst_window_db(voice.synthesize(ids, speaker=1, seed=0), expected) >= 80


def test_relative_attention(mesh):
    q, k, v, (keys, values) = (
        *np.random.default_rng(0).normal(size=(3, 30, 2, 48)),
        np.random.default_rng(1).normal(size=(2, 9, 48)),
    )
    offsets = np.arange(30) - np.arange(30)[:, None] + 4
    near_k, near_v = (np.where(((offsets >= 0) & (offsets < 9))[..., None], x[offsets % 9], 0) for x in (keys, values))
    weights = np.exp(np.einsum("ihd,ijhd->ijh", q, k + near_k[:, :, None]) / 48**0.5)
    expected = np.einsum("ijh,ijhd->ihd", weights / weights.sum(1, keepdims=True), v + near_v[:, :, None])
    run = mesh.compile(
        lambda w, q, k, v: mb.ops.attention(q, k, v, relative_embeddings=(w["a"], w["b"])), {"a": keys, "b": values}
    )
    assert relative_error(run(*(x.swapaxes(0, 1) for x in (q, k, v))), expected.swapaxes(0, 1)) < 1e-5


def test_adjacent_rope_pairs(mesh, tmp_path):
    model, (ids, mask) = seeded("llama"), sample_batch()
    encoder = mb.load(save_llama_cpp_decoder(model, tmp_path / "m.gguf", "llama"), mesh, "tensor")
    found = encoder.encode(input_ids=ids, attention_mask=mask).last_hidden_state
    assert relative_error(found, reference(model, ids, mask)["last_hidden_state"]) < 1e-4


@needing("cuda")
def test_decoding_inside_the_matmul():
    if not architecture.current().has_wgmma:
        pytest.skip("needs a Hopper GPU")

    def block(w, x):
        doubled = x * 2
        gated = mb.ops.gelu_tanh(mb.ops.linear(x, w["gate"])) * mb.ops.linear(x, w["up"])
        return gated, *(mb.ops.linear(doubled, w[name]) for name in "abc")

    rng, rows = np.random.default_rng(0), {"gate": 200, "up": 200, "a": 9000, "b": 1, "c": 129}
    with mb.Mesh("cuda:0") as mesh:
        for type_name in QUANT_TYPES:
            some, order = rng.normal(size=(64, 2048)) / 45, {name: rng.integers(64, size=n) for name, n in rows.items()}
            data, values = quantize(some, type_name)
            dtype = dtypes.WEIGHT_TYPES[type_name]
            weights = {name: ArrayTensor.from_bytes(data[i], (len(i), 2048), dtype) for name, i in order.items()}
            run = mesh.compile(block, weights, kernel="wgmma-bf16")
            for tokens in (1, 300):
                x = rng.normal(size=(tokens, 2048))
                gate, up = (x @ values[order[name]].T for name in ("gate", "up"))
                gated = gate / 2 * (1 + np.tanh(0.7978845608 * (gate + 0.044715 * gate**3))) * up
                expected = [gated, np.hstack([(2 * x @ values.T)[:, order[name]] for name in "abc"])]
                found = run(x)
                assert relative_error(found[0], expected[0]) < 6e-3, type_name
                assert relative_error(np.hstack(found[1:]), expected[1]) < 4e-3, type_name


@pytest.mark.parametrize("type_name", [*WEIGHT_TYPES, *CODEBOOK_TYPES[:3]])
def test_every_weight_type_with_huge_activations(mesh, type_name):
    rng = np.random.default_rng(0)
    (weight, values), x, ids = quantized(rng.normal(size=(70, 512)), type_name), rng.normal(size=(20, 512)), [69, 0, 35]
    x[0, 7], x[1, :32], x[2] = 1e5, 3000, x[2] * 1e5
    for precision, bound in (("default", 1e-5 if type_name == "F32" else 2e-2), ("exact", 1e-5)):
        both = lambda w, x, ids: (mb.ops.linear(x, w["w"]), mb.ops.embedding(ids, w["w"]))  # noqa: E731
        product, rows = mesh.compile(both, {"w": weight}, mb.split(0), precision=precision)(x, ids)
        assert max(map(relative_error, product, x @ values.T)) < bound
        np.testing.assert_allclose(rows, values[ids], atol=1e-6)


def test_smoke(mesh):
    if len(mesh.devices) == 1:
        assert mesh.devices[0] in parse_devices("auto")
        return
    done = run_python(ROOT / "smoke/meta_smoke.py", ",".join(mesh.devices))
    assert done.stdout.endswith("RESULT: PASS\n"), done.stdout + done.stderr


@needing("cuda")
def test_a_gpu_takes_what_its_budget_allows_and_a_cpu_the_rest(folders):
    ids, mask = batch()
    expected = transformers_states(transformers_encoder(folders["float32"]), ids, mask)
    with mb.Mesh("cuda:0,cpu", threads=1, memory=["8MB", None]) as mesh:
        encoder = mb.load(folders["float32"], mesh, "tensor")
        on_gpu, on_cpu = encoder._typical.plan.weight_bytes()
        assert on_cpu < on_gpu < 8e6
        assert relative_error(encoder.encode(input_ids=ids, attention_mask=mask).last_hidden_state, expected) < 1e-4


@needing("vulkan")
def test_what_a_gpu_cannot_do_runs_on_the_cpu():
    rng = np.random.default_rng(0)
    (weight, values), x = quantized(rng.normal(size=(70, 512)), "Q4_K"), np.float32(rng.normal(size=(20, 512)))
    with mb.Mesh("vulkan:0") as mesh:
        run = mesh.compile(lambda w, x: mb.ops.relu(mb.ops.linear(x + 1, w["w"])), {"w": weight}, kernel="on-cpu")
        assert relative_error(run(x), np.maximum((x + 1) @ values.T, 0)) < 1e-5
        run._model.run(run._model.last_compiled, {"x": x}, timings := [[]])
    assert [timing.op.endswith("on the CPU") for timing in timings[0]] == [False, True, False]


@needing("cuda")
def test_two_actors_use_nccl_hold_half_each_sleep_and_survive_a_kill():
    weight, x = np.ones((8192, 8192), np.float32), np.ones((4, 8192), np.float32)
    with mb.Mesh("cuda:0,cuda:0", retries=0) as mesh:
        run = mesh.compile(lambda w, x: mb.ops.linear(x, w["w"]), {"w": weight}, mb.split(1))
        assert list(mesh._dispatcher.executor().transports.values()) == ["NCCL"]
        assert (run(x) == 8192).all()
        awake, _ = ggml.device_memory(CARDS["cuda:0"].handle)
        run.sleep()
        assert 1 <= (ggml.device_memory(CARDS["cuda:0"].handle)[0] - awake) / weight.nbytes < 1.1
        assert (run(x) == 8192).all()

        os.kill(mesh._pids()[1], signal.SIGKILL)
        start = time.monotonic()
        with pytest.raises(mb.DeviceError, match=r"device 1 \(cuda:0, pid \d+\) died"):
            run(x)
        assert time.monotonic() - start < 5
        assert (run(x) == 8192).all()


@needing("cuda")
def test_the_users_ray_assigns_gpus_and_too_many_are_refused():
    script = f"""
import numpy as np, pytest, ray, meta_backend as mb
from meta_backend.runtime.ray import session
with pytest.raises(mb.DeviceError, match="needs {len(CARDS) + 1} visible GPUs, but there are {len(CARDS)}"):
    mb.Mesh("{len(CARDS) + 1}xcuda")
with session._quiet_environment():
    session._start_on_loopback(2)
    with mb.Mesh("cuda:0,cpu") as mesh:
        assert mesh.compile(lambda w, x: x + x, {{}})(np.ones(2)).tolist() == [2, 2]
        assert ray.available_resources().get("GPU", 0) == {len(CARDS) - 1}
    with pytest.raises(mb.DeviceError, match="and {len(CARDS) + 1} GPUs"):
        mb.Mesh("{len(CARDS) + 1}xcuda", wait=1)
    ray.shutdown()
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


@needing("cuda")
@pytest.mark.parametrize("devices", ["cuda:0", "cuda:0,cpu"])
def test_inline_equals_transformers_and_gives_its_memory_back(tmp_path, devices):
    folder = save_seeded_t5(tmp_path, d_model=512, d_kv=64, num_heads=8, d_ff=2048)
    ids = np.random.default_rng(0).integers(1, 96, size=(4, 300))
    expected = transformers_states(transformers_encoder(folder), ids)
    script = f"""
import numpy as np, meta_backend as mb
from meta_backend.backends.cuda.cuda import driver
import ctypes

def free_bytes():
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    driver.DevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.CtxSetCurrent(context)
    driver.MemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return free.value

free = []
for _ in range(13):
    with mb.Mesh({devices!r}, executor="inline") as mesh:
        encoder = mb.load({str(folder)!r}, mesh, "tensor", precision="exact")
        states = [encoder.encode(input_ids={ids.tolist()}).last_hidden_state for _ in range(3)]
    free.append(free_bytes())
np.save("states.npy", states[-1])
print(np.median(-np.diff(free)))  # the median, because other processes use the card too
"""
    done = run_python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert relative_error(np.load(tmp_path / "states.npy"), expected) < 1e-4
    assert float(done.stdout) < 2e6
