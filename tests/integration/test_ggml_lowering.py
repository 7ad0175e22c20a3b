"""The lowering for GPUs that have only ggml's kernels, run on ggml's CPU backend."""

import gc

import ggml_gpu_checks
import numpy as np
import pytest
import value_checks
from ggml_graphs import GRAPHS, any_split, check_graph
from op_cases import CASES, Case
from random_programs import RandomProgram
from random_signals import RandomSignalNetwork
from seeded_models import reference, sample_batch, seeded
from support import relative_error

import meta_backend as mb
from meta_backend.backends.autotune.probe import Probe
from meta_backend.backends.cpu.kind import CpuKind
from meta_backend.backends.ggml import common
from meta_backend.backends.ggml.ggml_gpu_backend import GgmlGpuBackend
from meta_backend.compat.ggml import gg


@pytest.fixture(scope="module")
def mesh():
    def open_as_a_gpu(self, device, host):
        backend = GgmlGpuBackend(host.device, device, host)
        gg.backend_cpu_set_n_threads(backend.handle, 1)
        return backend

    # A GPU collects garbage at each unload, which would walk all that earlier tests have left.
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        # The probe runs in a process of its own, where it would rank the CPU's kernels and not this backend's.
        patch.setattr(Probe, "outcomes", lambda self, cases: {key: {"ggml": 2.0, "ggml-f32": 1.0} for key in cases})
        patch.setattr(CpuKind, "open", open_as_a_gpu)
        with mb.Mesh("2xcpu", threads=1, executor="inline") as started:
            yield started


def test_it_is_that_lowering_which_runs(mesh):
    run = mesh.compile(lambda w, x: mb.ops.erf(x + 1) * 2, {})
    run(np.ones(3))
    run._model.run(run._model.last_compiled, {"x": np.ones(3, np.float32)}, timings := [[]])
    assert [timing.op for timing in timings[0]] == ["add", "erf on the CPU", "multiply"]


@pytest.mark.parametrize("name", CASES)
def test_every_op(mesh, name):
    case = Case(name)
    for dim in (0, -1):
        placements = [mb.split(dim)] * len(case.shapes)
        case.check(mesh.compile(*case.program(placements))(), placements)


def test_random_programs(mesh):
    for seed in range(40):
        program = RandomProgram(seed, 2)
        run = mesh.compile(program, program.weights, program.policy)
        for _ in range(2):
            for found, expected in zip(run(program.x), program.expected, strict=True):
                np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=f"seed {seed}")


def test_random_signal_networks(mesh):
    for net in map(RandomSignalNetwork, range(15)):
        assert relative_error(mesh.compile(net, net.weights, "time")(net.x), net.expected) < 1e-5


def test_masks_casts_and_exchanges(mesh):
    value_checks.check_a_query_that_sees_no_key(mesh)
    value_checks.check_the_least_float_as_a_mask(mesh)
    value_checks.check_packed_attention(mesh, causal=True, window=9, policy="heads")
    value_checks.check_relus_at_the_extremes(mesh)
    value_checks.check_casts(mesh)
    value_checks.check_exchanges(mesh)


def test_attention_takes_its_queries_in_blocks(mesh, monkeypatch):
    monkeypatch.setattr(common, "MOST_SCORE_BYTES", 1 << 20)
    ggml_gpu_checks.check_attention_holds_one_block_of_scores(mesh, heads=2, tokens=1000)
    value_checks.check_long_attention(mesh)
    monkeypatch.setattr(common, "MOST_SCORE_BYTES", 1)
    value_checks.check_a_query_that_sees_no_key(mesh)
    value_checks.check_packed_attention(mesh, causal=True, window=9, policy="heads")


def test_choices_keep_infinity_and_nan(mesh, monkeypatch):
    ggml_gpu_checks.forbid_the_host(monkeypatch)
    ggml_gpu_checks.check_choices_keep_infinity_and_nan(mesh)


def test_convolutions_with_uneven_padding(mesh):
    ggml_gpu_checks.check_convolutions(mesh)


@pytest.mark.parametrize("family", ["FLUX.1", "SD"])
def test_no_op_of_a_denoiser_or_a_vae_runs_on_the_host(mesh, family, tmp_path, monkeypatch):
    ggml_gpu_checks.forbid_the_host(monkeypatch)
    # ggml's CPU kernels round the activations of a quantized matmul.
    assert relative_error(*ggml_gpu_checks.pictures_from_a_gguf(mesh, family, "F32", tmp_path)) < 1e-4


def test_ggml_graphs(mesh):
    for name in GRAPHS:
        check_graph(mesh, name, any_split(0))


@pytest.mark.parametrize("name", ["t5", "qwen3"])
def test_encoders_equal_transformers(mesh, tmp_path, name):
    model, (ids, mask) = seeded(name), sample_batch()
    model.save_pretrained(tmp_path)
    found = mb.load(tmp_path, mesh, "tensor").encode(input_ids=ids, attention_mask=mask).last_hidden_state
    assert relative_error(found, reference(model, ids, mask)["last_hidden_state"]) < 1e-4
