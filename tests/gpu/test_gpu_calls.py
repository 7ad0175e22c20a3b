"""How tensors reach a GPU and come back: from the caller's GPU directly, and from the host through pinned memory."""

import numpy as np
import pytest
import torch
from seeded_pipelines import pipeline
from support import relative_error
from test_gpu import needing
from torch_checks import Function

import meta_backend as mb
from meta_backend.api.torch_runner import Prepared
from meta_backend.backends.cuda import interop
from meta_backend.ir.device_array import DeviceArray
from meta_backend.runtime import calls, card_route, result_pool
from meta_backend.runtime.link import link_of

pytestmark = [pytest.mark.gpu, needing("cuda")]
needs_torch_on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and torch built for it")


@pytest.fixture(scope="module", params=["inline", "ray"])
def mesh(request):
    with mb.Mesh("cuda:0", executor=request.param) as started:
        yield started


@pytest.fixture
def through_host(monkeypatch):
    """The shapes of the inputs and results that were on the caller's GPU, or meant for it, and took the host's way."""
    shapes, run_graph = [], Prepared.run_graph

    def watched(self, key, stage, arrays, into, meanwhile):
        results = run_graph(self, key, stage, arrays, into, meanwhile)
        assert into
        shapes.extend(results[at].shape for at in into if not isinstance(results[at], DeviceArray))
        return results

    monkeypatch.setattr(Prepared, "run_graph", watched)
    monkeypatch.setattr(calls, "to_host", lambda array: shapes.append(array.shape) or interop.to_host(array))
    return shapes


def affine():
    """On small whole numbers it is exact, in BF16 too."""

    def forward(m, x, mask):
        return torch.where(mask, x * m.gain + 1, 0)

    return Function(forward, gain=torch.nn.Parameter(torch.full((1024,), 2.0), requires_grad=False))


def assert_exact(fast, x):
    found = fast(x, x > 2)
    assert found.device == x.device
    assert torch.equal(found, torch.where(x > 2, x.float() * 2 + 1, 0))


@pytest.mark.parametrize("rows", [1, 512, 20_000])
def test_host_arrays_of_any_size_and_order_go_in_and_out(mesh, rows):
    """The largest is more than the staging memory holds."""
    run = mesh.compile(lambda w, x, y: (x + y, y * 2), {}, "mirrored")
    x = np.arange(2048, dtype=np.float32) + np.zeros((rows, 1), np.float32)
    for step in range(3):  # from its second run on, a step is replayed
        y = np.full((1, 1024), step, np.float32)
        total, twice = run(x[:, ::2], y)
        assert (total == x[:1, ::2] + step).all() and (twice == 2 * step).all()


def test_large_bf16_tensors_on_the_host_reach_a_module(mesh):
    fast = mesh.compile_torch(affine(), "mirrored")
    for _ in range(3):
        assert_exact(fast, torch.randint(0, 9, (512, 1024)).bfloat16())


def test_kept_results_never_change(mesh):
    run, ones = mesh.compile(lambda w, x: x * 2, {}, "mirrored"), np.ones((256, 1024), np.float32)
    kept = [run(ones * number) for number in range(result_pool.MOST_BUFFERS + 3)]
    run.sleep()
    assert all((result == 2 * number).all() for number, result in enumerate(kept))


@needs_torch_on_gpu
def test_cuda_tensors_stay_on_the_card_in_the_order_of_the_callers_stream(mesh, through_host):
    fast = mesh.compile_torch(affine(), "mirrored")  # the module stays on the CPU
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            for rows in (8, 8, 8, 2048):
                x = torch.randint(0, 9, (1024, rows), device="cuda").T.float()
                torch.cuda._sleep(20_000_000)  # the next op is still queued when the call starts
                assert_exact(fast, x.add_(1))
            assert_exact(fast, x.bfloat16())
    assert not through_host


@needs_torch_on_gpu
def test_a_pipelines_denoiser_takes_cuda_tensors_and_sees_a_prompt_change_in_place(mesh, through_host):
    ours, theirs = pipeline("FLUX.1"), pipeline("FLUX.1")
    mb.shard_pipeline(ours, mesh, (), denoiser=True, precision="exact")
    inputs = {
        "hidden_states": torch.randn(1, 16, 16),
        "encoder_hidden_states": torch.randn(1, 8, 64),
        "pooled_projections": torch.randn(1, 64),
        "timestep": torch.tensor([0.01]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)),
        "txt_ids": torch.zeros(8, 3),
        "guidance": torch.tensor([0.02]),
    }
    on_gpu = {name: each.cuda() for name, each in inputs.items()}
    with torch.no_grad():
        for changed in ("hidden_states", "hidden_states", "encoder_hidden_states", "hidden_states"):
            for each in (inputs, on_gpu):
                each[changed].mul_(-1.5)
            found = ours.transformer(**on_gpu).sample
            assert found.is_cuda
            assert relative_error(found.cpu().numpy(), theirs.transformer(**inputs).sample.numpy()) < 1e-4
    assert not through_host


@needs_torch_on_gpu
def test_a_handle_that_the_actor_cannot_open_sends_tensors_through_the_host(mesh, through_host, monkeypatch):
    """An inline worker needs no handle."""

    def with_a_bad_handle(card, nbytes):
        buffer = interop.SharedBuffer(card, nbytes)
        buffer.handle = bytes(len(buffer.handle))
        return buffer

    monkeypatch.setattr(card_route, "SharedBuffer", with_a_bad_handle)
    route = link_of(mesh._dispatcher.call(mesh._dispatcher.executor)).cards
    monkeypatch.setattr(route, "_cards", [])  # the refusal is forgotten after this test
    fast = mesh.compile_torch(affine().cuda(), "mirrored")
    fast.sleep()  # frees the buffer of earlier tests
    for _ in range(2):
        assert_exact(fast, torch.randint(0, 9, (8, 1024), device="cuda").float())
    assert bool(through_host) == (mesh._dispatcher.options.executor == "ray")
