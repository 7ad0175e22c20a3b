"""Makes several pictures at once, each on a thread with a copy of the pipeline that shares its models.

Only the denoising overlaps. Tokenizers and VAEs keep state, and parts that take turns in memory would push each other
out. So all pictures are encoded in turn, then denoised together, and then decoded in turn.
"""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from PIL import Image

from meta_backend.integrations.pipeline_call import OnStep, PipelineCall


class Flight:
    """The pictures of these `seeds`. `on_step` is told the steps that all of them have done, and the total of one."""

    def __init__(
        self, pipeline: Any, call_of: Callable[[Any], PipelineCall], seeds: Sequence[int], on_step: OnStep
    ) -> None:
        self._calls = [call_of(_own_copy(pipeline)) for _ in seeds]
        self._seeds, self._on_step = seeds, on_step
        self._turn, self._reporting = threading.Lock(), threading.Lock()
        self._together = threading.Barrier(len(seeds))
        self._done: list[int] = [-1] * len(seeds)
        self._frames: dict[int, list[Image.Image]] = {}
        self._errors: list[BaseException] = []

    def run(self) -> Iterator[list[Image.Image]]:
        """Make them all. The frames of each then come in order, up to the first that has failed, which raises."""
        threads = [
            threading.Thread(target=self._make, args=(index,), name="meta-backend-picture", daemon=True)
            for index in range(len(self._seeds))
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()  # each of its calls has a deadline
        finally:
            self._together.abort()  # after Ctrl-C, they stop at their next step
        return self._results()

    def _results(self) -> Iterator[list[Image.Image]]:
        for index in range(len(self._seeds)):
            if index not in self._frames:
                raise self._errors[0]
            yield self._frames[index]

    def _make(self, index: int) -> None:
        def report(done: int, total: int) -> None:
            with self._reporting:
                if self._together.broken:
                    raise threading.BrokenBarrierError
                before, self._done[index] = min(self._done), done
                if min(self._done) > before:
                    self._on_step(min(self._done), total)

        @contextlib.contextmanager
        def denoising() -> Iterator[None]:
            turn.close()
            self._together.wait()
            yield
            self._together.wait()
            turn.enter_context(self._turn)

        try:
            with contextlib.ExitStack() as turn:
                turn.enter_context(self._turn)
                self._frames[index] = self._calls[index].run(self._seeds[index], report, denoising)
        except BaseException as error:
            self._errors.append(error)
            self._together.abort()


def _own_copy(pipeline: Any) -> Any:
    """A pipeline and its scheduler keep the state of a picture in their attributes."""
    own = copy.copy(pipeline)
    vars(own)["scheduler"] = copy.deepcopy(pipeline.scheduler)  # assigning would change the config too
    return own
