"""Turns a capture into our graphs, for inputs of given shapes.

Each call of the capture ends up in one of three places:

- If it depends on no input and no weight, PyTorch computes it now, and its result is a constant.
- If the table has an entry that takes its arguments, it becomes nodes of a graph.
- Otherwise PyTorch runs it in the caller's process, and what uses its result starts the next graph.
"""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from meta_backend import ops
from meta_backend.compat import torch_export
from meta_backend.errors import InputError
from meta_backend.frontends.torch.aten import TABLE
from meta_backend.frontends.torch.aten.complex_numbers import COMPLEX_TABLE, Complex, translate_complex
from meta_backend.frontends.torch.aten.layout import CASTS
from meta_backend.frontends.torch.aten.table import READS_SHAPE, Known, Site, Unsupported, full_name
from meta_backend.frontends.torch.capture import Call, Capture, Meta, Ref, Sizes, refs_in, substituted
from meta_backend.frontends.torch.module_state import ModuleState
from meta_backend.frontends.torch.staged_call import Feed, HostCall, Reason, Stage, StagedCall, run_in_torch
from meta_backend.ir.dtypes import BOOL, F32, I32, DType, Shape, TensorType
from meta_backend.ir.graph import Graph, Value
from meta_backend.ir.passes import optimize
from meta_backend.ir.tensor import Tensor, value_of
from meta_backend.ir.tracing import TracedWeights

_GETITEM = torch_export.op_name(operator.getitem)
_CASTS = frozenset(map(full_name, CASTS.split()))
_WIDE = (torch.float64, torch.complex128)
_HALVES = (torch.float16, torch.bfloat16)
# An id times more than this may not fit the devices' 32 bits, as in a hash.
_MOST_INTEGER_FACTOR = 1 << 12
# A larger constant is sent without its repeats.
_PLAIN_CONSTANT_ELEMENTS = 1 << 14


def import_capture(
    capture: Capture, sizes: Sizes, state: ModuleState, types: Mapping[str, TensorType], names: list[str]
) -> StagedCall:
    """`types` are those in which the weights are stored, and `names` those of the inputs."""
    return _Importer(capture, sizes, state, types, names).run()


def _our_type(dtype: torch.dtype) -> DType:
    return BOOL if dtype is torch.bool else F32 if dtype.is_floating_point or dtype.is_complex else I32


class _Importer:
    def __init__(
        self, capture: Capture, sizes: Sizes, state: ModuleState, types: Mapping[str, TensorType], names: list[str]
    ) -> None:
        self._capture, self._sizes, self._state, self._types = capture, sizes, state, types
        self._calls = {call.result: call for call in capture.calls}
        self._names = dict(zip(capture.inputs, names, strict=True))
        self._metas: dict[Ref, tuple[Meta, ...]] = {ref: (meta,) for ref, meta in capture.inputs.items()}
        self._metas |= {ref: (state.meta(name),) for ref, name in capture.state.items()}
        self._metas |= {call.result: call.metas for call in capture.calls}

        self._weights = {ref: state.canonical[name] for ref, name in capture.state.items() if state.is_weight(name)}
        self._known: dict[Ref, Any] = dict(capture.constants)
        self._known |= {ref: state.value(name) for ref, name in capture.state.items() if ref not in self._weights}
        self._learned = {ref for ref, name in self._weights.items() if name in state.parameters}
        """The values that depend on a parameter."""
        self._wide_integers: set[Ref] = set()
        self._in_caller = dict.fromkeys(capture.inputs, 0)
        """The values that the caller has during a call, each with the number of graphs that run before that."""
        self._on_devices: dict[Ref, tuple[int, Any]] = {}
        """The results of translated calls, each after the number of its stage."""
        self._stages = [Stage()]
        self._host_calls: list[tuple[int, HostCall]] = []
        self._host_constants: dict[Ref, Any] = {}
        self._last_random = 0
        self._narrowed: Call | None = None
        self._open_graph()

    def run(self) -> StagedCall:
        for call in self._capture.calls:
            self._place(call)
        for ref in refs_in([*self._capture.outputs, *self._capture.overwritten.values()]):
            self._bring_to_caller(ref)
        stages = [*self._stages, Stage()]
        for ready, host_call in self._host_calls:
            stages[ready].before.append(host_call)
        for stage in stages:
            stage.graph = optimize(stage.graph)
        return StagedCall(self._capture, stages, self._host_constants, self._narrowed)

    def _place(self, call: Call) -> None:
        op, operands = torch_export.find_op(call.op), list(refs_in(call.arguments))
        if call.op in READS_SHAPE and (shape := self._shape(operands[0])) is not None:
            stand_in = Ref(f"the shape of {operands[0].name}")
            self._known[stand_in] = torch.empty(shape, dtype=self._metas[operands[0]][0].dtype)
            call, operands[0] = call._replace(arguments=[stand_in, *call.arguments[1:]]), stand_in
        if not self._learned.isdisjoint(operands):
            self._learned.add(call.result)

        # Another library's op may have effects that we cannot know of.
        is_pure = (call.op.startswith("aten.") or ":" in call.op) and not torch_export.is_random(op)
        if is_pure and all(ref in self._known for ref in operands):
            self._known[call.result] = run_in_torch(call, self._known)
        elif self._only_moves_a_weight(call, operands):
            self._weights[call.result] = self._weights[operands[0]]
        elif len(call.metas) == 1 and call.op in TABLE and 0 in (shape := self._shape(call.result) or ()):
            self._known[call.result] = torch.empty(shape, dtype=call.metas[0].dtype)
        elif call.op == _GETITEM and operands[0] in self._on_devices:
            stage, results = self._on_devices[operands[0]]
            self._on_devices[call.result] = stage, results[call.arguments[1]]
        elif call.op == _GETITEM or not (call.metas or call.op == "aten._local_scalar_dense.default"):
            self._run_in_caller(HostCall(call, Reason.BOOKKEEPING))
        elif any(ref not in self._known and self._shape(ref) is None for ref in operands):
            self._run_in_caller(HostCall(call, Reason.FOLLOWING))
        elif self._needs_64_bits(call, operands):
            self._prepare_in_caller(call.result)
        else:
            try:
                self._translate(call, operands)
            except Unsupported as refusal:
                self._run_in_caller(HostCall(call, Reason.LACKING, str(refusal)))
            except InputError as refusal:
                self._run_in_caller(HostCall(call, Reason.LACKING, f"({refusal})"))

    def _only_moves_a_weight(self, call: Call, operands: list[Ref]) -> bool:
        """Whether the call only changes a weight's device, as export does for a module on the meta device.

        Its result must stay a weight. As a value of the first graph, it would reach later ones through the caller.
        """
        if call.op not in _CASTS or len(operands) != 1 or operands[0] not in self._weights:
            return False
        return call.metas[0].dtype == self._metas[operands[0]][0].dtype

    def _shape(self, ref: Ref) -> Shape | None:
        if ref in self._known:
            return tuple(self._known[ref].shape)
        shape = self._metas[ref][0].shape if self._metas[ref] else None
        return None if shape is None else self._sizes.of(shape)

    # The caller's side.

    def _needs_64_bits(self, call: Call, operands: list[Ref]) -> bool:
        """Whether it is wide arithmetic that no parameter takes part in, such as a table of positions."""
        tensors = [ref for ref in operands if ref not in self._known and self._metas[ref]]
        is_wide = any(meta.dtype in _WIDE for meta in call.metas)
        if call.result in self._learned:
            self._narrowed = self._narrowed or (call if is_wide else None)
            return False
        is_long = call.metas and call.metas[0].dtype is torch.int64
        if is_long and (self._has_large_factor(call) or not self._wide_integers.isdisjoint(tensors)):
            self._wide_integers.add(call.result)
            return True
        is_narrowing = any(self._metas[ref][0].dtype in _WIDE or ref in self._wide_integers for ref in tensors)
        return is_wide or is_narrowing

    def _has_large_factor(self, call: Call) -> bool:
        operands = substituted(call.arguments, self._known.get) if call.op == "aten.mul.Tensor" else []
        factors = [torch.as_tensor(each).long() for each in operands if each is not None]
        return any((each.abs() > _MOST_INTEGER_FACTOR).any() for each in factors)

    def _prepare_in_caller(self, ref: Ref) -> None:
        """Compute a value in the caller, with all that it comes from. That spares a graph that only feeds it."""
        pending, needed = [ref], set()
        while pending:
            each = pending.pop()
            if each in self._calls and each not in needed and each not in self._in_caller and each not in self._known:
                needed.add(each)
                pending += refs_in(self._calls[each].arguments)
        for call in self._capture.calls if len(needed) > 1 else [self._calls[ref]]:
            if call.result in needed:
                self._run_in_caller(HostCall(call, Reason.WIDE))

    def _run_in_caller(self, host_call: HostCall) -> None:
        call = host_call.call
        ready = max(map(self._bring_to_caller, refs_in(call.arguments)), default=0)
        if torch_export.is_random(torch_export.find_op(call.op)):  # they draw their numbers in the module's order
            ready = self._last_random = max(ready, self._last_random)
        self._in_caller[call.result] = ready
        self._host_calls.append((ready, host_call))

    def _bring_to_caller(self, ref: Ref) -> int:
        """Returns how many graphs must run first."""
        if ref in self._known or ref in self._weights:
            self._host_constants[ref] = (
                self._known[ref] if ref in self._known else self._state.value(self._weights[ref])
            )
            return 0
        if ref not in self._in_caller:
            number, result = self._on_devices[ref]
            parts = [result.real, result.imag] if isinstance(result, Complex) else [result]
            self._stages[number].graph.outputs += map(value_of, parts)
            self._stages[number].results[ref] = self._metas[ref][0].dtype
            self._in_caller[ref] = number + 1
        return self._in_caller[ref]

    # The devices' side.

    def _open_graph(self) -> None:
        self._graph: Graph = self._stages[-1].graph
        self._traced_weights = TracedWeights(self._graph, self._types, {})
        self._operands: dict[Ref, Any] = {}
        """The constants and inputs that this graph has so far."""

    def _translate(self, call: Call, operands: list[Ref]) -> None:
        tensors = [ref for ref in operands if ref not in self._known]
        if self._shape(call.result) is None:
            raise Unsupported("with a mask" if call.op in TABLE else "")
        dtypes = [meta.dtype for ref in (call.result, *operands) for meta in self._metas.get(ref, ())]
        is_complex = any(dtype.is_complex for dtype in dtypes)
        if call.op not in TABLE and call.op not in COMPLEX_TABLE:
            raise Unsupported
        if any(self._in_caller.get(ref, 0) >= len(self._stages) and ref not in self._on_devices for ref in tensors):
            self._stages.append(Stage())
            self._open_graph()

        site = Site(torch_export.find_op(call.op), self._shape(call.result) or (), call.metas[0].dtype)
        arguments = substituted(call.arguments, self._operand)
        result = (
            translate_complex(call.op, site, arguments) if is_complex else TABLE[call.op].translate(site, *arguments)
        )
        if call.op in _CASTS and site.dtype in _HALVES and site.dtype not in self._state.dtypes and not is_complex:
            # A 16-bit module computes in float32 here. In any other, such a cast is meant to round.
            result = result if value_of(result).role else result.astype(site.dtype)
        is_several = isinstance(result, tuple | list)
        checked = [
            self._as_inferred(*pair) for pair in zip(result if is_several else [result], call.metas, strict=True)
        ]
        self._on_devices[call.result] = len(self._stages) - 1, checked if is_several else checked[0]

    def _as_inferred(self, result: Any, meta: Meta) -> Any:
        if isinstance(result, Complex):
            return Complex(self._as_inferred(result.real, meta), self._as_inferred(result.imag, meta))
        shape = self._sizes.of(meta.shape or ())
        assert result.shape == shape, f"a translation has given the shape {result.shape} and not {shape}"
        result = ops.astype(result, {BOOL: "bool", F32: "float32", I32: "int32"}[_our_type(meta.dtype)])
        if _our_type(meta.dtype) is I32 and meta.dtype.itemsize < 4:
            limits = torch.iinfo(meta.dtype)
            result = (result - limits.min) % (1 << limits.bits) + limits.min
        return result

    def _operand(self, ref: Ref) -> Any:
        if ref in self._on_devices and self._on_devices[ref][0] == len(self._stages) - 1:
            return self._on_devices[ref][1]
        if ref in self._weights:
            return self._traced_weights[self._weights[ref]]
        if ref not in self._operands:
            self._operands[ref] = self._constant(self._known[ref]) if ref in self._known else self._input(ref)
        return self._operands[ref]

    def _input(self, ref: Ref) -> Any:
        self._bring_to_caller(ref)
        dtype, name = self._metas[ref][0].dtype, self._names.get(ref, f"({ref.name})")
        parts = []
        for part in ("real", "imag") if dtype.is_complex else ("",):
            value = Value(self._shape(ref) or (), _our_type(dtype), f"{name}.{part}" if part else name)
            self._graph.inputs[value.name] = value
            self._stages[-1].feeds[value.name] = Feed(ref, part)
            parts.append(Tensor(self._graph, value))
        return Complex(*parts) if dtype.is_complex else parts[0]

    def _constant(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_complex():
            return Complex(self._constant(value.real), self._constant(value.imag))
        data = compact = (value.float() if value.is_floating_point() else value).numpy(force=True)
        for dim in range(data.ndim if data.size > _PLAIN_CONSTANT_ELEMENTS else 0):
            if (compact == (first := compact.take([0], dim))).all():
                compact = first
        anchor = Tensor(self._graph, Value((), F32))
        known = Known(self._graph, value_of(ops.broadcast_to(ops.asarray(compact, anchor), data.shape)))
        known.data = data.astype(np.int64) if data.dtype.kind in "iu" else data
        return known
