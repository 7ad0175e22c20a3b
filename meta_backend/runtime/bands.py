"""Runs a graph of convolutions whose activations do not fit the devices, a band of rows at a time.

The graph is partitioned by rows as if each band had a device. The real devices then take the bands' steps in turn, and
this process does their collectives. So halos and group statistics are those of the whole picture. Between two steps,
a band's tensors wait on disk.
"""

import itertools
import tempfile
from collections.abc import Generator, Hashable, Iterator
from pathlib import Path

import numpy as np

from meta_backend.errors import DeviceError
from meta_backend.io.cache_folder import cache_folder
from meta_backend.ir.blocks import Block, Substitution, as_blocks
from meta_backend.ir.graph import Graph, Value
from meta_backend.runtime.model import Arrays, ShardedModel
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import Collective, Compute, Plan, in_lockstep
from meta_backend.sharding.simulate import Offer, exchange

_HELD_BYTES = 256 << 10
"""A larger tensor goes to disk."""
_numbers = itertools.count()


class _Shelf:
    """The tensors that wait for a later step."""

    def __init__(self, folder: str) -> None:
        self._paths = (Path(folder, f"{number}.npy") for number in itertools.count())
        self._items: dict[Hashable, np.ndarray | Path] = {}

    def put(self, key: Hashable, array: np.ndarray) -> None:
        if array.nbytes <= _HELD_BYTES:
            self._items[key] = array
        else:
            self._items[key] = path = next(self._paths)
            np.save(path, array)

    def take(self, key: Hashable, is_last_use: bool) -> np.ndarray:
        item = self._items.pop(key) if is_last_use else self._items[key]
        if isinstance(item, np.ndarray):
            return item
        array = np.load(item)
        if is_last_use:
            item.unlink()
        return array


class Bands:
    """`plan` is from `plan_bands`."""

    def __init__(self, model: ShardedModel, graph: Graph, plan: Plan) -> None:
        self.count = len(plan.programs)
        self._model, self._graph, self._plan, self._number = model, graph, plan, next(_numbers)
        steps = [step for program in plan.programs for step in program.steps]
        read = [step.source for step in steps if isinstance(step, Collective)]
        read += [value for program in plan.programs for value in program.outputs.values()]
        blocks = iter(as_blocks([step.nodes for step in steps if isinstance(step, Compute)], read))
        self._steps = [
            [next(blocks) if isinstance(step, Compute) else step for step in program.steps] for program in plan.programs
        ]

    @property
    def heaviest(self) -> tuple[Hashable, Graph]:
        """The key and the graph of the step with the most work."""
        blocks = (step for steps in self._steps for step in steps if isinstance(step, Block))
        block = max(blocks, key=lambda each: sum(node.flops for node in each.nodes))
        return self._key(block), self._as_graph(block)

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        results: list[dict[int, np.ndarray]] = [{} for _ in self._steps]
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="bands-", dir=cache_folder()) as folder:
                shelf = _Shelf(folder)
                in_lockstep([self._run(band, inputs, shelf, results[band]) for band in range(self.count)], exchange)
        except OSError as error:
            raise DeviceError(
                f"the call does not fit in memory, and its bands cannot wait in {cache_folder()} ({error}); free some "
                "disk space or memory, or make a smaller picture"
            ) from None
        return self._plan.assemble(results)

    def _run(
        self, band: int, inputs: Arrays, shelf: _Shelf, results: dict[int, np.ndarray]
    ) -> Generator[tuple[Group, Offer], np.ndarray, None]:
        program, steps = self._plan.programs[band], self._steps[band]
        last_uses = {value: at for at, step in enumerate(steps) for value in _operands(step)}
        last_uses |= dict.fromkeys(program.outputs.values(), len(steps))

        def taken(value: Value, at: int) -> np.ndarray:
            return shelf.take((band, value), last_uses[value] == at) if value.nbytes else np.empty(value.shape)

        for name, value in program.inputs.items():
            shelf.put((band, value), self._plan.share(band, name, inputs[name]))
        for at, step in enumerate(steps):
            if isinstance(step, Collective):
                shelf.put((band, step.result), (yield step.group, (step, taken(step.source, at))))
            elif step.outputs:
                self._compute(band, step, [taken(value, at) for value in _operands(step)], shelf)
        results |= {index: shelf.take((band, value), False) for index, value in program.outputs.items()}

    def _compute(self, band: int, block: Block, operands: list[np.ndarray], shelf: _Shelf) -> None:
        compiled = self._model.compiled(self._key(block), lambda: (self._as_graph(block), None))
        arrays = self._model.run(compiled, dict(zip(_input_names(), operands, strict=False)))
        for value, array in zip(block.outputs, arrays, strict=True):
            shelf.put((band, value), array)

    def _key(self, block: Block) -> Hashable:
        """The bands in the middle of a picture share their graphs."""
        return Bands, self._number, block.kind, tuple(value.name for value in block.inputs if value.role)

    def _as_graph(self, block: Block) -> Graph:
        names = zip(_input_names(), _operands(block), strict=False)
        inputs = {value: Value(value.shape, value.dtype, name) for name, value in names}
        copies = Substitution(inputs.items())
        return Graph(
            inputs={value.name: value for value in inputs.values()},
            weights={(value.name, value.role): copies[value] for value in block.inputs if value.role},
            nodes=copies.nodes(block.nodes),
            outputs=[copies[value] for value in block.outputs],
            stored_types=self._graph.stored_types,
        )


def _operands(step: Block | Collective) -> list[Value]:
    return [value for value in step.inputs if not value.role] if isinstance(step, Block) else [step.source]


def _input_names() -> Iterator[str]:
    return (f"(band {position})" for position in itertools.count())
