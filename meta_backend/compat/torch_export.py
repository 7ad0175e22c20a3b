"""Every private name of PyTorch's that the importer needs. Importing this imports torch."""

import contextlib
import functools
import importlib
import io
import linecache
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._export.passes import replace_autocast_with_hop_pass, replace_set_grad_with_hop_pass
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental import symbolic_shapes

from meta_backend.compat.patching import patched

HOST = torch.device("cpu")
LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
"""The folders of PyTorch and of this package. A line in any other is the user's."""
_LAYERS = str(Path(torch.nn.modules.__file__).parent)
_EXPORT = str(Path(torch.export.__file__).parent)
_WRAP_AUTOCAST = replace_autocast_with_hop_pass.replace_autocast_with_hop_pass
_NOISY_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
)


def is_overload(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def op_name(target: Any) -> str:
    """A name from which `find_op` gets the target of a graph's node again."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if is_overload(target) else f"{target.__module__}:{target.__name__}"


@functools.cache
def find_op(name: str) -> Any:
    module, is_python, function = name.partition(":")
    if is_python:
        return getattr(importlib.import_module(module), function)
    return functools.reduce(getattr, name.split("."), torch.ops)


def all_arguments(node: torch.fx.Node) -> list[Any]:
    """In the order of the op's schema, with the defaults filled in."""
    return in_schema_order(node.target, node.args, node.kwargs) if is_overload(node.target) else list(node.args)


def in_schema_order(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(each.name, _default(each)) for each in op._schema.arguments[len(args) :])]


def _default(argument: Any) -> Any:
    """A schema gives a dtype or a memory format as its number, which the op takes too."""
    return argument.default_value if argument.has_default_value() else None


def call_op(op: Any, arguments: Sequence[Any]) -> Any:
    """Run an op on arguments in the form of `all_arguments`."""
    if not is_overload(op):
        return op(*arguments)
    pairs = list(zip(op._schema.arguments, arguments, strict=True))
    named = {formal.name: value for formal, value in pairs if formal.kwarg_only}
    return op(*(value for formal, value in pairs if not formal.kwarg_only), **named)


def writes_in_place(target: Any) -> bool:
    return is_overload(target) and target._schema.is_mutable


def makes_new_tensor(target: Any) -> bool:
    """Whether an op's result never shares memory with an operand. A composite op's schema may not tell."""
    if not is_overload(target) or "unsafe" in target._opname:
        return False
    is_composite = target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    is_a_layer = target._opname in ("linear", "matmul", "conv1d", "conv2d", "conv3d") or "norm" in target._opname
    return target.namespace == "aten" and not target._schema.returns[0].alias_info and (is_a_layer or not is_composite)


def autocast_types() -> tuple[torch.dtype | None, ...]:
    """The type that autocast now gives on each kind of torch's devices, or None where it is off."""
    kinds = ("cpu", "cuda")
    return tuple(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in kinds)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def decompositions(keeping: Collection[str]) -> Any:
    """PyTorch's decompositions into core ATen, without those of the ops that are named."""
    table = torch.export.default_decompositions()
    for name in keeping:
        if find_op(name) in table:
            del table[find_op(name)]
    return table


def decomposed(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of an op from simpler ones, or NotImplemented."""
    if rule := _core_decompositions().get(op):
        return rule(*args, **kwargs)
    if body := _python_body(op):
        return body(*args, **kwargs)
    return op.decompose(*args, **kwargs)


def _python_body(op: Any) -> Any:
    """The function that a custom op runs on a CPU, which may be plain PyTorch. Any other op gives None."""
    custom = torch._library.custom_ops.OPDEFS.get(op.name())
    if custom is None:
        return None
    return custom._backend_fns.get("cpu") or custom._backend_fns.get(None)


@functools.cache
def _core_decompositions() -> Mapping[Any, Any]:
    return torch._decomp._core_aten_decompositions_post_autograd()


def users_line() -> str:
    """The innermost line of this thread's stack that is neither PyTorch's nor ours."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((*LIBRARIES, "<", contextlib.__file__)):
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    file = frame.f_code.co_filename
    return f"{file}:{frame.f_lineno}: {linecache.getline(file, frame.f_lineno).strip()}"


@contextlib.contextmanager
def export_settings() -> Iterator[None]:
    """Each node records the user's innermost line, and not only those of functions called `forward`.

    Regions under `no_grad` stay in line, since nothing here has gradients. So do those of `autocast`, if it is off.
    """
    with (
        patched(torch.fx.proxy.TracerBase, "_filter_traceback_frames", _innermost_users_frame),
        patched(replace_set_grad_with_hop_pass, "replace_set_grad_with_hop_pass", _without_grad_regions),
        patched(replace_autocast_with_hop_pass, "replace_autocast_with_hop_pass", _without_idle_autocast),
        # It reads a mask's data only to choose a kernel, and the mask itself gives the same result.
        patched(torch.nn.modules.transformer, "_detect_is_causal_mask", lambda mask, told=None, size=None: bool(told)),
        _quietly(),
    ):
        yield


def _innermost_users_frame(tracer: object, frames: traceback.StackSummary) -> traceback.StackSummary:
    return traceback.StackSummary.from_list(users_frames(frames)[-1:])


def users_frames(frames: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Those within the module that are outside PyTorch and this package, or else those of PyTorch's own layers."""
    start = max((at for at, frame in enumerate(frames) if frame.filename.startswith(_EXPORT)), default=0)
    inside = [frame for frame in frames[start:] if not frame.filename.startswith(("<", contextlib.__file__))]
    layers = [each for each in inside if each.filename.startswith(_LAYERS) and not each.name.endswith("call_impl")]
    return [frame for frame in inside if not frame.filename.startswith(LIBRARIES)] or layers


def _without_grad_regions(module: Any, signature: Any) -> tuple[Any, Any]:
    for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        module.graph.erase_node(node)
    return module, signature


def _without_idle_autocast(module: Any, signature: Any) -> tuple[Any, Any]:
    entries = module.graph.find_nodes(op="call_function", target=torch.amp._enter_autocast)
    if any(autocast_types()) or any(each.args[2] for each in entries):
        return _WRAP_AUTOCAST(module, signature)
    for node in (*module.graph.find_nodes(op="call_function", target=torch.amp._exit_autocast), *entries):
        module.graph.erase_node(node)
    return module, signature


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failed export logs its traceback and prints its graph, and a good one warns of PyTorch's own code."""
    loggers = [logging.getLogger(name) for name in _NOISY_LOGGERS]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings(), contextlib.redirect_stderr(printed := io.StringIO()):
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        try:
            for logger in loggers:
                logger.setLevel(logging.CRITICAL)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
    print(printed.getvalue(), end="", file=sys.stderr)  # the module's own warnings


def is_about_data(error: Exception) -> bool:
    kinds = (symbolic_shapes.GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)
    return isinstance(error, kinds)


def is_plainly_laid_out(fake: torch.Tensor) -> bool:
    """Whether its elements lie in order from the start of its storage, and fill that."""
    nbytes = fake.numel() * fake.element_size()
    fills_storage = symbolic_shapes.statically_known_true(fake.untyped_storage().nbytes() == nbytes)
    return fills_storage and torch._prims_common.is_contiguous_or_false(fake)


def input_sizes(fake: torch.Tensor) -> tuple[Any, ...]:
    """Each varying size as its own symbol, even if export has since found it equal to another."""
    return tuple(size if isinstance(size, int) else size.node._expr for size in fake.shape)


def result_sizes(fake: torch.Tensor) -> tuple[Any, ...] | None:
    """None if a size depends on data."""
    sizes = tuple(size if isinstance(size, int) else size.node.expr for size in fake.shape)
    is_static = all(isinstance(size, int) for size in sizes)
    return sizes if is_static or not symbolic_shapes.free_unbacked_symbols(fake.shape) else None


def symbols_and_conditions(inputs: Sequence[torch.Tensor]) -> tuple[dict[Any, int], list[Any]]:
    """The symbols of the inputs' sizes with their values in the example, and all that export has assumed of them."""
    nodes = [size.node for fake in inputs for size in fake.shape if not isinstance(size, int)]
    if not nodes:
        return {}, []
    environment = nodes[0].shape_env
    conditions = [guard.expr for guard in environment.guards]
    conditions += [check.expr for check in environment.deferred_runtime_asserts.get(None, ())]
    for node in nodes:
        conditions.append(sympy.Eq(node._expr, node.expr, evaluate=False))
        if bounds := environment.var_to_range.get(node._expr):
            conditions += [sympy.Ge(node._expr, bounds.lower), sympy.Le(node._expr, min(bounds.upper, 2**63))]
    return {node._expr: int(node.hint) for node in nodes}, conditions


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place. A tensor that was made in inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_dropout(name: str) -> bool:
    """Whether it is one of the ops that a dropout in training is decomposed into."""
    return "dropout" in name or "bernoulli" in name


def state_names(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> dict[int, str]:
    """For the arguments of a graph of Dynamo's that are parameters or buffers, their names in the module."""
    names: dict[int, str] = {}
    placeholders = graph.graph.find_nodes(op="placeholder")
    for at, (node, example) in enumerate(zip(placeholders, example_inputs, strict=True)):
        source = getattr(node.meta.get("grapharg"), "source", None)
        path = source.name if source is not None else ""
        if isinstance(example, torch.Tensor) and ("._parameters[" in path or "._buffers[" in path):
            name = ".".join(re.findall(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", path))
            names[at] = node.name if name in names.values() else name
    return names
