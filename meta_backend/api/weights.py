"""The weights of a user's own model, as the devices will load them."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

import numpy as np

from meta_backend.errors import InputError
from meta_backend.io.checkpoints.model_source import Source
from meta_backend.io.checkpoints.state_dict import open_state_dict
from meta_backend.io.tensors.lazy_tensor import ArrayTensor, Loadable
from meta_backend.io.tensors.quant_tensor import QuantTensor
from meta_backend.io.tensors.quantizing import quantized
from meta_backend.ir.arrays import as_numpy, is_bfloat16
from meta_backend.ir.dtypes import BOOL, I32, WEIGHT_TYPES, TensorType
from meta_backend.ir.graph import Graph, Role
from meta_backend.runtime.model import ShardedModel
from meta_backend.sharding.layout import Policy

_NO_DATA = np.empty(0, np.uint8)


class Shard(Protocol):
    """Makes a model on a mesh. Nothing is loaded before its first call."""

    def __call__(self, weights: Mapping[str, Loadable], inputs: Collection[str], policy: Policy, /) -> ShardedModel: ...


class FunctionWeights:
    """What was given to `Mesh.compile`: private copies of arrays, or the places of a file's tensors."""

    def __init__(self, weights: Mapping[str, object] | Source) -> None:
        self.stored: dict[str, Loadable] = {}
        """What the devices can load."""
        self.integers: dict[str, np.ndarray] = {}
        """These reach the devices as constants of a graph, if at all."""
        self._booleans: set[str] = set()
        if isinstance(weights, str | os.PathLike):
            self._add_file(weights)
        elif isinstance(weights, Mapping) and all(isinstance(name, str) for name in weights):
            for name, weight in weights.items():
                self._add(name, weight._stored if isinstance(weight, QuantTensor) else weight)
        else:
            raise InputError("weights must be a dict from names to arrays, or a file, a folder or a hub name")

    @property
    def types(self) -> dict[str, TensorType]:
        """What the function is told, which differs from what is stored for booleans."""
        return {
            name: TensorType(weight.type.shape, BOOL) if name in self._booleans else weight.type
            for name, weight in self.stored.items()
        }

    def _add_file(self, source: Source) -> None:
        checkpoint = open_state_dict(source)
        for name in checkpoint.names():
            if name in checkpoint.plain:
                self._add(name, checkpoint.array(name))
            elif (tensor := checkpoint.tensors.get(name)) and tensor.type.dtype.name in WEIGHT_TYPES:
                self.stored[name] = tensor
            else:  # FP8 is widened with its scale, and any other type is refused
                self.stored[name] = checkpoint.require(name, tensor.type.shape if tensor else ())

    def _add(self, name: str, weight: object) -> None:
        if isinstance(weight, ArrayTensor) or is_bfloat16(weight):
            self.stored[name] = ArrayTensor.copy_of(name, weight)
        elif (array := as_numpy(weight, f"weight {name!r}")).dtype.kind in "iu":
            self.integers[name] = array.copy()
            self.stored[name] = ArrayTensor(TensorType(array.shape, I32), _NO_DATA)
        else:
            self.stored[name] = ArrayTensor.copy_of(name, array)
            if array.dtype == bool:
                self._booleans.add(name)


def quantized_for(graphs: Iterable[Graph], weights: Mapping[str, Loadable], quantize: str) -> dict[str, Loadable]:
    """The weights, with those that these graphs use as linear layers in the type `quantize`."""
    matrices = dict.fromkeys(name for graph in graphs for name, role in graph.weights if role is Role.MATMUL)
    changed = quantized(weights, quantize, matrices)
    if not changed:
        warnings.warn(
            f"quantize={quantize!r} changes nothing: it is for the weights of linear layers whose inputs are a "
            "multiple of 32, and there are none",
            stacklevel=2,
        )
    return {**weights, **changed}
