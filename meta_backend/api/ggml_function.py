"""A graph that was built with ggml-python, compiled for a mesh."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping

import numpy as np

from meta_backend.api.function import as_input
from meta_backend.api.handle import ModelHandle
from meta_backend.errors import InputError
from meta_backend.frontends.ggml.ggml_graph import GgmlTensor, address_of, overwrite, own_bytes
from meta_backend.frontends.ggml.ggml_program import GgmlProgram, type_of
from meta_backend.io.tensors.converted_tensor import read_floats
from meta_backend.io.tensors.lazy_tensor import ArrayTensor, Loadable
from meta_backend.io.tensors.quant_tensor import QuantTensor
from meta_backend.ir.arrays import as_numpy
from meta_backend.ir.dtypes import F32, I32
from meta_backend.runtime.model import ShardedModel
from meta_backend.runtime.replica import Compiled
from meta_backend.sharding.layout import Policy

Shard = Callable[[Mapping[str, Loadable], Collection[str], Policy], ShardedModel]
_NO_DATA = np.empty(0, np.uint8)


class GgmlFunction(ModelHandle):
    """A ggml graph that `Mesh.compile_ggml` has spread over the devices.

    `set` its leaves, `compute`, and `get` its results, as often as you like. A tensor is named by its ggml pointer
    or by its name. Keep the graph's context until the last `compute`.

    Example:
        >>> run.set("x", np.ones((8, 32)))
        >>> run.compute()
        >>> result = run.get("y")
    """

    def __init__(self, program: GgmlProgram, policy: Policy, shard: Shard) -> None:
        self._program = program
        self._given: dict[str, Loadable] = dict(program.in_file)
        self._weights: dict[str, Loadable] = {n: ArrayTensor(found, _NO_DATA) for n, found in program.weights.items()}
        self._stale = set(program.weights)
        self._results: dict[GgmlTensor, np.ndarray] = {}
        self._leaf_names = {leaf: name for name, leaf in program.leaves.items()}
        self._known: dict[int | str, list[GgmlTensor]] = {}
        for tensor in (*program.leaves.values(), *program.results):
            self._known[tensor.address] = [tensor]
            self._known.setdefault(tensor.name, []).append(tensor)
        self._model = shard(self._weights, program.inputs, self._in_ggmls_terms(policy))
        self._compiled()

    def set(self, tensor: object, data: object) -> None:
        """Give a leaf its data, which is copied.

        Args:
            tensor: The leaf's pointer or name.
            data: An array or torch tensor, which is converted to the leaf's type; a QuantTensor; or bytes in
                ggml's layout.

        Raises:
            InputError: `tensor` is not a leaf, or `data` does not fit it.
        """
        leaf = self._find(tensor, self._leaf_names, "is not a leaf of the graph, so it cannot be set")
        name = self._leaf_names[leaf]
        self._given[name] = _encoded(leaf, data)
        if name in self._weights:
            self._stale.add(name)

    def compute(self) -> None:
        """Run the graph. A leaf that was never `set` is read from the GGUF, or else from its own memory.

        Raises:
            InputError: A leaf has no data, or an id lies outside its table.
            DeviceError: The mesh is closed, the weights do not fit, or a device failed.
        """
        program = self._program
        if self._stale:
            self._weights.update({name: self._data(name) for name in self._stale})
            self._stale.clear()
            self._model.sleep()
        results = self._model.run(self._compiled(), {name: _decoded(self._data(name)) for name in program.inputs})
        self._results = dict(zip(program.results, results, strict=False))
        for name, value in zip(program.changed, results[len(program.results) :], strict=True):
            leaf, data = program.leaves[name], _encoded(program.leaves[name], value)
            if name not in self._given and own_bytes(leaf) is not None:
                overwrite(leaf, data.data)
            else:
                self._given[name] = data

    def get(self, tensor: object) -> np.ndarray:
        """A result of the last `compute`.

        Args:
            tensor: The pointer or name of a node that nothing else uses, or that `ggml_set_output` marked.

        Returns:
            An array of float32 or int32. Its shape is the tensor's `ne` reversed, without outer 1s.

        Raises:
            InputError: `tensor` is not a result, or nothing has been computed yet.
        """
        problem = "is not a result of the graph; call ggml_set_output on it before compile_ggml"
        result = self._find(tensor, self._program.results, problem)
        if not self._results:
            raise InputError("there are no results yet; call compute first")
        return self._results[result].copy()

    def _compiled(self) -> Compiled:
        return self._model.compiled((), lambda: (self._program.graph, None))

    def _in_ggmls_terms(self, policy: Policy) -> Policy:
        """A split function is told each leaf's own name, type and flags."""
        if isinstance(policy, tuple | list):
            return tuple(map(self._in_ggmls_terms, policy))  # type: ignore[arg-type]
        if not callable(policy):
            return policy
        leaves, function = self._program.leaves, policy
        return lambda info, devices: function(
            dataclasses.replace(
                info, name=(leaf := leaves[info.name]).name, type=type_of(leaf).dtype.ggml_type, flags=leaf.flags
            ),
            devices,
        )

    def _find(self, tensor: object, among: Collection[GgmlTensor], problem: str) -> GgmlTensor:
        key = tensor.decode() if isinstance(tensor, bytes) else tensor
        found = [
            t
            for t in self._known.get(key if isinstance(key, str) else address_of(key, "ggml_tensor"), ())
            if t in among
        ]
        if len(found) != 1:
            label = repr(key) if isinstance(key, str) else "this tensor"
            raise InputError(
                f"{len(found)} tensors are called {label}; give the pointer" if found else f"{label} {problem}"
            )
        return found[0]

    def _data(self, name: str) -> Loadable:
        leaf, found = self._program.leaves[name], type_of(self._program.leaves[name])
        if name in self._given:
            return self._given[name]
        data = own_bytes(leaf) if leaf in self._program.needed else None
        if data is None and leaf in self._program.needed and name not in self._program.changed:
            raise InputError(f"{leaf} has no data; give it some with set, or pass a `gguf` that holds it")
        data = np.zeros(found.dtype.nbytes(found.shape), np.uint8) if data is None else data
        return ArrayTensor.from_bytes(data, found.shape, found.dtype)


def _encoded(leaf: GgmlTensor, data: object) -> ArrayTensor:
    found = type_of(leaf)
    shape, dtype = found.shape, found.dtype
    if isinstance(data, QuantTensor):
        if data._stored.type.dtype != dtype or (1,) * (4 - len(data.shape)) + data.shape != leaf.shape:
            raise InputError(f"{leaf} is {dtype}, but was given {data!r}")
        data = data.tobytes()
    if is_bytes := isinstance(data, bytes | bytearray | memoryview):
        data = np.frombuffer(data, np.uint8)
    raw = as_numpy(data, f"the data for {leaf}")
    if raw.dtype == np.uint8 and (dtype != I32 or is_bytes):
        if raw.size != dtype.nbytes(shape):
            raise InputError(f"{leaf} takes {dtype.nbytes(shape)} bytes of {dtype}, not {raw.size}")
        return ArrayTensor.from_bytes(raw.copy(), shape, dtype)
    values = as_input(leaf.name, raw)
    if [size for size in values.shape if size != 1] not in ([n for n in shape if n != 1], [math.prod(shape)]):
        raise InputError(f"{leaf} needs an array of shape {shape}, its ne reversed, not {values.shape}")
    if dtype == I32 and values.dtype != np.int32:
        raise InputError(f"{leaf} is I32, but was given {raw.dtype}")
    if dtype in (I32, F32):
        return ArrayTensor.from_bytes(values.astype(np.int32 if dtype == I32 else np.float32), shape, dtype)
    return QuantTensor.quantize(values.reshape(shape).astype(np.float32), dtype.name)._stored


def _decoded(data: Loadable) -> np.ndarray:
    if isinstance(data, ArrayTensor) and data.type.dtype in (I32, F32):
        return data.data.view(np.int32 if data.type.dtype == I32 else np.float32)
    return read_floats(data)
