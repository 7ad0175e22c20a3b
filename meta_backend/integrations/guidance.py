"""Runs a step's guidance branches at once, where a pipeline calls its denoiser for one after the other.

The pipeline's code cannot be seen ahead. But a step's later calls differ from its first in the same way as they did in
the last step. So they are guessed and started with the first. A result is used only if its guess was right to the bit.
"""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from meta_backend.frontends.torch import nesting
from meta_backend.frontends.torch.module_state import have_same_bytes
from meta_backend.integrations.background import in_background
from meta_backend.runtime.weight_store import SLOTS

TIMESTEPS = ("timestep", "t")
Key = int | str
"""The position of an argument, or its keyword."""


class Call(NamedTuple):
    """One call of a denoiser."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    lora_scale: float

    @property
    def arguments(self) -> dict[Key, Any]:
        return {**dict(enumerate(self.args)), **self.kwargs}  # type: ignore[dict-item]


class _Branch(NamedTuple):
    """A later call of a step."""

    call: Call
    replaced: Mapping[Key, Any]
    """The arguments in which it differs from the step's first call, with the values of that one."""

    def follows(self, first: Call) -> bool:
        """Whether `first` has the prompt that this branch went with."""
        given = first.arguments
        has_the_rest = self.call.arguments.keys() <= given.keys() | self.replaced.keys()
        is_same_prompt = all(_are_equal(given.get(key), value) for key, value in self.replaced.items())
        return has_the_rest and is_same_prompt and first.lora_scale == self.call.lora_scale

    def guess(self, first: Call) -> Call:
        """Its call in the step that `first` begins. The tensors are copies, which the pipeline cannot change."""
        given = first.arguments
        values = {key: value if key in self.replaced else given[key] for key, value in self.call.arguments.items()}
        args = tuple(values.pop(position) for position in range(len(self.call.args)))
        template, tensors = nesting.flatten((args, values))
        copies = [tensor.detach().clone() for tensor in tensors]
        for device in {each.device for each in copies if each.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # another thread has another stream
        args, kwargs = nesting.rebuild(template, copies)
        return Call(args, kwargs, first.lora_scale)


class _Guess:
    """A call that runs on a thread of its own."""

    def __init__(self, call: Call, run: Callable[[Call], Any]) -> None:
        self._call = call
        self.result = in_background(lambda: run(call))

    def was_right(self, call: Call) -> bool:
        """It compares after the run, so a call that changes its arguments is never taken for the real one."""
        return self.result.exception() is None and _are_equal(tuple(self._call), tuple(call))


class Branches(threading.local):
    """Follows the steps of each thread. `parameters` are those of the denoiser, whose first is the latents."""

    def __init__(self, parameters: Sequence[str]) -> None:
        self._parameters = parameters
        self._first: Call | None = None
        self._later: list[_Branch] = []
        self._guesses: list[_Guess] = []

    @property
    def calls_in_last_step(self) -> int | None:
        return None if self._first is None else 1 + len(self._later)

    def continues_step(self, call: Call) -> bool:
        """Whether it denoises the same latents as the step's first call, at the same time, for another prompt."""
        if self._first is None or len(self._later) + 1 == SLOTS:
            return False
        ours, theirs = (
            dict(zip(self._parameters, each.args, strict=False)) | each.kwargs for each in (call, self._first)
        )
        latents = self._parameters[0]
        if ours.get(latents) is not theirs.get(latents) or not all(
            _are_equal(ours.get(t), theirs.get(t)) for t in TIMESTEPS
        ):
            return False
        given = self._first.arguments
        replaced = {
            key: given.get(key) for key, value in call.arguments.items() if not _are_equal(value, given.get(key))
        }
        if replaced:
            self._later.append(_Branch(call, replaced))
        return bool(replaced)

    def begin_step(self, first: Call, run: Callable[[Call], Any] | None) -> None:
        """Given `run`, it starts the step's other branches with that."""
        expected, self._first, self._later, self._guesses = self._later, first, [], []
        if run and all(branch.follows(first) for branch in expected):
            self._guesses = [_Guess(branch.guess(first), run) for branch in expected]

    def guessed(self, call: Call) -> Future[Any] | None:
        """The finished result of a call that continues the step, if it has been guessed."""
        with contextlib.suppress(IndexError):
            guess = self._guesses.pop(0)
            return guess.result if guess.was_right(call) else None
        return None


def _are_equal(first: object, second: object) -> bool:
    if first is second:
        return True
    (template, tensors), (other_template, others) = nesting.flatten(first), nesting.flatten(second)
    return template == other_template and all(
        (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and have_same_bytes(a, b)
        for a, b in zip(tensors, others, strict=True)
    )
