"""The way of tensors on the caller's GPU, with CPU devices that play cards. tests/gpu does it with a real one."""

import itertools

import numpy as np
import pytest
import torch
from fake_cuda import FakeCuda
from support import eventually
from torch_checks import Function, check

import meta_backend as mb
from meta_backend.backends.cuda import cuda, interop
from meta_backend.backends.cuda.transfers import CudaTransfers
from meta_backend.frontends.torch import gpu_tensors
from meta_backend.ir.device_array import DeviceArray
from meta_backend.runtime import calls, card_route, link
from meta_backend.runtime.model import ShardedModel

CALLERS_STREAM = 99


class HostAsGpu(gpu_tensors.Gpu):
    def __init__(self):
        self.device, self._stream = torch.device("cpu", 0), CALLERS_STREAM

    def holds(self, tensor):
        return True


@pytest.fixture
def fake(monkeypatch):
    library, bound = FakeCuda(), dict(vars(cuda.driver))
    monkeypatch.setattr(cuda, "open_library", lambda name: library)
    monkeypatch.setattr(cuda.driver, "__dict__", {name: bound[name] for name in bound if name.startswith("_")})
    interop.caller_card.cache_clear()
    yield library
    interop.caller_card.cache_clear()


@pytest.fixture(params=["pointers", "ipc"])
def playing(request, fake, monkeypatch):
    """`playing(0, 1)` is a mesh whose devices claim to be those cards. The caller's tensors are on card 0."""
    monkeypatch.setattr(link, "CardRoute", lambda in_process: card_route.CardRoute(request.param == "pointers"))
    monkeypatch.setattr(gpu_tensors.Gpu, "of", lambda inputs: HostAsGpu())
    monkeypatch.setattr(ShardedModel, "has_cuda", True)
    streams = itertools.count(1)

    def become(worker, card):
        def feed(inputs):
            CudaTransfers.feed(transfers, inputs)
            fake.finish(stream)  # a CPU's ops do not wait for the stream

        cuda.driver.CtxSetCurrent(card + 1)
        worker._backend.transfers = transfers = CudaTransfers(stream := next(streams))
        transfers.feed = feed

    def mesh_of(*cards):
        mesh = mb.Mesh(f"{len(cards)}xcpu", threads=1, executor="inline")
        executor = mesh._dispatcher.call(mesh._dispatcher.executor)
        for pool, worker, card in zip(executor._pools, executor._workers, cards, strict=True):
            pool.submit(become, worker, card).result(20)
        return mesh

    mesh_of.uses_ipc = request.param == "ipc"
    return mesh_of


@pytest.fixture
def through_host(monkeypatch):
    """The shapes of the inputs that have left the GPU."""
    shapes = []
    monkeypatch.setattr(calls, "to_host", lambda array: shapes.append(array.shape) or interop.to_host(array))
    return shapes


def described(array):
    return DeviceArray(array.ctypes.data, array.shape, array.dtype, 0, CALLERS_STREAM, array)


def doubled(mesh, placement, rows):
    """Whether the result was written to its place. The input is ready only once the caller's stream has run."""
    x, given, place = np.arange(rows * 6, dtype=np.float32).reshape(rows, 6), *np.zeros((2, rows, 6), np.float32)
    run = mesh.compile(lambda w, x: x * 2, {}, {"x": placement})
    with interop.caller_card(0).current():
        cuda.driver.MemcpyAsync(given.ctypes.data, x.ctypes.data, x.nbytes, CALLERS_STREAM)
    (result,) = run._model.run_anywhere(run._planned([x], {})[0], {"x": described(given)}, {0: described(place)}, None)
    is_in_place = isinstance(result, DeviceArray)
    np.testing.assert_array_equal(place if is_in_place else result, x * 2)
    return is_in_place


@pytest.mark.parametrize(
    ("cards", "placement", "stays"),
    [
        ((0,), mb.MIRRORED, True),
        ((0, 0), mb.split(0), True),
        ((0, 0), mb.split(1), False),
        ((0, 1), mb.split(0), False),
        ((1,), mb.MIRRORED, False),
    ],
)
def test_contiguous_parts_stay_on_the_callers_card(playing, fake, through_host, cards, placement, stays):
    with playing(*cards) as mesh:
        for rows in (5, 50_000, 7):
            assert doubled(mesh, placement, rows) == stays
    assert bool(through_host) != stays
    assert eventually(lambda: not fake.allocations and not fake.registered)


@pytest.mark.parametrize("refused", ["MemAlloc_v2", "IpcGetMemHandle", "IpcOpenMemHandle_v2"])
def test_without_ipc_or_pinned_memory_everything_goes_through_the_host(playing, fake, refused):
    fake.refused = {refused, "MemHostRegister_v2", "MemHostAlloc"}
    with playing(0) as mesh:
        assert [doubled(mesh, mb.MIRRORED, rows) for rows in (5, 50_000)] == [not playing.uses_ipc] * 2
        assert not fake.allocations


def test_a_module_keeps_its_floats_on_the_card_and_sleep_frees_the_buffer(playing, fake, through_host):
    def forward(m, x, mask, ids):
        y = m.linear(x.float()) + m.table(ids)
        return torch.where(mask, y, 0).half(), y.argmax(-1), (y * 2).sort().values + 1

    module = Function(forward, linear=torch.nn.Linear(8, 8), table=torch.nn.Embedding(5, 8))
    x, mask, ids = torch.arange(24.0).reshape(8, 3).T.bfloat16(), torch.rand(3, 8) > 0.5, torch.tensor([4, 0, 2])
    with playing(0) as mesh, pytest.warns(UserWarning, match="sort"):
        fast = mesh.compile_torch(module.requires_grad_(False), precision="exact")
        for parameter in module.parameters():
            parameter.copy_(parameter.mul(8).round())  # so that no rounding depends on the order of a sum
        for scale in (1, 2, 4):
            check(fast, module, x * scale, mask, ids)
        assert not through_host and len(fake.opened) == playing.uses_ipc
        with pytest.raises(mb.InputError, match="holds 5"):
            fast(x, mask, ids + 1)
        fast.sleep()
        assert not fake.opened and not fake.allocations
