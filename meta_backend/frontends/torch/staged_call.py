"""One call of a module, as graphs for the devices with PyTorch's work before, between and after them."""

import enum
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from meta_backend.compat import torch_export
from meta_backend.errors import InputError
from meta_backend.frontends.torch.capture import Call, Capture, Ref, refs_in, substituted
from meta_backend.frontends.torch.gpu_tensors import Gpu, as_tensor
from meta_backend.ir.arrays import as_ids, as_numpy
from meta_backend.ir.deferred_array import DeferredArray
from meta_backend.ir.device_array import DeviceArray
from meta_backend.ir.graph import Graph

Result = np.ndarray | DeviceArray
Input = Result | DeferredArray
RunGraph = Callable[[int, dict[str, Input], dict[int, DeviceArray]], Sequence[Result]]
"""Runs the graph of the stage that has this number. It is offered places on a GPU for results, by their positions."""
# A timestep has fewer elements, and a table of positions more.
_TABLE_ELEMENTS = 64
_DEFERRED_ELEMENTS = 1 << 16


class Reason(enum.Enum):
    """Why the caller runs a call."""

    LACKING = "the table has no entry that takes it"
    FOLLOWING = "the sizes or numbers that it takes depend on data"
    WIDE = "it is part of some 64-bit arithmetic on the inputs"
    BOOKKEEPING = "it computes no tensor, as a check does not"


class HostCall(NamedTuple):
    """A call that PyTorch runs in the caller's process."""

    call: Call
    reason: Reason
    detail: str = ""
    """What is special about its arguments, such as "for integers"."""

    @property
    def label(self) -> str:
        return f"{self.call.op.removesuffix('.default')} {self.detail}".strip()


class Feed(NamedTuple):
    """Where an input of a graph comes from."""

    ref: Ref
    part: str
    """For a complex tensor, "real" or "imag"."""


@dataclass
class Stage:
    before: list[HostCall] = field(default_factory=list)
    graph: Graph = field(default_factory=Graph)
    feeds: dict[str, Feed] = field(default_factory=dict)
    results: dict[Ref, torch.dtype] = field(default_factory=dict)
    """The graph's outputs, in order. A complex one takes two."""


class SteadyWork(NamedTuple):
    """The part of a call that depends only on the inputs which many calls in a row share."""

    inputs: Mapping[int, Ref]
    """By their positions."""
    calls: Sequence[Call]
    feeds: Sequence[Mapping[str, Feed]]
    """For each stage, the inputs of its graph that follow from them."""


class Ahead(NamedTuple):
    """The results of SteadyWork, for one set of values."""

    values: Mapping[Ref, Any]
    """With copies of those inputs, and with the constants."""
    feeds: Mapping[Feed, np.ndarray]
    given: Mapping[int, torch.Tensor]
    """Copies of those inputs on their own devices, by their positions."""


@dataclass(frozen=True)
class StagedCall:
    capture: Capture
    stages: Sequence[Stage]
    constants: Mapping[Ref, Any]
    """What the caller's part needs beside the inputs."""
    narrowed: Call | None
    """The first call that the module makes in float64, and the devices in float32."""

    @property
    def host_calls(self) -> list[HostCall]:
        return [each for stage in self.stages for each in stage.before]

    @functools.cached_property
    def _read_by_caller(self) -> frozenset[Ref]:
        return frozenset(ref for each in self.host_calls for ref in refs_in(each.call.arguments))

    @functools.cached_property
    def starts_without_effects(self) -> bool:
        """Whether nothing that the user can see happens before the first graph has run, such as a random draw."""
        before = self.stages[0].before
        is_pure = all(each.reason in (Reason.WIDE, Reason.BOOKKEEPING) for each in before)
        return is_pure and not any(_is_random(each.call) for each in before)

    @functools.cached_property
    def draws_random_numbers(self) -> bool:
        return any(_is_random(each.call) for each in self.host_calls)

    def table_positions(self, inputs: Sequence[torch.Tensor]) -> list[int]:
        """Those of the float inputs from which the caller makes exact tables, such as RoPE's. They seldom change."""
        wide = [each.call for each in self.host_calls if each.reason is Reason.WIDE]
        read = {ref for call in wide for ref in refs_in(call.arguments)}
        return [
            position
            for position, (ref, tensor) in enumerate(zip(self.capture.inputs, inputs, strict=True))
            if ref in read and tensor.is_floating_point() and tensor.numel() >= _TABLE_ELEMENTS
        ]

    def steady_work(self, positions: Collection[int]) -> SteadyWork:
        """What the caller can do ahead, given only the inputs at those positions."""
        inputs = {position: ref for position, ref in enumerate(self.capture.inputs) if position in positions}
        known, calls = {*self.constants, *inputs.values()}, []
        for call, reason, _ in self.host_calls if inputs else ():
            if reason is Reason.WIDE and not _is_random(call) and known.issuperset(refs_in(call.arguments)):
                known.add(call.result)
                calls.append(call)
        feeds = [{name: feed for name, feed in stage.feeds.items() if feed.ref in known} for stage in self.stages]
        return SteadyWork(inputs, calls, feeds)

    def run_ahead(self, work: SteadyWork, inputs: Sequence[torch.Tensor]) -> Ahead:
        given = {position: inputs[position].detach().contiguous().clone() for position in work.inputs}
        values = {**self.constants, **{ref: given[position].cpu() for position, ref in work.inputs.items()}}
        for call in work.calls:
            values[call.result] = run_in_torch(call, values)
        feeds = {feed: _as_array(name, values, feed) for stage in work.feeds for name, feed in stage.items()}
        return Ahead(values, feeds, given)

    def run(self, inputs: Sequence[torch.Tensor], ahead: Ahead, run_graph: RunGraph, for_cuda: bool) -> list[Any]:
        """Returns the leaves of the result, on the device of the first input. It may change the inputs in place.

        With `for_cuda`, a tensor on the first input's GPU stays there unless the caller's part reads it, and large
        ones on the host are deferred. Without it, `run_graph` gets only NumPy arrays.
        """
        gpu = Gpu.of(inputs) if for_cuda else None
        given = dict(zip(self.capture.inputs, inputs, strict=True))
        values = dict(ahead.values)
        for ref in given.keys() - values.keys():
            stays = gpu and gpu.holds(given[ref]) and ref not in self._read_by_caller
            values[ref] = given[ref].detach() if stays else _on_host(given[ref])
        for number, stage in enumerate(self.stages):
            for call, _, _ in stage.before:
                if call.result not in ahead.values:
                    values[call.result] = run_in_torch(call, values)
            if stage.results:
                sources = {name: ahead.feeds.get(feed, feed) for name, feed in stage.feeds.items()}
                arrays = {name: _as_input(name, values, each, gpu, for_cuda) for name, each in sources.items()}
                results = map(as_tensor, run_graph(number, arrays, self._places(stage, gpu) if gpu else {}))
                for ref, dtype in stage.results.items():
                    result = next(results)
                    if dtype.is_complex:
                        result = torch.complex(result, next(results).to(result.device))
                    values[ref] = result.to(dtype)
        for ref, new in self.capture.overwritten.items():
            with torch.inference_mode(given[ref].is_inference()):  # the caller may have made it on another thread
                given[ref].copy_(values[new])

        def leaf(ref: Ref) -> Any:
            if ref in given or not isinstance(values[ref], torch.Tensor):
                return given.get(ref, values[ref])
            # The caller may change a result in place, which must not reach the next call's constants.
            is_shared = ref in self.constants or not any(ref in stage.results for stage in self.stages)
            return values[ref].to(inputs[0].device if inputs else torch_export.HOST, copy=is_shared)

        return substituted(self.capture.outputs, leaf)

    def _places(self, stage: Stage, gpu: Gpu) -> dict[int, DeviceArray]:
        refs = [ref for ref, dtype in stage.results.items() for _ in range(2 if dtype.is_complex else 1)]
        outputs = enumerate(zip(refs, stage.graph.outputs, strict=True))
        return {at: gpu.place_for(value) for at, (ref, value) in outputs if ref not in self._read_by_caller}


def _is_random(call: Call) -> bool:
    return torch_export.is_random(torch_export.find_op(call.op))


def _as_input(name: str, values: Mapping[Ref, Any], source: Feed | np.ndarray, gpu: Gpu | None, defers: bool) -> Input:
    """Integers are never left on the GPU, because their range is checked on the host."""
    if isinstance(source, np.ndarray):
        is_large = source.dtype == np.float32 and source.size >= _DEFERRED_ELEMENTS
        return _deferred(torch.from_numpy(source)) if defers and is_large else source
    tensor = values[source.ref]
    if defers and isinstance(tensor, torch.Tensor):
        tensor = getattr(tensor, source.part) if source.part else tensor
        if gpu and gpu.holds(tensor) and (tensor.is_floating_point() or tensor.dtype is torch.bool):
            return gpu.as_input(tensor)
        if tensor.is_floating_point() and tensor.numel() >= _DEFERRED_ELEMENTS:
            return _deferred(tensor)
    return _as_array(name, values, source)


def _deferred(tensor: torch.Tensor) -> DeferredArray:
    """torch converts and copies in one pass, on all of its threads."""
    return DeferredArray(tuple(tensor.shape), lambda array: torch.from_numpy(array).copy_(tensor.detach()))


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().contiguous()


def _as_array(name: str, values: Mapping[Ref, Any], feed: Feed) -> np.ndarray:
    tensor = values[feed.ref]
    array = as_numpy(getattr(tensor, feed.part) if feed.part else tensor, f"input {name!r}")
    return as_ids(array, f"input {name!r}") if array.dtype.kind in "iu" else array.astype(np.float32, copy=False)


def run_in_torch(call: Call, values: Mapping[Ref, Any]) -> Any:
    # A tensor from the devices has other strides than in the capture, so a view of it may need a copy.
    op = torch.ops.aten.reshape.default if call.op == "aten.view.default" else torch_export.find_op(call.op)
    try:
        return torch_export.call_op(op, substituted(call.arguments, values.__getitem__))
    except (RuntimeError, IndexError) as error:
        raise InputError(f"{call.op} has failed in PyTorch: {error}\n  at {call.line}") from error
