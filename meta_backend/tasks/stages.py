"""A model that runs as several graphs, seen as one plan."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from meta_backend.backends.kinds import kind_of
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph
from meta_backend.ir.tracing import trace
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.placement import Placement
from meta_backend.sharding.planning import partition
from meta_backend.sharding.program import Plan, Program
from meta_backend.tasks.model_spec import ModelSpec, Workload


def sound_window(frames: int, devices: Sequence[str]) -> int:
    """From the `frames` that suit one CPU's cache. It takes more to keep a GPU busy."""
    return frames * sum(kind_of(name).window_factor for name in devices)


class Stage(NamedTuple):
    function: Callable[..., Any]
    inputs: Mapping[str, TensorType]
    """Of a typical call."""
    repeatable: bool = False

    def graph(self, weights: Mapping[str, TensorType]) -> Graph:
        return trace(self.function, weights, self.inputs)[0]


class Stages:
    """`graph` has the weights and inputs of all of them, each input under its stage's name."""

    def __init__(self, stages: Mapping[str, Stage], weights: Mapping[str, TensorType]) -> None:
        self._stages, self.graph = stages, Graph()
        self._graphs = {name: stage.graph(weights) for name, stage in stages.items()}
        for name, graph in self._graphs.items():
            self.graph.inputs |= {f"{name}: {key}": value for key, value in graph.inputs.items()}
            self.graph.weights |= graph.weights

    def plan(self, layout: Layout) -> Plan:
        """One plan with the sizes and placements of all the stages. It cannot be run."""
        return self._merged(
            {name: partition(graph, layout, self._stages[name].repeatable) for name, graph in self._graphs.items()}
        )

    def _merged(self, plans: Mapping[str, Plan]) -> Plan:
        first = next(iter(plans.values()))
        programs, placements = [Program() for _ in first.programs], dict[str, Placement]()
        for name, plan in plans.items():
            inputs = self._graphs[name].inputs
            placements |= {f"{name}: {key}" if key in inputs else key: p for key, p in plan.placements.items()}
            for whole, part in zip(programs, plan.programs, strict=True):
                whole.inputs |= {f"{name}: {key}": value for key, value in part.inputs.items()}
                whole.weights |= part.weights
                whole.steps += part.steps
                whole.outputs |= enumerate(part.outputs.values(), len(whole.outputs))
        inner = [
            [self._merged({name: plan.inner[axis][at] for name, plan in plans.items()}) for at in range(len(along))]
            for axis, along in enumerate(first.inner)
        ]
        return Plan(first.group, placements, programs, {}, inner)


class AudioSpec(ModelSpec):
    """A model that runs as several stages, of which the one named "sound" takes most of the time."""

    NOUN = "an audio model"

    @abc.abstractmethod
    def stages(self, devices: Sequence[str]) -> dict[str, Stage]:
        """The stages by name, with inputs of the size that suits these devices."""

    def typical_graph(self, devices: Sequence[str]) -> Graph:
        return self.stages(devices)["sound"].graph(self.types)

    def workload(
        self, devices: Sequence[str], tokens: int | None = None, batch: int | None = None, for_throughput: bool = False
    ) -> Workload:
        stages = Stages(self.stages(devices), self.types)
        return Workload(stages.graph, self.typical_graph(devices), stages.plan)
