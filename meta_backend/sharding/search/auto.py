"""`auto`: plans every candidate within the memory limits, and keeps the one that is predicted to be fastest."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meta_backend.errors import DeviceError, PolicyError
from meta_backend.ir.graph import Graph
from meta_backend.sharding.cost import Prediction, predict
from meta_backend.sharding.hardware import Hardware
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.placement import Group
from meta_backend.sharding.planning import Planner
from meta_backend.sharding.policy.presets import choose_preset, head_dimensions
from meta_backend.sharding.program import Plan
from meta_backend.sharding.search.capacity import Limit, can_stream, fit, fitted, footprints_under
from meta_backend.sharding.search.laggards import Laggards, is_slow, laggards_of
from meta_backend.sharding.search.options import Option, options_for, options_within

# The usual choice stays unless another is predicted to beat it by this much, so that noise does not change the plan.
_MARGIN = 1.05
COPIES_MARGIN = 1.15
"""`sequence` and replicas keep the whole model more than once, so they have to win by this much."""
_BALANCING_ROUNDS = 3
# On one host, less work than this takes about as long as the call itself, however it is split.
_LEAST_FLOPS = 1e8


class Candidate(NamedTuple):
    name: str
    prediction: Prediction | None
    problem: str = ""


class LayoutChoice(NamedTuple):
    layout: Layout
    candidates: Sequence[Candidate] = ()
    """What `auto` compared, if it chose by cost."""
    winner: Candidate | None = None
    laggards: Sequence[Laggards] = ()
    """The devices that the winner leaves out, or uses only for their memory."""
    other_replicas: Sequence[Layout] = ()
    """If the model is to be held more than once, `layout` is that of the first replica."""

    @property
    def prediction(self) -> Prediction:
        assert self.layout.predicted
        return self.layout.predicted


class _Trial(NamedTuple):
    """What came of planning one option."""

    option: Option
    candidate: Candidate
    layout: Layout
    working: Sequence[int] = ()
    """The devices that compute or exchange anything."""
    for_memory: Sequence[int] = ()
    """The devices whose shares were raised because others overflowed."""


def is_worth_choosing(graph: Graph, hosts: Sequence[int]) -> bool:
    return any(hosts) or (len(hosts) > 1 and sum(node.flops for node in graph.nodes) >= _LEAST_FLOPS)


def _normalised(ratios: Sequence[float]) -> tuple[float, ...]:
    """Shares that add up to 1, as `fit` makes them, so that it finds the plan that balancing has made."""
    return tuple(ratios) if math.isclose(sum(ratios), 1) else tuple(ratio / sum(ratios) for ratio in ratios)


def _balanced(
    plan_for: Callable[[Sequence[float]], Plan], predicted: Callable[[Sequence[float]], Prediction], ratios: list[float]
) -> list[float]:
    """Devices that exchange nothing should finish together, the way back to the driver included."""
    tried = []
    for _ in range(_BALANCING_ROUNDS):
        plan, prediction = plan_for(ratios), predicted(ratios)
        tried.append((prediction.seconds, ratios))
        finishes = {rank: finish for rank, finish in enumerate(prediction.finishes) if ratios[rank]}
        if any(map(len, plan.comm_groups)) or min(finishes.values()) * _MARGIN >= max(finishes.values()):
            break
        if not all(plan.flops[rank] for rank in finishes):
            break  # the work does not divide, as a batch of one does not
        ratios = [ratio and ratio / finishes[rank] for rank, ratio in enumerate(ratios)]
    return min(tried)[1]


def fastest_layout(
    base: Layout, graph: Graph, hardware: Hardware, limits: Sequence[Limit], given_ratios: Sequence[float] | None,
    within: Group | None = None,
) -> LayoutChoice:  # fmt: skip
    """The best presets and shares for the goal and the demand of `base`.

    With `given_ratios`, every device gets its share. With `within`, only those devices get any, and none streams.
    Layouts that stream weights are considered only if no other fits, or if they can then do without a slow device.
    """
    goal, planner = base.goal, Planner(graph)
    usual = choose_preset(graph, len(hardware.hosts))[0]
    tried: list[_Trial] = []

    def attempt(option: Option, may_stream: bool) -> None:
        policy = option.presets if option.presets[1:] else option.presets[0]
        layout = dataclasses.replace(base.with_policy(policy, option.grid), members=option.members)

        # The last plan that `fit` tries is the one to predict.
        @functools.lru_cache(1)
        def planned(ratios: tuple[float, ...]) -> Plan:
            return planner.partition(layout.with_ratios(ratios))

        def plan_for(ratios: Sequence[float]) -> Plan:
            return planned(_normalised(ratios))

        predictions: dict[tuple[float, ...], Prediction] = {}

        def predicted(ratios: Sequence[float]) -> Prediction:
            key = _normalised(ratios)
            if key not in predictions:
                predictions[key] = predict(plan_for(ratios), hardware)
            return predictions[key]

        ratios = list(given_ratios or (speed.flops for speed in hardware.concurrent_speeds))
        try:
            if option.only is not None:
                ratios = [ratio * (rank in option.only) for rank, ratio in enumerate(ratios)]
            adjustable = not given_ratios and (option.only is None or len(option.only) > 1)
            if adjustable and goal == "latency":
                ratios = _balanced(plan_for, predicted, ratios)
            shares = fit(plan_for, ratios, limits, adjustable, may_stream)
            plan = plan_for(shares)
            if given_ratios and option.name not in (usual, "tensor") and not all(p.steps for p in plan.programs):
                raise PolicyError("it leaves a device without its share")
            if may_stream:
                streamed = [each.streamed_bytes for each in fitted(footprints_under(plan, limits), limits)]
                prediction = predict(plan, hardware, streamed)
            else:
                prediction = predicted(shares)
            working = _working(plan)
            raised = [rank for rank, share in enumerate(_normalised(ratios)) if shares[rank] > _MARGIN * share]
            candidate = Candidate(option.name, prediction)
            tried.append(_Trial(option, candidate, layout.with_ratios(shares), working, raised))
        except (DeviceError, PolicyError) as error:
            tried.append(_Trial(option, Candidate(option.name, None, str(error)), layout))

    def any_fits() -> bool:
        return any(each.candidate.prediction for each in tried)

    def attempt_all(may_stream: bool) -> None:
        tried.clear()
        for option in options_for(usual, bool(head_dimensions(graph)), hardware, base.grid):
            if not (given_ratios and option.only):
                attempt(option, may_stream)
        if usual == "time" and not any_fits():
            attempt(Option("tensor", ("tensor",), (len(hardware.hosts),)), may_stream)

    if within:
        for option in options_within(usual, bool(head_dimensions(graph)), hardware, within):
            attempt(option, may_stream=False)
        return _choice(tried, base, hardware)
    attempt_all(may_stream=False)
    if can_stream(limits) and not any_fits():
        attempt_all(may_stream=True)
    elif can_stream(limits):
        for option in [each.option for each in tried if not each.candidate.prediction]:
            if _could_stream_instead(option, hardware, limits):
                attempt(option._replace(name=f"{option.name} with streamed weights"), may_stream=True)
    return _choice(tried, base, hardware)


def _working(plan: Plan) -> list[int]:
    return [rank for rank, flops in enumerate(plan.flops) if flops or plan.comm_groups[rank]]


def _could_stream_instead(option: Option, hardware: Hardware, limits: Sequence[Limit]) -> bool:
    """Whether its devices can stream what they have no room for, and those that it leaves out are all slow."""
    if option.only is None or not can_stream([limit for limit in limits if set(limit.ranks) & set(option.only)]):
        return False
    return all(is_slow(rank, hardware) for rank in range(len(hardware.hosts)) if rank not in option.only)


def _choice(tried: Sequence[_Trial], base: Layout, hardware: Hardware) -> LayoutChoice:
    """The first of those `tried` is the usual choice."""
    goal, demand = base.goal, base.demand

    def seconds(trial: _Trial) -> float:
        if not (prediction := trial.candidate.prediction):
            return math.inf
        return prediction.period if goal == "throughput" else demand.seconds([prediction])

    def times(trial: _Trial) -> str:
        assert trial.candidate.prediction
        return f"{seconds(trial) * 1e3:,.1f} ms, and {trial.candidate.prediction.transfer * 1e3:,.1f} ms of transfers"

    fitting = sorted((each for each in tried if each.candidate.prediction), key=seconds)
    if not fitting:
        raise DeviceError(next((each for each in tried if each.option.name == "tensor"), tried[0]).candidate.problem)
    notes, first = [], fitting[0]
    as_tensor = min((seconds(each) for each in fitting if each.option.presets == ("tensor",)), default=math.inf)
    if first.option.presets == ("sequence",) and as_tensor <= COPIES_MARGIN * seconds(first):
        milliseconds = f"{seconds(first) * 1e3:,.1f} ms"
        notes.append(f"{first.option.name} takes {milliseconds}, but every device would hold all the weights")
        fitting = [each for each in fitting if each.option.presets != ("sequence",)]

    def preference(trial: _Trial) -> tuple[int, bool]:
        """A slow device that gains less than the margin is not worth its memory, nor the risk of waiting for it."""
        return sum(is_slow(rank, hardware) for rank in trial.working), trial is not tried[0]

    winner = min((each for each in fitting if seconds(each) <= _MARGIN * seconds(fitting[0])), key=preference)

    reason = f"{winner.option.name} is the only one that fits"
    if rival := next((each for each in fitting if each is not winner), None):
        if winner is fitting[0]:
            standing = "the fastest"
        elif winner is tried[0]:
            standing = "the usual choice, and within 5% of the fastest"
        else:
            standing = "within 5% of the fastest, and needs fewer slow devices"
        purpose = goal if demand.calls == 1 else f"{demand.calls} calls at a time"
        reason = (
            f"for {purpose}, {winner.option.name} is {standing}, with {times(winner)}; "
            f"{rival.option.name} takes {times(rival)}"
        )
    laggards = laggards_of(winner.working, winner.for_memory, hardware) if winner.working else []
    reason = "; ".join([reason, *notes, *map(str, laggards)])
    layout = dataclasses.replace(winner.layout, reason=reason, predicted=winner.candidate.prediction, demand=demand)
    return LayoutChoice(layout, [each.candidate for each in tried], winner.candidate, laggards)
