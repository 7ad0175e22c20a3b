"""GPUs, alone, together and beside CPUs. Seeded weights, so that a host with no network can run them."""

import os
import signal
import time

import numpy as np
import pytest
from packed_weights import quantized
from random_programs import RandomProgram
from support import (
    ROOT,
    WEIGHT_TYPES,
    relative_error,
    run_python,
    save_seeded_t5,
    transformers_encoder,
    transformers_states,
)

import meta_backend as mb
from meta_backend.cluster.devices import parse_devices
from meta_backend.native import ggml, gpus
from meta_backend.sharding import planner

CARDS = {gpu.name: gpu for gpu in gpus.usable_gpus()}
LAYOUTS = {"cuda": ["cuda:0", "cuda:0,cuda:0", "cuda:0,cpu"], "vulkan": ["vulkan:0,vulkan:0", "cpu,vulkan:0"]}
pytestmark = pytest.mark.gpu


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
    monkeypatch.setattr(planner, "SCATTER_MIN_BYTES", 0)
    monkeypatch.setattr(planner, "SCATTER_MIN_DEVICES", 2)
    for seed in range(40):
        program = RandomProgram(seed, len(mesh.devices))
        run = mesh.compile(program, program.weights, program.policy)
        for _ in range(3):  # launched piece by piece, captured, and replayed
            for found, expected in zip(run(program.x), program.expected, strict=True):
                np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=f"seed {seed}")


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
    kernel = "cublas-bf16" if mesh.devices[0] == "cuda:0" else None
    encoder = mb.load(folders["bfloat16"], mesh, "tensor", kernel=kernel)
    for _ in range(3):
        found = encoder.encode(input_ids=ids, attention_mask=mask).last_hidden_state
        assert relative_error(found, expected) <= 1.25 * theirs


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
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
        run._model.run(*run._model._compiled.values(), {"x": x}, timings := [[]])
    assert [timing.op.endswith("on the CPU") for timing in timings[0]] == [False, False, True, False]


@needing("cuda")
def test_two_actors_use_nccl_hold_half_each_sleep_and_survive_a_kill():
    weight, x = np.ones((8192, 8192), np.float32), np.ones((4, 8192), np.float32)
    with mb.Mesh("cuda:0,cuda:0") as mesh:
        run = mesh.compile(lambda w, x: mb.ops.linear(x, w["w"]), {"w": weight}, mb.split(1))
        assert mesh._dispatcher.group().transport == "NCCL"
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
from meta_backend.cluster import group, local_ray
with pytest.raises(mb.DeviceError, match="needs {len(CARDS) + 1} visible GPUs, but there are {len(CARDS)}"):
    mb.Mesh("{len(CARDS) + 1}xcuda")
with local_ray._quiet_environment():
    local_ray._start_on_loopback(2)
    with mb.Mesh("cuda:0,cpu") as mesh:
        assert mesh.compile(lambda w, x: x + x, {{}})(np.ones(2)).tolist() == [2, 2]
        assert ray.available_resources().get("GPU", 0) == {len(CARDS) - 1}
    group._PLACEMENT_SECONDS = 1
    with pytest.raises(mb.DeviceError, match="on {len(CARDS) + 1} GPUs"):
        mb.Mesh("{len(CARDS) + 1}xcuda")
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr
