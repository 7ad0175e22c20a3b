"""What there is to say of a plan: who holds which block, what moves and why, and what looks like a mistake."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rich import filesize

from meta_backend.ir.dtypes import Shape
from meta_backend.ir.primitives import GgmlOp
from meta_backend.sharding.explain.names import folded, pattern
from meta_backend.sharding.footprint import Footprint
from meta_backend.sharding.placement import Overlapping, Split
from meta_backend.sharding.program import Collective, Compute, Plan

_LARGE_RESHARD_BYTES = 256 << 10


class Blocks(NamedTuple):
    """A tensor seen along two of its dimensions, and cut wherever a device's part begins or ends."""

    label: str
    shape: Shape
    dims: tuple[int | None, int]
    """Down and across. A vector has only the second."""
    edges: tuple[list[int], list[int]]
    holders: list[list[tuple[int, ...]]]


class Move(NamedTuple):
    kind: str
    after: str
    times: int
    nbytes: int
    why: str


def _tensors(plan: Plan) -> Iterator[tuple[str | int, str, Shape]]:
    first = plan.programs[0]
    for name, part in (first.inputs | {value.name: value for value in first.weights.values()}).items():
        shape = list(part.shape)
        for dim in plan.block(0, name):
            shape[dim] = max((b for r in range(len(plan.programs)) for _, b in plan.block(r, name)[dim]), default=0)
        yield name, name, tuple(shape)
    for index, (found, _) in plan.outputs.items():
        yield index, "the result" if len(plan.outputs) == 1 else f"result {index}", found.shape


def blocks_of(plan: Plan) -> tuple[list[Blocks], list[str]]:
    """The tensors that are split, and the names of those that are not. Of like tensors, the first stands for all."""
    alike: dict[Hashable, list[tuple[str | int, str, Shape]]] = defaultdict(list)
    for key, name, shape in _tensors(plan):
        dims = tuple(sorted(plan.block(0, key)))
        owners = placed if isinstance(placed := plan.placements.get(name), Overlapping) else None
        alike[pattern(name), dims and shape, dims, owners].append((key, name, shape))
    split, whole = [], []
    for same in alike.values():
        (key, _, shape), label = same[0], folded([name for _, name, _ in same])
        if plan.block(0, key):
            split.append(_blocks(plan, key, label, shape))
        else:
            whole.append(label)
    return split, whole


def _blocks(plan: Plan, key: str | int, label: str, shape: Shape) -> Blocks:
    ranks = [r for r, program in enumerate(plan.programs) if isinstance(key, str) or key in program.outputs]
    shown = sorted(list(dict.fromkeys([*plan.block(0, key), *reversed(range(len(shape)))]))[:2])
    dims = (shown[0] if shown[1:] else None, shown[-1])

    def along(dim: int | None) -> tuple[list[int], list[set[int]]]:
        size = 1 if dim is None else shape[dim]
        held = {rank: plan.block(rank, key).get(-1 if dim is None else dim, ((0, size),)) for rank in ranks}
        edges = sorted({0, size, *itertools.chain(*itertools.chain(*held.values()))})
        return edges, [{rank for rank in ranks if any(a <= at < b for a, b in held[rank])} for at in edges[:-1]]

    (down, rows), (across, columns) = map(along, dims)
    return Blocks(label, shape, dims, (down, across), [[tuple(sorted(r & c)) for c in columns] for r in rows])


def _lies(plan: Plan, name: str) -> str:
    if name not in plan.placements:  # the input of one stage of several
        return "placed one way"
    dims = sorted(plan.block(0, name))
    return f"split along dim {' and '.join(map(str, dims))}" if dims else "mirrored"


def _is_disagreement(step: Collective) -> bool:
    reason = step.reason
    return step.kind == "all_gather" and "" not in (reason.origin, reason.rival)


def _why(plan: Plan, steps: list[Collective]) -> str:
    step, reason = steps[0], steps[0].reason
    origin, rival = (folded([getattr(each.reason, field) for each in steps]) for field in ("origin", "rival"))
    if step.kind == "send":
        return f"device {step.group[1]} has the layers that follow"
    if step.kind == "halo_exchange":
        return f"{reason.op} reads across the cuts of dim {reason.dim}; only those edges move"
    if step.kind == "all_to_all":
        return f"{reason.op} needs it split along dim {reason.dim}" + (f", as {rival} is" if rival else "")
    if step.kind != "all_gather":
        return f"each device has one term of a sum, and {reason.op} needs the total"
    assert isinstance(step.split, Split)
    if _is_disagreement(step) and reason.origin != reason.rival:
        return f"{origin} is {_lies(plan, reason.origin)}, but {rival} is {_lies(plan, reason.rival)}"
    return f"{reason.op} needs all of dim {step.split.dim}" + (f", which {origin} splits" if origin else "")


def moves_of(plan: Plan) -> list[Move]:
    alike: dict[Hashable, list[Collective]] = defaultdict(list)
    for step in plan.collectives:
        reason, axis = step.reason, _axis_of(plan, step)
        names = tuple(map(pattern, (step.label, reason.origin, reason.rival)))
        alike[step.kind + axis, names, reason.op, step.whole.nbytes, step.kind == "send" and step.group].append(step)
    return [
        Move(key[0], folded([step.label for step in same]), len(same), same[0].whole.nbytes, _why(plan, same))  # type: ignore[index]
        for key, same in alike.items()
    ]


def _axis_of(plan: Plan, step: Collective) -> str:
    first, second = ([member for _, member in plan.along_axes(rank)] for rank in step.group[:2])
    return f" on axis {[a == b for a, b in zip(first, second, strict=True)].index(False)}" if plan.inner else ""


def unruled_ops(plan: Plan) -> list[str]:
    """ggml's own ops that every device repeats on whole operands."""
    counts = Counter[str]()
    for program in plan.programs:
        nodes = (node for step in program.steps if isinstance(step, Compute) for node in step.nodes)
        counts |= Counter(node.op.name for node in nodes if isinstance(node.op, GgmlOp) and not node.op.free_dims)
    return [name if count == 1 else f"{name} ({count} times)" for name, count in counts.items()]


def streaming_summary(footprints: Sequence[Footprint], names: Sequence[str]) -> str:
    """Which devices stream how much, as a clause. It is empty if none does."""
    clauses = [
        f"device {rank} ({name}) streams {each.streamed_bytes / 1e6:,.1f} MB of its "
        f"{each.bytes_of(each.weights) / 1e6:,.1f} MB of weights"
        for rank, (name, each) in enumerate(zip(names, footprints, strict=True))
        if each.streamed
    ]
    return f"{' and '.join(clauses)} from host memory in each call" if clauses else ""


def disagreements(plan: Plan) -> list[str]:
    """Large gathers, in layer after layer, that two tensors' placements force between them."""
    alike: dict[Hashable, list[Collective]] = defaultdict(list)
    for step in plan.collectives:
        if (
            _is_disagreement(step)
            and step.reason.origin != step.reason.rival
            and step.whole.nbytes >= _LARGE_RESHARD_BYTES
        ):
            alike[pattern(step.reason.origin), pattern(step.reason.rival)].append(step)
    return [
        f"the policy forces {len(same)} gathers, {filesize.decimal(sum(step.whole.nbytes for step in same))} in every "
        f"call, because {reason.origin!r} is {_lies(plan, reason.origin)} but {reason.rival!r} is "
        f"{_lies(plan, reason.rival)}, and likewise in other layers. Cut the second's inputs where the first's outputs "
        "are cut, or use the `tensor` preset"
        for same in alike.values()
        for reason in [same[0].reason]
        if len(same) > 1
    ]
