"""Runs a module under `torch.export`, and keeps what it did as a Capture."""

import contextlib
import re
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from meta_backend.compat import torch_export
from meta_backend.errors import InputError
from meta_backend.frontends.torch import nesting
from meta_backend.frontends.torch.capture import Call, Capture, Meta, Ref
from meta_backend.frontends.torch.rewriting import RESTATEMENTS, rewritten

Dimensions = Collection[tuple[int, int]]
"""Each is the position of an input, and one of its dimensions."""

# Exporting changes global state of PyTorch's, and the module itself for a moment.
_EXPORTING = threading.RLock()
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?: +(?!File )(.*))?')
_BY_STRIDES = ("aten.as_strided.default", "aten.as_strided_scatter.default", "aten.as_strided_copy.default")
_USE_THE_BACKEND = 'or use torch.compile(module, backend="meta_backend"), which leaves such lines to PyTorch'


class FlatModule(torch.nn.Module):
    """The module as a function from tensors to tensors."""

    def __init__(
        self, module: torch.nn.Module, arguments: nesting.Template, report: Callable[[nesting.Template], None]
    ) -> None:
        """`report` is given the result's template. Export would undo an assignment to an attribute."""
        super().__init__()
        self.module, self._arguments, self._report = module, arguments, report

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        args, kwargs = nesting.rebuild(self._arguments, tensors)
        containers = nesting.containers(args, kwargs)
        before = [nesting.flatten(nesting.contents(each)) for each in containers]
        result = self._call(args, kwargs)
        changes = {
            index: nesting.contents(each)
            for index, each in enumerate(containers)
            if _identity(*nesting.flatten(nesting.contents(each))) != _identity(*before[index])
        }
        template, leaves = nesting.flatten((result, changes), kept=containers)
        self._report(template)
        return tuple(leaves)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What is on the meta device appears to be on the CPU, or it could not meet the inputs."""
        state = (*self.module.named_parameters(), *self.module.named_buffers())
        if moved := {name: tensor.to(torch_export.HOST) for name, tensor in state if tensor.device.type == "meta"}:
            return torch.func.functional_call(self.module, moved, args, kwargs)
        return self.module(*args, **kwargs)


def _identity(template: nesting.Template, leaves: list[Any]) -> object:
    return template, list(map(id, leaves))


def capture_module(
    module: torch.nn.Module, arguments: nesting.Template, tensors: Sequence[torch.Tensor], varying: Dimensions = ()
) -> Capture:
    """The `varying` dimensions become symbols, as far as the module's code allows.

    Raises InputError if the module cannot be captured, or does not take these arguments.
    """
    devices = [each.device for each in tensors]
    state = (*module.parameters(), *module.buffers())
    if any(each.is_cuda for each in tensors) and any(each.is_cpu or each.is_meta for each in state):
        # The mesh has the weights, so the module need not be moved to the GPU to meet its inputs.
        with contextlib.suppress(InputError):
            return _capture_on(devices, module, arguments, tensors, varying)
        devices = [torch_export.HOST] * len(tensors)
    return _capture_on(devices, module, arguments, tensors, varying)


def _capture_on(
    devices: Sequence[torch.device], module: torch.nn.Module, arguments: nesting.Template,
    tensors: Sequence[torch.Tensor], varying: Dimensions,
) -> Capture:  # fmt: skip
    """As if the tensors were on those devices."""
    templates: list[nesting.Template] = []
    flat = FlatModule(module, arguments, templates.append)
    dims = tuple(
        {dim: torch.export.Dim.AUTO for index, dim in varying if index == position} for position in range(len(tensors))
    )
    # Weights that were made in inference mode can be looked into only there.
    in_inference = any(each.is_inference() for each in module.parameters())
    with _EXPORTING, torch.inference_mode(in_inference), torch.no_grad(), torch_export.export_settings():
        examples = tuple(torch.empty(x.shape, dtype=x.dtype, device=on) for x, on in zip(tensors, devices, strict=True))
        try:
            program = torch.export.export(flat, examples, dynamic_shapes=(dims,) if varying else None, strict=False)
            program = rewritten(program)
        except InputError:
            raise
        except Exception as error:
            raise _explained(error, module) from error
    return _captured(program, module, templates[-1], tuple(tuple(each.shape) for each in tensors))


def _explained(error: Exception, module: torch.nn.Module) -> InputError:
    frames = torch_export.users_frames(traceback.extract_tb(error.__traceback__))
    line = f"{frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    place, kind = f"\n  at {line}" if line else "", type(module).__name__
    if torch_export.is_about_data(error):
        advice = f"Write the choice with torch.where, {_USE_THE_BACKEND}"
        return InputError(f"{kind} has control flow that depends on a tensor's data. {advice}{place}")
    cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error).strip() else ''}"
    advice = f"Check that the module itself takes them, {_USE_THE_BACKEND}"
    return InputError(f"{kind} cannot be captured with these arguments ({cause}). {advice}{place}")


def _captured(program: Any, module: torch.nn.Module, template: nesting.Template, example: Any) -> Capture:
    nodes = {node.name: node for node in program.graph.nodes}
    inputs, state, constants = {}, {}, {}
    for spec in program.graph_signature.input_specs:
        ref = Ref(spec.arg.name)
        if spec.kind is InputKind.USER_INPUT:
            value = nodes[ref.name].meta["val"]
            inputs[ref] = Meta(torch_export.input_sizes(value), value.dtype)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            state[ref] = spec.target.removeprefix("module.")
        elif spec.kind is not InputKind.CONSTANT_TENSOR:
            raise InputError(f"the module has an object or a side effect that cannot be captured; {_USE_THE_BACKEND}")
        elif program.constants[spec.target].is_meta:
            raise InputError(
                f"the module reads {spec.target.removeprefix('module.')!r}, which is on the meta device but is neither "
                'a parameter nor a buffer; make it with device="cpu"'
            )
        else:
            constants[ref] = program.constants[spec.target].detach().cpu()

    outputs, overwritten = [], {}
    for spec, value in zip(program.graph_signature.output_specs, _plain(nodes["output"].args[0]), strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            outputs.append(value)
        elif spec.kind is OutputKind.USER_INPUT_MUTATION:
            overwritten[Ref(spec.target)] = value
        else:
            advice = "call its eval() first" if module.training else "pass what changes as an argument"
            name = spec.target.removeprefix("module.")
            raise InputError(f"a call changes the module's {name!r}, but a compiled module is for inference; {advice}")

    calls = [_call(node) for node in nodes.values() if node.op == "call_function"]
    calls = [call for call in calls if call.op not in RESTATEMENTS]
    symbols, conditions = torch_export.symbols_and_conditions([nodes[ref.name].meta["val"] for ref in inputs])
    return Capture(inputs, state, constants, calls, template, outputs, overwritten, example, symbols, conditions)


def _call(node: torch.fx.Node) -> Call:
    name, value = torch_export.op_name(node.target), node.meta.get("val")
    frame = _FRAME.search(node.meta.get("stack_trace") or "")
    line = "{}:{}: {}".format(*frame.groups("")) if frame else "an unknown line"
    if name.startswith("higher_order"):
        raise InputError(f"torch.{name.split('.')[1]} is not supported. Write a choice with torch.where\n  at {line}")
    if name in _BY_STRIDES and not torch_export.is_plainly_laid_out(node.args[0].meta["val"]):
        raise InputError(f"as_strided of a view is not supported; call clone() or contiguous() first\n  at {line}")
    tensors = [each for each in (value if isinstance(value, tuple | list) else [value]) if torch.is_tensor(each)]
    metas = tuple(Meta(torch_export.result_sizes(each), each.dtype) for each in tensors)
    return Call(Ref(node.name), name, _plain(torch_export.all_arguments(node)), metas, line)


def _plain(argument: Any) -> Any:
    if isinstance(argument, torch.fx.Node):
        return Ref(argument.name)
    if isinstance(argument, tuple | list):
        return [_plain(each) for each in argument]
    # Whatever the caller computes, it computes on its CPU.
    return torch_export.HOST if isinstance(argument, torch.device) else argument
