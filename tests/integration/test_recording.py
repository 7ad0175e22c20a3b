"""The quick capture, against eager PyTorch. What it cannot be sure of must be left to export."""

import functools

import pytest
import torch
from torch.nn import functional
from torch_checks import Function, assert_alike

import meta_backend as mb
from meta_backend.api.torch_runner import ModuleRunner, RunnerOptions
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.frontends.torch import nesting
from meta_backend.frontends.torch.recording import record_module


def sums_in_place(m, x):
    y = m.layer(x)
    y += x
    return functional.silu(y, inplace=True) * y


def writes_into_slices(m, x):
    out = torch.empty_like(x)
    out[:, 0::2] = x[:, 1::2]
    out[:, 1::2] = -x[:, 0::2]
    out[1].mul_(2)
    return out


def reads_a_view_before_and_after_a_write(m, x):
    y = m.layer(x)
    row, flat = y[0], y.view(-1)
    before = row + 1
    flat[2:5] = 7.0
    return before, row, y


def writes_to_a_copy(m, x):
    y = m.layer(x)
    part = y[:, :3].contiguous()
    part += 1
    return y, part


def changes_a_constant_between_uses(m, x):
    mask = torch.zeros(8)
    first = x + mask
    mask[2:] = 3
    return first, x + mask


def needs_decomposing(m, x):
    return torch.nn.utils.rnn.pad_sequence([x, x[:2]], batch_first=True), x.chunk(2, 1)[1].t(), functional.mish(x)


def writes_through_a_transpose(m, x):
    y = m.layer(x)
    y.t().add_(x.t())
    return y


def writes_to_a_constant(m, x):
    out = torch.zeros(4, 8)
    out[1:] = x[:3]
    return out


def writes_to_its_input(m, x):
    before = x + 1
    x[1:] += m.layer(x)[1:]
    return before, x.mul_(2) + 1


def writes_with_an_op_that_needs_decomposing(m, x):
    y = m.layer(x)
    y.addcmul_(x, x, value=0.5)
    return y


def writes_through_out(m, x):
    y = m.layer(x)
    return torch.add(x, y.sin(), alpha=2, out=y) * y


def reads_a_chunk_after_a_write(m, x):
    y = m.layer(x)
    first, _ = y.chunk(2)
    y += 1
    return first


def draws_noise(m, x):
    return x + torch.randn(8)


RECORDED = [
    sums_in_place, writes_into_slices, reads_a_view_before_and_after_a_write, writes_to_a_copy,
    changes_a_constant_between_uses, needs_decomposing, writes_to_its_input, writes_with_an_op_that_needs_decomposing,
    writes_through_out,
]  # fmt: skip
EXPORTED = [
    writes_through_a_transpose, writes_to_a_constant, reads_a_chunk_after_a_write, draws_noise,
]  # fmt: skip


def runner_of(mesh, function):
    module = Function(function, layer=torch.nn.Linear(8, 8))
    shard = functools.partial(mesh._shard, options=KernelOptions("default", None))
    return module, ModuleRunner(module, "auto", None, None, shard, RunnerOptions(records=True))


@pytest.mark.filterwarnings("ignore:the devices lack")
@pytest.mark.parametrize("function", RECORDED + EXPORTED)
@torch.no_grad()
def test_it_equals_eager(meshes, function):
    module, runner = runner_of(meshes(2), function)
    for seed in range(2):
        x = torch.randn(4, 8)
        ours, theirs = x.clone(), x.clone()
        torch.manual_seed(seed)
        found = runner.call((ours,), {})
        torch.manual_seed(seed)
        assert_alike((found, ours), (module(theirs), theirs))
    assert (record_module(module, *nesting.flatten(((x,), {}))) is not None) == (function in RECORDED)


def test_a_branch_on_data_is_refused_as_export_explains_it(meshes):
    _, runner = runner_of(meshes(1), lambda m, x: x if x.sum() > 0 else -x)
    with pytest.raises(mb.InputError, match="control flow that depends on a tensor's data"):
        runner.call((torch.ones(4, 8),), {})
