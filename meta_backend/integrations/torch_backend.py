"""The backend behind `torch.compile(module, backend="meta_backend", options={"mesh": mesh})`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from meta_backend.api.mesh import Mesh
from meta_backend.compat.torch_export import state_names
from meta_backend.errors import InputError

_OPTIONS = ("mesh", "policy", "quantize", "precision")


class _Bound(torch.nn.Module):
    """Dynamo's graph takes the parameters as arguments. This holds them again, under the module's own names."""

    def __init__(self, graph: Callable[..., Any], count: int, names: Mapping[int, str], state: Sequence[Any]) -> None:
        super().__init__()
        self._run, self._count, self._names = graph, count, names
        self.training = False
        for name, tensor in zip(names.values(), state, strict=True):
            *path, last = name.split(".")
            owner: torch.nn.Module = self
            for step in path:
                if not hasattr(owner, step):
                    owner.add_module(step, torch.nn.Module().eval())
                owner = getattr(owner, step)
            if isinstance(tensor, torch.nn.Parameter):
                owner.register_parameter(last, tensor)
            else:
                owner.register_buffer(last, tensor)

    def forward(self, *inputs: Any) -> Any:
        given = iter(inputs)
        held = {at: functools.reduce(getattr, name.split("."), self) for at, name in self._names.items()}
        return self._run(*(held[at] if at in held else next(given) for at in range(self._count)))


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, **others: Any
) -> Callable[..., Any]:
    """PyTorch finds this through the package's entry point, and calls it for each graph that Dynamo has captured."""
    settings = dict(options or {})
    mesh = settings.pop("mesh", None)
    if unknown := [*others, *(name for name in settings if name not in _OPTIONS)]:
        raise InputError(f"the backend has no option {unknown[0]!r}; it takes {', '.join(_OPTIONS)}")
    if not isinstance(mesh, Mesh):
        raise InputError('the backend needs a mesh, as in options={"mesh": mb.Mesh("2xcpu")}')
    names = state_names(graph, example_inputs)
    compiled: dict[tuple[int, ...], torch.nn.Module] = {}

    def run(*arguments: Any) -> Any:
        # Dynamo gives one graph to all the modules of a class, such as the layers between its graph breaks.
        state = [arguments[at] for at in names]
        key = tuple(map(id, state))
        if key not in compiled:
            compiled[key] = mesh.compile_torch(_Bound(graph.forward, len(arguments), names, state), **settings)
        return compiled[key](*(each for at, each in enumerate(arguments) if at not in names))

    return run
