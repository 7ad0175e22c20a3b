"""Runs graphs of signals on a mesh: whole, or a window at a time with the halo that the graph calls for."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from meta_backend.api.function import input_types
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph
from meta_backend.ir.tracing import trace
from meta_backend.runtime.model import ShardedModel
from meta_backend.runtime.replica import Compiled
from meta_backend.sharding.partition.partitioner import input_rows

Arrays = Mapping[str, np.ndarray]
Read = Callable[[int, int], Arrays]
"""Gives the rows of a graph's inputs from a start to a stop."""
_ROUND_STEPS = 16
# Longer than any halo.
_PROBE_STEPS = 1 << 13


def compile_whole(model: ShardedModel, function: Callable[..., Any], types: Mapping[str, TensorType]) -> Compiled:
    """For results that decide a length, which a difference in rounding could change."""
    return model.compiled((function, *types.items()), lambda: trace(function, model.types, types), repeatable=True)


def spans(total: int, size: int, first: int | None = None) -> Iterator[tuple[int, int]]:
    """Windows of `size`. From a smaller `first` one they double, so that each is ready before the last has played."""
    start, step = 0, min(first or size, size)
    while start < total:
        yield start, min(start + step, total)
        start, step = start + step, min(2 * step, size)


class Windowed:
    """A graph that turns each step of `rows_in` rows into `rows_out`. Its windows join with no seam."""

    def __init__(
        self,
        model: ShardedModel,
        function: Callable[..., Any],
        rows_in: int,
        rows_out: int,
        example: Arrays,
        fixed: Arrays,
    ) -> None:
        """Loads its weights. `example` has a row of each input that runs along time, and `fixed` the others."""
        self._model, self._function, self._rows_in, self._rows_out = model, function, rows_in, rows_out
        middle = _PROBE_STEPS // 2

        def lasting(steps: int) -> Arrays:
            return {name: np.broadcast_to(x, (steps * rows_in, *x.shape[1:])) for name, x in example.items()} | dict(
                fixed
            )

        graph: Graph = trace(function, model.types, input_types(lasting(_PROBE_STEPS)))[0]
        start, stop = input_rows(graph, example, (middle * rows_out, (middle + 1) * rows_out))
        self._before, self._after = middle - start // rows_in, -(-stop // rows_in) - middle - 1
        model.load(self._compiled(lasting(1), (0, rows_out)))

    def run(self, read: Read, length: int, start: int, stop: int, fixed: Arrays) -> list[np.ndarray]:
        """The results for steps `start` to `stop`, of a signal of `length` rows from which `read` takes some."""
        first = max(start - self._before, 0)
        inputs = {**read(first * self._rows_in, min((stop + self._after) * self._rows_in, length)), **fixed}
        kept = (start - first) * self._rows_out, (stop - first) * self._rows_out
        # Callers collect many windows, each of which would otherwise keep one of the mesh's result buffers.
        return [result.copy() for result in self._model.run(self._compiled(inputs, kept), inputs)]

    def reader(self, read: Read, steps: int, size: int, fixed: Arrays, names: Sequence[str]) -> Read:
        """The results, under `names`, as the input of another graph. They are computed `size` steps at a time."""

        @functools.lru_cache(2)
        def block(start: int) -> list[np.ndarray]:
            return self.run(read, steps, start, min(start + size, steps), fixed)

        def read_results(start: int, stop: int) -> Arrays:
            blocks = range(start // size * size, stop, size)
            parts = [[result[max(start - at, 0) : stop - at] for result in block(at)] for at in blocks]
            return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))

        return read_results

    def in_few_shapes(
        self, read: Read, steps: int, size: int, first: int | None, fixed: Arrays
    ) -> Iterator[np.ndarray]:
        """The first result, by windows. The last reaches back to a round size, so that its program is reused."""
        for start, stop in spans(steps, size, first):
            if stop + self._after < steps:
                yield self.run(read, steps, start, stop, fixed)[0]
                continue
            overlap = min((start - steps) % _ROUND_STEPS, start)
            yield self.run(read, steps, start - overlap, steps, fixed)[0][overlap * self._rows_out :]
            return

    def _compiled(self, inputs: Arrays, kept: tuple[int, int]) -> Compiled:
        window, types = functools.partial(self._cropped, kept), input_types(inputs)
        return self._model.compiled(
            (self._function, kept, *types.items()), lambda: trace(window, self._model.types, types)
        )

    def _cropped(self, kept: tuple[int, int], w: Any, **inputs: Any) -> list[Any]:
        results = self._function(w, **inputs)
        return [result[slice(*kept)] for result in (results if isinstance(results, tuple) else [results])]
