"""Everything that one device holds and does. It knows nothing of Ray."""

import gc
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meta_backend.backends.backend import Backend
from meta_backend.backends.executable import Executable, Reply
from meta_backend.backends.matmul_kernels import KERNELS
from meta_backend.backends.transfers import Destinations
from meta_backend.backends.weights import Stored, keep, store
from meta_backend.collectives.router import Router
from meta_backend.collectives.segment import Segment
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.runtime.endpoint import Endpoint
from meta_backend.runtime.host_memory import return_freed_memory
from meta_backend.runtime.messages import Control
from meta_backend.runtime.messages import Request as Request
from meta_backend.sharding.program import WeightKey
from meta_backend.sharding.steady import kept_name


@dataclass(frozen=True)
class Borrowed:
    """A weight that another model has loaded."""

    model: int
    key: WeightKey


@dataclass
class _Model:
    weights: dict[WeightKey, Stored] = field(default_factory=dict)
    executables: dict[int, Executable] = field(default_factory=dict)
    slots: dict[int | None, dict[str, Stored]] = field(default_factory=dict)


class Runtime:
    def __init__(self, backend: Backend, peers: Router) -> None:
        self._backend, self._peers = backend, peers
        self._models: dict[int, _Model] = defaultdict(_Model)
        self._endpoint: Endpoint | None = None

    def load(
        self,
        model: int,
        parts: Mapping[WeightKey, Loadable | Borrowed],
        rankings: Mapping[WeightKey, Sequence[str]],
        precision: str = "default",
        streamed: Collection[WeightKey] = (),
    ) -> None:
        for key, part in parts.items():
            ranking = [KERNELS[kernel] for kernel in rankings.get(key, ())]
            self._models[model].weights[key] = (
                self._models[part.model].weights[part.key]
                if isinstance(part, Borrowed)
                else store(self._backend, part, key[1], ranking, precision, key in streamed)
            )
        return_freed_memory()

    def unload(self, model: int) -> None:
        self._models.pop(model, None)
        self._free()

    def drop(self, model: int, keys: Collection[WeightKey]) -> None:
        """Free some of a model's weights, and all that was made from them."""
        weights = self._models.pop(model, _Model()).weights
        self._models[model].weights = {key: weights.pop(key) for key in list(weights) if key not in keys}
        weights.clear()
        self._free()

    def _free(self) -> None:
        if self._backend.host is not self._backend:
            gc.collect()  # a GPU program's launches refer back to it, and so to its weights
        self._backend.release_arena()
        return_freed_memory()

    def close(self) -> None:
        """Free every model, and then the device."""
        for model in list(self._models):
            self.unload(model)
        self._backend.close()
        self._endpoint = None

    def serve(self, message: Request | Control | bytes, segment: Segment, rank: int) -> Any:
        """Answer a message as the driver sent it."""
        self._endpoint = self._endpoint or Endpoint(self, self._backend.transfers, segment, rank)
        return self._endpoint.serve(message)

    def run(self, request: Request, outbox: np.ndarray | Destinations | None = None) -> Reply:
        model, number = self._models[request.model], request.program_id
        for old in request.forget:
            model.executables.pop(old, None)
        if request.program:
            model.executables[number] = Executable(self._backend, request.program, model.weights, self._peers)
        executable = model.executables[number]
        self._peers.begin(request.epoch, executable.comm_groups)
        if not request.is_prelude:
            inputs = {**request.inputs, **model.slots.get(request.slot, {})}
            return executable.run(inputs, request.profile, outbox)
        model.slots.pop(request.slot, None)
        reply = executable.run(request.inputs)
        model.slots[request.slot] = {
            kept_name(position): keep(self._backend, reply.results[position], value.dtype)
            for position, value in executable.outputs.items()
        }
        return reply._replace(results={})
