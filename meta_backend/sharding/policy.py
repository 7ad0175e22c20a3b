"""Turns every form of policy into exact placements for the weights and inputs."""

import difflib
import fnmatch
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any

from meta_backend.errors import PolicyError
from meta_backend.graph.dtypes import TensorType
from meta_backend.graph.ir import Graph, Value
from meta_backend.sharding.grain import Dimension, Family, find_families, share_out, snap
from meta_backend.sharding.placement import MIRRORED, Mirrored, Placement, Split
from meta_backend.sharding.planner import make_plan
from meta_backend.sharding.policy_file import read_policy_file
from meta_backend.sharding.presets import PRESETS, choose_preset, tensor_splits
from meta_backend.sharding.program import Plan
from meta_backend.sharding.split_state import (
    Choice,
    SplitRequest,
    SplitState,
    TensorInfo,
    block_along,
    check_choice,
    tensor_info,
)
from meta_backend.sharding.windows import can_split_time, make_time_plan

Answer = SplitState | Mapping[str, Any] | Mirrored | SplitRequest
SplitFunction = Callable[[TensorInfo, int], Answer]
Policy = str | os.PathLike[str] | Mapping[str, Answer] | SplitFunction | Mirrored | SplitRequest


class Sharding:
    """One policy applied to one set of weights. A weight's placement is fixed by the first graph that uses it."""

    def __init__(
        self, policy: Policy, weights: Mapping[str, TensorType], input_names: Collection[str], devices: int
    ) -> None:
        if clash := weights.keys() & set(input_names):
            raise PolicyError(f"{min(clash)!r} names both a weight and an input; rename one")
        self.preset = policy if isinstance(policy, str) and policy in PRESETS else None
        self.reason = ""
        self.ratios: Sequence[float] = (1.0,) * devices
        """The shares of each split that gives neither sizes nor ratios."""
        self._weights = weights
        self._devices = devices
        self._function = _split_function(MIRRORED if self.preset else policy, weights, input_names)
        # Asked now, so that a mistake is reported before anything is traced or loaded.
        self._choices = {name: self._ask(name, found, is_input=False) for name, found in weights.items()}
        self._fixed: dict[str, Placement] = {}

    def plan(self, graph: Graph, repeatable: bool = False) -> Plan:
        """If `repeatable`, the `time` preset leaves all to the first device, so that their number changes no bit."""
        alone = repeatable and self.preset == "time"
        plan = self.try_plan(graph, [rank == 0 for rank in range(self._devices)] if alone else self.ratios)
        self._fixed |= {name: plan.placements[name] for name, _ in graph.weights}
        return plan

    def try_plan(self, graph: Graph, ratios: Sequence[float]) -> Plan:
        """The plan under other ratios. It fixes no placement."""
        if self.preset == "auto":
            self.preset, self.reason = choose_preset(graph, self._devices)
        if self.preset == "time" and can_split_time(graph):
            return make_time_plan(graph, ratios)
        types = {name: TensorType(value.shape, value.dtype) for name, value in graph.inputs.items()}
        choices = {name: self._ask(name, found, is_input=True) for name, found in types.items()}
        if self.preset == "batch":
            choices.update({name: SplitRequest(0) for name, found in types.items() if found.shape})
        new = [name for name, _ in graph.weights if name not in self._fixed]
        choices.update({name: self._choices[name] for name in new})

        needs_families = new or any(isinstance(choice, SplitRequest) for choice in choices.values())
        families = find_families(graph) if needs_families else {}
        if new and self.preset == "tensor":
            choices.update({name: cut for name, cut in tensor_splits(graph, families).items() if name in choices})
        placements = _with_sizes(choices, {**self._weights, **types}, graph, families, tuple(ratios))
        return make_plan(graph, {**self._fixed, **placements}, tuple(range(self._devices)))

    def _ask(self, name: str, found: TensorType, is_input: bool) -> Choice:
        answer = self._function(tensor_info(name, found, is_input), self._devices)
        return check_choice(answer, name, found, self._devices)


def _split_function(policy: Policy, weights: Mapping[str, TensorType], input_names: Collection[str]) -> SplitFunction:
    if isinstance(policy, str | os.PathLike):
        if not os.path.exists(policy):
            nearest = "".join(f" (did you mean {m!r}?)" for m in difflib.get_close_matches(str(policy), PRESETS, n=1))
            raise PolicyError(f"policy {str(policy)!r} is neither a file nor one of {', '.join(PRESETS)}{nearest}")
        policy = read_policy_file(policy)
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


def _with_sizes(
    choices: Mapping[str, Choice],
    types: Mapping[str, TensorType],
    graph: Graph,
    families: Mapping[Dimension, Family],
    default_ratios: tuple[float, ...],
) -> dict[str, Placement]:
    """Give sizes to the splits that have none, one family at a time so that its members are cut alike."""
    values: dict[str, Value] = {value.name: value for value in (*graph.inputs.values(), *graph.weights.values())}
    placements: dict[str, Placement] = {}
    devices = len(default_ratios)
    pending: dict[tuple[Family, tuple[float, ...]], list[tuple[str, int]]] = {}
    for name, choice in choices.items():
        if devices == 1:
            placements[name] = MIRRORED
        elif isinstance(choice, SplitRequest):
            key = (families[values[name], choice.dim], choice.ratios or default_ratios)
            pending.setdefault(key, []).append((name, choice.dim))
        else:
            placements[name] = choice

    loads = [0.0] * devices
    for (family, ratios), members in pending.items():
        blocks = (types[name].shape[dim] // block_along(types[name], dim) for name, dim in members)
        pieces = math.gcd(family.pieces, *blocks) or 1
        if family.boundaries:
            allowed = frozenset.intersection(*family.boundaries)
            shares = snap((at for at in allowed if (at * pieces).denominator == 1), ratios)
        else:
            shares = [Fraction(count, pieces) for count in share_out(pieces, ratios, loads)]
        for name, dim in members:
            placements[name] = Split(dim, (tuple(int(share * types[name].shape[dim]) for share in shares),))
        weight_bytes = sum(values[name].nbytes for name, _ in members if name not in graph.inputs)
        loads = [load + float(share) * weight_bytes for load, share in zip(loads, shares, strict=True)]
    return placements
