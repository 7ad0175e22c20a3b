"""Turns every form of policy into one answer for each tensor and each axis of the device grid."""

import difflib
import fnmatch
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from meta_backend.errors import PolicyError
from meta_backend.ir.dtypes import TensorType
from meta_backend.sharding.placement import MIRRORED, Mirrored, Split
from meta_backend.sharding.policy.policy_file import read_policy_file
from meta_backend.sharding.policy.presets import PRESETS
from meta_backend.sharding.policy.split_state import (
    Choice,
    SplitRequest,
    SplitState,
    TensorInfo,
    check_choice,
    tensor_info,
)

AxisAnswer = SplitState | Mapping[str, Any] | Mirrored | SplitRequest | Split
Answer = AxisAnswer | Sequence[AxisAnswer]
SplitFunction = Callable[[TensorInfo, int], Answer]
AxisPolicy = str | os.PathLike[str] | Mapping[str, Answer] | SplitFunction | Mirrored | SplitRequest
Policy = AxisPolicy | Sequence[AxisPolicy]
"""How to split a model: a preset's name, the path of a policy file, a dict from globs to placements, a split
function, or one placement for every weight. A sequence has one of these for each axis of the mesh's grid."""
Choices = Choice | tuple[Choice, ...]
"""One for all the devices in a row, or one for each axis."""


class Answers:
    """`pinned` has the answers for weights that are on the devices already."""

    def __init__(
        self,
        policy: Policy,
        weights: Mapping[str, TensorType],
        input_names: Collection[str],
        grid: tuple[int, ...],
        pinned: Mapping[str, Answer],
    ) -> None:
        policy = _without_file(policy)
        self.by_axis = isinstance(policy, tuple | list)
        policies = self._one_for_each_axis("the policy", policy, grid) if self.by_axis else [policy]
        policies = list(map(_without_file, policies))
        self.presets = [each if isinstance(each, str) and each in PRESETS else None for each in policies]
        if late := {"time", "layers"}.intersection(self.presets[1:]):
            raise PolicyError(f"`{late.pop()}` works on the first axis of a grid only; put it first")
        self._grid, self._pinned = grid, pinned
        self._functions = [
            _split_function(MIRRORED if preset else each, weights, input_names)
            for each, preset in zip(policies, self.presets, strict=True)
        ]

    def ask(self, name: str, found: TensorType, is_input: bool) -> Choices:
        info, grid, devices = tensor_info(name, found, is_input), self._grid, math.prod(self._grid)
        answer: object
        if name in self._pinned:
            answer = self._pinned[name]
        elif self.by_axis:
            answer = [function(info, size) for function, size in zip(self._functions, grid, strict=True)]
        else:
            answer = self._functions[0](info, devices)
        if not isinstance(answer, tuple | list):
            return check_choice(answer, name, found, devices)
        answers = self._one_for_each_axis(f"the placement of {name!r}", answer, grid)
        return tuple(check_choice(each, name, found, size) for each, size in zip(answers, grid, strict=True))

    @staticmethod
    def _one_for_each_axis(what: str, given: Any, grid: tuple[int, ...]) -> list[Any]:
        if len(given) != len(grid):
            raise PolicyError(
                f"{what} has {len(given)} entries, but the mesh's grid is {grid}; give one for each of its axes, "
                "or start the mesh with another `grid`"
            )
        return list(given)


def spread(name: str, choices: Choices, grid: tuple[int, ...]) -> tuple[Choice, ...]:
    """One choice for each axis. A single one cuts the same dimension along all of them."""
    if isinstance(choices, tuple):
        return choices
    if len(grid) > 1 and (isinstance(choices, Split) or (isinstance(choices, SplitRequest) and choices.ratios)):
        raise PolicyError(
            f"{name!r} has sizes for all the devices in a row, but other tensors are placed on the grid {grid}; "
            "give it one placement for each axis"
        )
    return (choices,) * len(grid)


def _without_file(policy: Any) -> Any:
    """What a policy file says, in place of its path."""
    if not isinstance(policy, str | os.PathLike) or policy in PRESETS:
        return policy
    if not os.path.exists(policy):
        nearest = "".join(f" (did you mean {m!r}?)" for m in difflib.get_close_matches(str(policy), PRESETS, n=1))
        raise PolicyError(f"policy {str(policy)!r} is neither a file nor one of {', '.join(PRESETS)}{nearest}")
    return read_policy_file(policy)


def _split_function(policy: Any, weights: Mapping[str, TensorType], input_names: Collection[str]) -> SplitFunction:
    if isinstance(policy, Mirrored):
        return lambda info, devices: MIRRORED
    if isinstance(policy, SplitRequest):
        having_dim = {name for name, found in weights.items() if -len(found.shape) <= policy.dim < len(found.shape)}
        return lambda info, devices: policy if info.name in (having_dim or weights) else MIRRORED
    if isinstance(policy, Mapping):
        answers = _match_globs(policy, [*weights, *input_names])
        return lambda info, devices: answers.get(info.name, MIRRORED)
    if callable(policy):
        return policy
    raise PolicyError(f"a policy is a preset's name, a file, a dict of globs or a split function, not {policy!r}")


def _match_globs(globs: Mapping[str, Answer], names: list[str]) -> dict[str, Answer]:
    """An exact name wins over any glob, and an earlier glob over a later one."""
    answers = {name: globs[name] for name in names if name in globs}
    for glob, answer in globs.items():
        matches = [name for name in names if name == glob or fnmatch.fnmatchcase(name, str(glob))]
        if not matches:
            literal = str(glob).replace("*", "")
            nearest = max(names, key=lambda name: _resemblance(literal, name), default=None)
            raise PolicyError(f"the policy's {glob!r} matches no weight or input; the nearest name is {nearest!r}")
        for name in matches:
            answers.setdefault(name, answer)
    return answers


def _resemblance(fragment: str, name: str) -> tuple[int, float]:
    matcher = difflib.SequenceMatcher(None, fragment, name)
    return sum(block.size**2 for block in matcher.get_matching_blocks()), matcher.ratio()
