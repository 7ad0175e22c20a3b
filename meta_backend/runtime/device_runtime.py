"""Everything that one device holds and does. It knows nothing of Ray."""

import gc
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from meta_backend.backends.backend import Backend
from meta_backend.backends.executable import Executable, Reply
from meta_backend.backends.matmul_kernels import KERNELS
from meta_backend.backends.weights import Stored, keep, store
from meta_backend.collectives.router import Router
from meta_backend.collectives.segment import Segment
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.runtime.host_memory import return_freed_memory
from meta_backend.runtime.messages import received, unwrap, wrap
from meta_backend.sharding.program import Program, WeightKey
from meta_backend.sharding.steady import kept_name


@dataclass
class Request:
    model: int
    program_id: int
    inputs: Mapping[str, np.ndarray]
    program: Program | None = None
    """Sent only the first time."""
    forget: Collection[int] = ()
    """Programs that have left the driver's cache."""
    epoch: int = 0
    profile: bool = False
    outbox_bytes: int = 0
    """If set, the results go to shared memory instead of into the reply."""
    slot: int | None = None
    """Where the device keeps a prelude's results, which are further inputs of any other program."""
    is_prelude: bool = False
    in_process: bool = False
    """Whether the worker is a thread of the caller's process."""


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

    def serve(self, message: Request | bytes, segment: Segment, rank: int) -> Reply | bytes:
        """Run a request as the driver sent it, and return the reply as it travels back."""
        request = unwrap(message)
        outbox = segment.outbox(rank, request.outbox_bytes) if request.outbox_bytes else None
        request.inputs = {name: received(segment, x) for name, x in request.inputs.items()}
        reply = self.run(request, outbox)
        if request.in_process:
            # The results lie in memory that the next request overwrites.
            return reply._replace(results={index: array.copy() for index, array in reply.results.items()})
        return wrap(reply, reply.results.values())

    def run(self, request: Request, outbox: np.ndarray | None = None) -> Reply:
        model, number = self._models[request.model], request.program_id
        for old in request.forget:
            model.executables.pop(old, None)
        if request.program:
            model.executables[number] = Executable(self._backend, request.program, model.weights, self._peers)
        executable = model.executables[number]
        self._peers.begin(request.epoch, executable.comm_groups)
        if not request.is_prelude:
            return executable.run({**request.inputs, **model.slots.get(request.slot, {})}, request.profile, outbox)
        model.slots.pop(request.slot, None)
        reply = executable.run(request.inputs)
        model.slots[request.slot] = {
            kept_name(position): keep(self._backend, reply.results[position], value.dtype)
            for position, value in executable.outputs.items()
        }
        return reply._replace(results={})
