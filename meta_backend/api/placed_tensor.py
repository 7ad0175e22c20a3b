"""A QuantTensor that is on a mesh's devices."""

from collections.abc import Callable, Mapping
from typing import Any

from meta_backend import ops
from meta_backend.api.handle import ModelHandle
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.io.tensors.quant_tensor import QuantTensor
from meta_backend.ir.dtypes import F32, TensorType
from meta_backend.ir.tracing import Tensor, trace
from meta_backend.runtime.model import ShardedModel
from meta_backend.runtime.weight_store import Loan
from meta_backend.sharding.layout import Policy

_NAME = "the tensor"


class PlacedTensor(QuantTensor, ModelHandle):
    """What `QuantTensor.to` returns: a QuantTensor that also has `explain`, `sleep` and `unload`.

    Functions that take it as a weight share its one copy on the devices. The driver keeps its bytes too, because
    devices repack theirs and may be restarted.
    """

    def __init__(
        self, tensor: QuantTensor, placement: Any, shard: Callable[[Mapping[str, Loadable], Policy], ShardedModel]
    ) -> None:
        self._stored, self._placement = tensor._stored, placement
        self._model = shard({_NAME: self._stored}, {_NAME: placement})

        def use(w: Mapping[str, Tensor], x: Tensor) -> Tensor:
            return ops.linear(x, w[_NAME]) if len(self.shape) == 2 else w[_NAME]

        inputs = {"x": TensorType((1, self.shape[-1]), F32)}
        compiled = self._model.compiled((), lambda: trace(use, self._model.types, inputs))
        self._model.load(compiled)
        # Exact sizes, so that a function's graph cannot round them another way.
        answer = placement if compiled.plan.inner else compiled.plan.placements[_NAME]
        self._loan = Loan(self._model.weight_store, compiled.plan, answer)

    def __repr__(self) -> str:
        return f"QuantTensor({self.format}{list(self.shape)}, {self._placement!r} on {self._model.mesh!r})"
