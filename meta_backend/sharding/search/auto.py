"""`auto`: plans every candidate within the memory limits, and keeps the one that is predicted to be fastest."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from meta_backend.errors import DeviceError, PolicyError
from meta_backend.ir.graph import Graph
from meta_backend.sharding.cost import Prediction, predict
from meta_backend.sharding.hardware import Hardware
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import Planner
from meta_backend.sharding.policy.presets import choose_preset, head_dimensions
from meta_backend.sharding.program import Plan
from meta_backend.sharding.search.capacity import Limit, can_stream, fit, fitted, footprints_under

# The usual choice stays unless another is predicted to beat it by this much, so that noise does not change the plan.
_MARGIN = 1.05
# `sequence` keeps the whole model on every device, so it has to beat `tensor` by more.
_SEQUENCE_MARGIN = 1.15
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


class _Option(NamedTuple):
    name: str
    presets: tuple[str, ...]
    grid: tuple[int, ...]
    only: Sequence[int] | None = None
    """The devices that get any work."""


def is_worth_choosing(graph: Graph, hosts: Sequence[int]) -> bool:
    return any(hosts) or (len(hosts) > 1 and sum(node.flops for node in graph.nodes) >= _LEAST_FLOPS)


def _two_axes(hardware: Hardware, grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Hosts by devices if the hosts are alike; otherwise the mesh's grid; otherwise the flattest and the squarest."""
    devices, runs = len(hardware.hosts), [len(list(run)) for _, run in itertools.groupby(hardware.hosts)]
    if 1 < len(runs) < devices and len(set(runs)) == 1:
        return [(len(runs), runs[0])]
    firsts = [first for first in range(2, devices) if devices % first == 0 and first**2 <= devices]
    return [grid] if len(grid) == 2 else [(first, devices // first) for first in sorted({*firsts[:1], *firsts[-1:]})]


def _options(usual: str, has_attention: bool, hardware: Hardware, grid: tuple[int, ...]) -> Iterator[_Option]:
    ranks = range(len(hardware.hosts))
    row, alone = (len(ranks),), "time" if usual == "time" else "layers"
    yield _Option(usual, (usual,), row)
    # Ties go to the first rank, which is on the driver's host if any is.
    nearest = min(ranks, key=lambda rank: -hardware.to_driver[hardware.hosts[rank]].bytes_per_second // 1e8)
    for rank in dict.fromkeys((nearest, max(ranks, key=lambda rank: hardware.speeds[rank].flops))):
        yield _Option(f"device {rank} alone", (alone,), row, [rank])
    within = (
        ("tensor", "batch") if usual in ("tensor", "batch") else () if usual == "time" else (usual, "batch", "tensor")
    )
    for preset in (*within, *["layers"] * bool(within)):
        if preset != usual:
            yield _Option(preset, (preset,), row)
    # Within a host, halving the exchanges is not worth every device reading most of the weights.
    if within and has_attention and len(set(hardware.hosts)) > 1:
        yield _Option("heads", ("heads",), row)
    if within and has_attention:
        yield _Option("sequence", ("sequence",), row)
    for axes in _two_axes(hardware, grid):
        size = f"{axes[0]} x {axes[1]}"
        if len(set(hardware.hosts)) == axes[0]:
            on_one_host: list[tuple[str, ...]] = [("layers", inner) for inner in within]
            for presets in on_one_host or [("time",)]:
                yield _Option(
                    f"{presets[-1]} on the first host alone", presets, axes if within else row, range(axes[1])
                )
        for outer, inner in itertools.product(("batch", "layers"), within):
            if outer != inner:
                yield _Option(f"{outer} by {inner}, {size}", (outer, inner), axes)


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
        finishes = prediction.finishes
        if any(map(len, plan.comm_groups)) or min(finishes) * _MARGIN >= max(finishes):
            break
        if not all(any(node.flops for node in program.nodes) for program in plan.programs):
            break  # the work does not divide, as a batch of one does not
        ratios = [ratio / finish for ratio, finish in zip(ratios, finishes, strict=True)]
    return min(tried)[1]


def fastest_layout(
    base: Layout, graph: Graph, hardware: Hardware, limits: Sequence[Limit], given_ratios: Sequence[float] | None
) -> LayoutChoice:
    """The best presets and shares for the goal of `base`. With `given_ratios`, every device gets its share.

    Layouts that stream weights are considered only if no other fits.
    """
    goal, planner = base.goal, Planner(graph)
    usual = choose_preset(graph, len(hardware.hosts))[0]
    tried: list[tuple[Candidate, Layout]] = []

    def attempt(option: _Option, may_stream: bool) -> None:
        policy = option.presets if option.presets[1:] else option.presets[0]
        layout = dataclasses.replace(Layout.of(policy, base.weights, base.input_names, option.grid), hosts=base.hosts)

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
            elif not given_ratios and goal == "latency":
                ratios = _balanced(plan_for, predicted, ratios)
            adjustable = not given_ratios and option.only is None
            shares = fit(plan_for, ratios, limits, adjustable, may_stream)
            plan = plan_for(shares)
            if given_ratios and option.name not in (usual, "tensor") and not all(p.steps for p in plan.programs):
                raise PolicyError("it leaves a device without its share")
            if may_stream:
                streamed = [each.streamed_bytes for each in fitted(footprints_under(plan, limits), limits)]
                prediction = predict(plan, hardware, streamed)
            else:
                prediction = predicted(shares)
            tried.append((Candidate(option.name, prediction), layout.with_ratios(shares)))
        except (DeviceError, PolicyError) as error:
            tried.append((Candidate(option.name, None, str(error)), layout))

    def any_fits() -> bool:
        return any(candidate.prediction for candidate, _ in tried)

    def attempt_all(may_stream: bool) -> None:
        tried.clear()
        for option in _options(usual, bool(head_dimensions(graph)), hardware, base.grid):
            if not (given_ratios and option.only):
                attempt(option, may_stream)
        if usual == "time" and not any_fits():
            attempt(_Option("tensor", ("tensor",), (len(hardware.hosts),)), may_stream)

    attempt_all(may_stream=False)
    if not any_fits() and can_stream(limits):
        attempt_all(may_stream=True)

    def seconds(candidate: Candidate) -> float:
        assert candidate.prediction
        return candidate.prediction.period if goal == "throughput" else candidate.prediction.seconds

    fitting = sorted((each for each in tried if each[0].prediction), key=lambda each: seconds(each[0]))
    if not fitting:
        raise DeviceError(next(candidate.problem for candidate, _ in tried if candidate.name == "tensor"))
    passed_over = ""
    times = {candidate.name: seconds(candidate) for candidate, _ in fitting}
    if fitting[0][0].name == "sequence" and times.get("tensor", math.inf) <= _SEQUENCE_MARGIN * times["sequence"]:
        passed_over = f"; sequence takes {times['sequence'] * 1e3:,.1f} ms, but every device would hold all the weights"
        del fitting[0]
    is_usual_close = tried[0][0].prediction and seconds(tried[0][0]) <= _MARGIN * seconds(fitting[0][0])
    winner, layout = tried[0] if is_usual_close else fitting[0]
    rival = next((candidate for candidate, _ in fitting if candidate is not winner), None)
    reason = f"{winner.name} is the only one that fits"
    if rival:
        standing = "the fastest" if winner is fitting[0][0] else "the usual choice, and within 5% of the fastest"
        reason = (
            f"for {goal}, {winner.name} is {standing}, with {_milliseconds(winner, seconds(winner))}; "
            f"{rival.name} takes {_milliseconds(rival, seconds(rival))}"
        )
    layout = dataclasses.replace(layout, reason=reason + passed_over, predicted=winner.prediction)
    return LayoutChoice(layout, [candidate for candidate, _ in tried], winner)


def _milliseconds(candidate: Candidate, seconds: float) -> str:
    assert candidate.prediction
    return f"{seconds * 1e3:,.1f} ms, and {candidate.prediction.transfer * 1e3:,.1f} ms of transfers"
