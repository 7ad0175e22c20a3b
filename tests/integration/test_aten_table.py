"""Every entry of the importer's table, on PyTorch's own OpInfo samples, under random splits.

Each sample runs eagerly while its ATen calls are recorded, and each call is then imported by itself. A seeded choice of
them runs by default. OPINFO_SAMPLES=0 runs them all.
"""

import itertools
import operator
import os
import random
import re
from collections import Counter, defaultdict

import pytest
import torch
from support import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

import meta_backend as mb
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.compat import torch_export
from meta_backend.frontends.torch.aten import TABLE
from meta_backend.frontends.torch.aten.complex_numbers import COMPLEX_TABLE
from meta_backend.frontends.torch.aten.table import full_name
from meta_backend.frontends.torch.capture import Call, Capture, Meta, Ref, Sizes
from meta_backend.frontends.torch.importer import import_capture
from meta_backend.frontends.torch.module_state import ModuleState
from meta_backend.frontends.torch.staged_call import Reason

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", 8)) or None
OPS = sorted({*TABLE, *COMPLEX_TABLE})
# What an entry may leave to PyTorch. The manual lists these.
LIMITS = re.compile(
    "for integers|for complex numbers|in training|with (dropout|a dilation|a mask|a negative size|accumulate=True)"
    "|at positions that depend on data|eps must be zero or more"
)
# OpInfo calls these by other names, or reaches them only through a function that is named here.
THROUGH = (
    "__getitem__ __and__ __rpow__ __rmod__ __rsub__ to float int bool nn.functional.pad nn.functional.interpolate "
    "nn.functional.dropout2d nn.functional.instance_norm _upsample_bilinear2d_aa linalg.vector_norm conj all"
)


def same(*arguments):
    return arguments


def as_scalar(x, y, *rest):
    return (x, y.flatten()[0].item(), *rest) if torch.is_tensor(y) and y.numel() else (x, y, *rest)


# An overload that eager PyTorch never dispatches to takes the samples of its twin, with their arguments adapted.
TWINS = {
    **{f"{name}.Scalar": (f"{name}.Tensor", as_scalar) for name in ("add", "sub", "mul", "div", "rsub")},
    **{f"{name}.Scalar": (f"{name}.Tensor", as_scalar) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **{f"{name}.Scalar": (f"{name}.Tensor", as_scalar) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "fmod.Scalar": ("fmod.Tensor", as_scalar),
    "remainder.Scalar": ("remainder.Tensor", as_scalar),
    "div.Scalar_mode": ("div.Tensor_mode", as_scalar),
    "clamp.default": ("clamp.Tensor", lambda x, *bounds: [x, *(as_scalar(x, each)[1] for each in bounds)]),
    "pow.Scalar": ("pow.Tensor_Tensor", lambda x, y: as_scalar(y, x)[::-1]),
    "remainder.Scalar_Tensor": ("remainder.Tensor", lambda x, y: as_scalar(y, x)[::-1]),
    "contiguous.default": ("clone.default", lambda x, _: [x, torch.contiguous_format]),
    "to.device": ("clone.default", lambda x, _: [x, torch.device("cpu"), torch.int32, False, False, None]),
    "to.dtype_layout": ("clone.default", lambda x, _: [x, torch.float16, *[None] * 3, False, False, None]),
    "__and__.Tensor": ("bitwise_and.Tensor", same),
    "__or__.Tensor": ("bitwise_or.Tensor", same),
    "_unsafe_index.Tensor": ("index.Tensor", same),
    "alias.default": ("clone.default", lambda x, _: [x]),
    "detach.default": ("clone.default", lambda x, _: [x]),
    "lift_fresh_copy.default": ("clone.default", lambda x, _: [x]),
    "type_as.default": ("clone.default", lambda x, _: [x, torch.zeros(())]),
    "copy.default": ("expand_as.default", lambda x, like: [like, x, False]),
    "fill.Tensor": ("expand_as.default", lambda x, like: [like, x.sum()]),
    "_upsample_bicubic2d_aa.vec": ("upsample_bicubic2d.vec", same),
    "_upsample_bilinear2d_aa.vec": ("upsample_bilinear2d.vec", same),
    "_native_batch_norm_legit_no_training.default": ("batch_norm.default", lambda *a: [*a[:5], *a[6:8]]),
    "_native_batch_norm_legit.no_stats": ("batch_norm.default", lambda *a: [*a[:3], True, *a[6:8]]),
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if str(op) in OPS:
            rest = op._schema.arguments[len(args) :]
            arguments = [*args, *((kwargs or {}).get(each.name, each.default_value) for each in rest)]
            self.calls[str(op)].append(arguments)
        return op(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def calls():
    """For each op, the arguments of its calls."""
    from torch.testing._internal.common_methods_invocations import op_db

    names = {op.split(".")[1] for op in OPS}
    infos = [each for each in op_db if each.name.rpartition(".")[2] in names or each.name in THROUGH.split()]
    recorder, dtypes = Recorder(), (torch.float32, torch.int64, torch.bool, torch.complex64)
    for info, dtype in itertools.product(infos, dtypes):
        if dtype in info.supported_dtypes("cpu") and not info.name.startswith(("masked.", "special.")):
            torch.default_generator.manual_seed(0)
            # `sample_inputs` wraps this function, and spends minutes reseeding and inspecting the stack.
            samples = list(info.sample_inputs_func(info, "cpu", dtype, requires_grad=False))
            for sample in random.Random(0).sample(samples, min(3 * (SAMPLES or len(samples)), len(samples))):
                # A composite op is dispatched whole in inference mode, and otherwise as its parts.
                for mode in (torch.inference_mode, torch.no_grad):
                    with mode(), recorder:
                        info.op(sample.input, *sample.args, **sample.kwargs)
    for name, (twin, adapt) in TWINS.items():
        recorder.calls[f"aten.{name}"] += [list(adapt(*arguments)) for arguments in recorder.calls[f"aten.{twin}"]]
    return recorder.calls


def tensors_in(nest):
    return [each for each in torch.utils._pytree.tree_leaves(nest) if torch.is_tensor(each)]


def random_split(rng, shape, devices):
    if not shape or rng.random() < 0.2:
        return mb.MIRRORED
    dim = rng.randrange(len(shape))
    if rng.random() < 0.5 or len(shape) - dim > 4:
        return mb.split(dim)
    cuts = [0, *sorted(rng.randint(0, shape[dim]) for _ in range(devices - 1)), shape[dim]]
    return mb.SplitState(axis=len(shape) - 1 - dim, ne=[stop - start for start, stop in itertools.pairwise(cuts)])


def on_mesh(mesh, name, arguments, expected, rng):
    """The results, and the caller's calls. Each tensor but the first may be a weight or a constant."""
    module, inputs, parameters, constants = torch.nn.Module(), {}, {}, {}

    def leaf(argument):
        if isinstance(argument, list | tuple):
            return list(map(leaf, argument))
        if not torch.is_tensor(argument):
            return argument
        ref = Ref(f"t{len(inputs) + len(parameters) + len(constants)}")
        if not inputs or rng.random() < 0.5:
            inputs[ref] = argument
        elif argument.dtype is torch.float32 and rng.random() < 0.7:
            module.register_parameter(ref.name, torch.nn.Parameter(argument.clone()))
            parameters[ref] = argument
        else:
            constants[ref] = argument
        return ref

    metas = [Meta(tuple(each.shape), each.dtype) for each in tensors_in(expected)]
    program = [Call(Ref("result"), name, leaf(arguments), tuple(metas), "")]
    for index, meta in enumerate([] if torch.is_tensor(expected) else metas):
        program.append(
            Call(Ref(f"r{index}"), torch_export.op_name(operator.getitem), [Ref("result"), index], (meta,), "")
        )
    types = {ref: Meta(tuple(each.shape), each.dtype) for ref, each in inputs.items()}
    outputs = [call.result for call in program[1:] or program]
    capture = Capture(types, {ref: ref.name for ref in parameters}, constants, program, None, outputs, {}, (), {}, [])

    shapes = {ref.name: tuple(each.shape) for ref, each in (*inputs.items(), *parameters.items())}

    def policy(info, devices):
        return random_split(rng, shapes[info.name.partition(".")[0]], devices)

    weights = ModuleState(module, None)
    model = mesh._shard(weights.weights, [], policy, KernelOptions("exact", None))
    staged = import_capture(capture, Sizes({}), weights, model.types, [ref.name for ref in inputs])

    def run_graph(stage, arrays, places):
        return model.run(model.compiled(stage, lambda: (staged.stages[stage].graph, None)), arrays)

    arguments = list(inputs.values())
    ahead = staged.run_ahead(staged.steady_work(()), arguments)
    return staged.run(arguments, ahead, run_graph, for_cuda=False), staged.host_calls


def is_usable(name, arguments):
    """Not those that a capture never holds, that devices refuse, or whose results PyTorch leaves undefined."""
    tensors = tensors_in(arguments)
    if name == "aten.as_strided.default" and not torch_export.is_plainly_laid_out(tensors[0]):
        return False
    wide = {torch.float64, torch.complex128}
    if not tensors or any(each.dtype in wide or each.layout is not torch.strided for each in tensors):
        return False
    return all(torch.equal(each, each.int().long()) for each in tensors if each.dtype is torch.int64)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPS)
def test_an_entry_equals_pytorch(name, calls, meshes):
    rng, op, ran = random.Random(name), torch_export.find_op(name), Counter()
    usable = [arguments for arguments in calls[name] if is_usable(name, arguments)]
    for arguments in rng.sample(usable, len(usable)):
        try:
            with torch.no_grad():
                expected = torch_export.call_op(
                    op, torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
                )
        except (RuntimeError, IndexError):  # a twin's sample that this overload does not take
            continue
        found, host_calls = on_mesh(meshes(rng.choice([2, 3])), name, arguments, expected, rng)
        if lacks := [each.label for each in host_calls if each.reason is Reason.LACKING]:
            assert LIMITS.search(lacks[0]), (lacks, arguments)
            continue
        ran[any(each.numel() for each in tensors_in(expected)) and not host_calls] += 1
        for ours, theirs in zip(found, tensors_in(expected), strict=True):
            largest = (
                theirs.abs().nan_to_num(0, 0, 0).max().item() if theirs.numel() and theirs.dtype != torch.bool else 0
            )
            exact = not (theirs.is_floating_point() or theirs.is_complex())
            tolerances = {} if exact else {"rtol": 1e-4, "atol": 1e-5 * min(max(largest, 1), 100)}
            torch.testing.assert_close(
                ours, theirs, equal_nan=True, msg=lambda text, given=arguments: f"{text}\n{given}", **tolerances
            )
        if ran[True] == SAMPLES:
            break
    assert ran[True], "no sample has run on the devices"


def test_the_manual_counts_the_core_ops_that_run_on_the_devices():
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if "aten::" in name]
    core = {name for name in map(full_name, names) if torch.Tag.core in torch_export.find_op(name).tags}
    claim = f"{len(core & set(OPS))} of core ATen's {len(core)}"
    assert claim in (ROOT / "docs/pytorch.md").read_text(), sorted(core - set(OPS))
