"""The programs of one group while they are written, and the steps that bring a tensor into another placement."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from meta_backend.ir.dtypes import Shape, resized
from meta_backend.ir.graph import Node, Op, Value, make_node
from meta_backend.ir.primitives import Reshape, Slice, Transpose
from meta_backend.ir.ranges import Ranges, length_of, located, within
from meta_backend.ir.runs import Run, runs_over
from meta_backend.sharding.partition.routes import find_route
from meta_backend.sharding.placement import MIRRORED, PARTIAL, Cut, Group, Held, Placement, Split, local_shapes
from meta_backend.sharding.program import Collective, CollectiveKind, Program, Reason


def _runs_of_equal_pieces(sizes: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The start and stop of each run, and its number of pieces. One transpose moves them all, however many they are."""
    start = 0
    for size, equal in itertools.groupby(filter(None, sizes)):
        count = len(list(equal))
        yield start, start + count * size, count
        start += count * size


class Resharder:
    """`needed_whole` has the values that some op needs mirrored. One gather then serves all of their other uses too."""

    def __init__(self, group: Group, needed_whole: Collection[Value]) -> None:
        self.group, self._needed_whole = group, needed_whole
        self._members = range(len(group))
        self.programs = [Program() for _ in group]
        self.parts: dict[Value, dict[Placement, list[Value]]] = {}
        """For every placement in which a value exists so far, each member's part."""
        self.labels: dict[Value, str] = {}
        """The weight or input that each value last came from."""

    def add_parts(self, value: Value, placement: Placement) -> list[Value]:
        shapes = local_shapes(value.shape, placement, len(self.group))
        parts = [Value(shape, value.dtype, value.name) for shape in shapes]
        self.parts.setdefault(value, {})[placement] = parts
        return parts

    def reshard(self, value: Value, wanted: Placement, reason: Reason) -> list[Value]:
        """Each member's part of `value` in the `wanted` placement."""
        existing = self.parts[value]
        if wanted in existing:
            return existing[wanted]
        kind, source, _ = find_route(value, existing, wanted, len(self.group))
        if kind == "local":
            return self._slice_locally(value, source, wanted)
        if value in self._needed_whole or kind in ("all_reduce", "all_gather"):
            kind = "all_reduce" if source == PARTIAL else "all_gather"
            self._move(kind, value, source, MIRRORED, source if isinstance(source, Split) else None, reason)
            return self.reshard(value, wanted, reason)
        assert isinstance(wanted, Cut)
        if kind == "reduce_scatter" and isinstance(wanted, Split):
            return self._move(kind, value, source, wanted, wanted, reason)
        assert isinstance(source, Split)
        exchange = self._all_to_all if kind == "all_to_all" else self._exchange_halos
        existing[wanted] = exchange(value, source, wanted, Reason(reason.op, reason.origin, reason.rival, wanted.dim))
        return existing[wanted]

    def send(self, value: Value, sender: int, receiver: int, label: str, reason: Reason) -> None:
        sent = self.parts[value][Held(frozenset({sender}))][sender]
        received = self.add_parts(value, Held(frozenset({receiver})))[receiver]
        group = self.group[sender], self.group[receiver]
        for member, ends in (
            (sender, (sent, Value((0,), value.dtype))),
            (receiver, (Value((0,), value.dtype), received)),
        ):
            self.programs[member].steps.append(Collective("send", group, *ends, None, label, reason))

    def _emit(self, member: int, op: Op, *operands: Value) -> Value:
        node = make_node(op, *operands)
        self.programs[member].add(node)
        return node.output

    def _rows(self, member: int, sources: Sequence[Value], dim: int, rows: Ranges) -> Value:
        """Those rows of one tensor, or of two laid end to end."""
        runs = runs_over(rows)
        if runs == (Run(0, sources[0].shape[dim]),):
            return sources[0]
        return self._emit(member, Slice(dim, runs), *sources)

    def _slice_locally(self, value: Value, source: Placement, wanted: Placement) -> list[Value]:
        sources, parts = self.parts[value][source], self.add_parts(value, wanted)
        for member, part in enumerate(parts):
            if 0 in part.shape:
                continue
            if not isinstance(wanted, Cut):
                parts[member] = sources[member]
                continue
            rows = wanted.ranges(member)
            if isinstance(source, Cut) and source.dim == wanted.dim:
                rows = located(source.ranges(member), rows)
            runs = runs_over(rows)
            if runs == (Run(0, sources[member].shape[wanted.dim]),):
                parts[member] = sources[member]
            else:
                self.programs[member].add(Node(Slice(wanted.dim, runs), (sources[member],), (part,)))
        return parts

    def _move(
        self,
        kind: CollectiveKind,
        value: Value,
        source: Placement,
        wanted: Placement,
        split: Split | None,
        reason: Reason,
    ) -> list[Value]:
        # Dropping the partial parts keeps later ops from reducing the same sum again.
        sources = self.parts[value].pop(PARTIAL) if source == PARTIAL else self.parts[value][source]
        results = self.add_parts(value, wanted)
        for program, part, result in zip(self.programs, sources, results, strict=True):
            if value.nbytes:
                program.steps.append(Collective(kind, self.group, part, result, split, self.labels[value], reason))
        return results

    def _exchange(
        self,
        kind: CollectiveKind,
        value: Value,
        sources: Sequence[Value],
        counts: Sequence[Sequence[int]],
        reason: Reason,
    ) -> list[Value]:
        results, label, table = [], self.labels[value], tuple(map(tuple, counts))
        for member, (program, source) in enumerate(zip(self.programs, sources, strict=True)):
            results.append(Value(resized(source.shape, 0, sum(row[member] for row in counts)), value.dtype))
            program.steps.append(Collective(kind, self.group, source, results[-1], None, label, reason, table))
        return results

    def _exchange_halos(self, value: Value, held: Split, wanted: Cut, reason: Reason) -> list[Value]:
        """Each member gets the rows that it lacks from the neighbours that have them."""
        dim, own = held.dim, self.parts[value][held]
        lent = [
            [() if owner == user else located(held.ranges(owner), wanted.ranges(user)) for user in self._members]
            for owner in self._members
        ]

        def swapped(member: int, x: Value) -> Value:
            """Rows are exchanged along the first dimension."""
            order = [{0: dim, dim: 0}.get(each, each) for each in range(len(x.shape))]
            return self._emit(member, Transpose(tuple(order)), x) if dim else x

        edges = [swapped(owner, self._rows(owner, [own[owner]], dim, sum(lent[owner], ()))) for owner in self._members]
        counts = [list(map(length_of, row)) for row in lent]
        parts = []
        for user, arrived in enumerate(self._exchange("halo_exchange", value, edges, counts, reason)):
            borrowed = (within(held.ranges(owner), lent[owner][user]) for owner in self._members)
            rows = located(sum(borrowed, held.ranges(user)), wanted.ranges(user))
            parts.append(self._rows(user, [own[user], swapped(user, arrived)], dim, rows))
        return parts

    def _all_to_all(self, value: Value, held: Split, wanted: Cut, reason: Reason) -> list[Value]:
        """Each member cuts its part along the wanted dimension, and each joins what it gets along the held one."""
        own, size = self.parts[value][held], value.shape[wanted.dim]
        counts = [[math.prod(part.shape) // size * rows for rows in wanted.sizes()] for part in own]
        packed = []
        for owner, part in enumerate(own):
            by_user = self._rows(owner, [part], wanted.dim, sum(wanted.pieces, ()))
            packed.append(self._packed(owner, by_user, wanted.dim, wanted.sizes()))
        parts = []
        in_order = located(sum(held.pieces, ()), ((0, value.shape[held.dim]),))
        for user, arrived in enumerate(self._exchange("all_to_all", value, packed, counts, reason)):
            shape = resized(value.shape, wanted.dim, wanted.sizes()[user])
            by_owner = self._unpacked(user, arrived, shape, held.dim, held.sizes())
            parts.append(self._rows(user, [by_owner], held.dim, in_order))
        return parts

    def _packed(self, member: int, x: Value, dim: int, sizes: Sequence[int]) -> Value:
        """The pieces of those sizes along `dim`, each flattened, end to end."""
        if not x.nbytes:
            return Value((0,), x.dtype)
        outer, flat = math.prod(x.shape[:dim]), []
        for start, stop, count in _runs_of_equal_pieces(sizes):
            run = self._rows(member, [x], dim, ((start, stop),))
            flat.append(self._swapped(member, run, outer, count, (math.prod(run.shape),)))
        return self._join(member, flat, 0)

    def _unpacked(self, member: int, flat: Value, shape: Shape, dim: int, sizes: Sequence[int]) -> Value:
        """The tensor of that shape which `_packed` turns into `flat`."""
        if not flat.nbytes:
            return Value(shape, flat.dtype)
        outer, per_row, runs = math.prod(shape[:dim]), math.prod(shape) // shape[dim], []
        for start, stop, count in _runs_of_equal_pieces(sizes):
            run = self._rows(member, [flat], 0, ((start * per_row, stop * per_row),))
            runs.append(self._swapped(member, run, count, outer, resized(shape, dim, stop - start)))
        return self._join(member, runs, dim)

    def _swapped(self, member: int, x: Value, first: int, second: int, shape: Shape) -> Value:
        """`x` as [first, second, the rest], with those two swapped, in a new shape."""
        if first > 1 and second > 1:
            x = self._emit(member, Reshape((first, second, math.prod(x.shape) // (first * second))), x)
            x = self._emit(member, Transpose((1, 0, 2)), x)
        return self._emit(member, Reshape(shape), x)

    def _join(self, member: int, pieces: Sequence[Value], dim: int) -> Value:
        if len(pieces) == 1:
            return pieces[0]
        halves = [self._join(member, half, dim) for half in (pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :])]
        return self._rows(member, halves, dim, ((0, sum(half.shape[dim] for half in halves)),))
