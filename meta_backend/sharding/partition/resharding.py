"""The programs of one group while they are planned, and the moves that bring a tensor into the form an op wants."""

import dataclasses

import numpy as np

from meta_backend.ir.arguments import resized
from meta_backend.ir.graph import Node, Value
from meta_backend.sharding.placement import (
    MIRRORED,
    PARTIAL,
    Group,
    Overlapping,
    Placement,
    Split,
    indices_in,
    local_shapes,
    positions,
)  # fmt: skip
from meta_backend.sharding.program import Collective, CollectiveKind, Program, Reason


class Resharder:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.programs = [Program() for _ in group]
        self.forms: dict[Value, dict[Placement, list[Value]]] = {}
        """Every form in which a value exists so far, with each device's part. The first is its own."""
        self.labels: dict[Value, str] = {}
        """The weight or input that each value last came from."""

    def add_form(self, value: Value, placement: Placement) -> list[Value]:
        shapes = local_shapes(value.shape, placement, len(self.group))
        parts = [Value(shape, value.dtype, value.name) for shape in shapes]
        self.forms.setdefault(value, {})[placement] = parts
        return parts

    def own(self, value: Value) -> Placement:
        return next(iter(self.forms[value]))

    def cost(self, value: Value, wanted: Placement) -> int:
        """Bytes that cross between devices to make that form."""
        forms = self.forms[value]
        if wanted in forms or MIRRORED in forms:
            return 0
        if PARTIAL in forms:
            return value.nbytes * (1 if isinstance(wanted, Split) else 2)
        lent = self._lent(value, wanted)
        return value.nbytes if lent is None else value.nbytes * len(lent) // max(value.shape[self._split(value).dim], 1)

    def parts(self, value: Value, wanted: Placement, reason: Reason) -> list[Value]:
        forms = self.forms[value]
        if wanted in forms:
            return forms[wanted]
        if PARTIAL in forms and not isinstance(wanted, Overlapping):
            # Dropping the partial form keeps later ops from reducing the same sum again.
            if isinstance(wanted, Split):
                return self._exchange("reduce_scatter", value, forms.pop(PARTIAL), wanted, wanted, reason)
            return self._exchange("all_reduce", value, forms.pop(PARTIAL), wanted, None, reason)
        if not isinstance(wanted, Split | Overlapping):
            return self._exchange("all_gather", value, forms[self._split(value)], wanted, self._split(value), reason)
        if MIRRORED not in forms and PARTIAL not in forms and (lent := self._lent(value, wanted)) is not None:
            return self._borrow(value, wanted, lent, reason)
        wholes, parts = self.parts(value, MIRRORED, reason), self.add_form(value, wanted)
        for member, (whole, part) in enumerate(zip(wholes, parts, strict=True)):
            self.programs[member].add(
                Node("slice", (whole,), part, {"dim": wanted.dim, "ranges": wanted.ranges(member)})
            )
        return parts

    def _split(self, value: Value) -> Split:
        own = self.own(value)
        assert isinstance(own, Split)
        return own

    def _exchange(
        self, kind: CollectiveKind, value: Value, sources: list[Value], wanted: Placement, split: Split | None,
        reason: Reason,
    ) -> list[Value]:  # fmt: skip
        results = self.add_form(value, wanted)
        if value.nbytes:
            for program, source, result in zip(self.programs, sources, results, strict=True):
                program.steps.append(Collective(kind, self.group, source, result, split, self.labels[value], reason))
        return results

    def _lent(self, value: Value, wanted: Placement) -> np.ndarray | None:
        """The rows that a device wants from another, owner by owner. None if gathering all is about as cheap."""
        held = self._split(value)
        if not isinstance(wanted, Split | Overlapping) or wanted.dim != held.dim or not value.nbytes:
            return None
        owners, _ = positions(held)
        is_lent = np.zeros(len(owners), bool)
        for member in range(len(self.group)):
            rows = indices_in(wanted.ranges(member))
            is_lent[rows[owners[rows] != member]] = True
        lent = np.flatnonzero(is_lent)
        return lent[np.argsort(owners[lent], kind="stable")] if 2 * len(lent) <= len(owners) else None

    def _borrow(self, value: Value, wanted: Split | Overlapping, lent: np.ndarray, reason: Reason) -> list[Value]:
        """Gather only the `lent` rows, such as halos."""
        held, dim, members = self._split(value), wanted.dim, range(len(self.group))
        (owners, places), mine = positions(held), self.forms[value][held]

        def take(member: int, sources: tuple[Value, ...], indices: np.ndarray, result: Value) -> None:
            attrs = {"dim": dim, "indices": indices.astype(np.int32), "fill": 0.0}
            self.programs[member].add(Node("take", sources, result, attrs))

        edges = Value(resized(value.shape, dim, len(lent)), value.dtype)
        self.labels[edges] = self.labels[value]
        offered = self.add_form(edges, Split(dim, (tuple(np.bincount(owners[lent], minlength=len(mine)).tolist()),)))
        for member in members:
            take(member, (mine[member],), places[lent[owners[lent] == member]], offered[member])
        gathered = self.parts(edges, MIRRORED, dataclasses.replace(reason, edges_only=True))

        in_edges = np.zeros(len(owners), int)
        in_edges[lent] = np.arange(len(lent))
        parts = self.add_form(value, wanted)
        for member in members:
            rows, size = indices_in(wanted.ranges(member)), mine[member].shape[dim]
            indices = np.where(owners[rows] == member, places[rows], size + in_edges[rows])
            if np.array_equal(indices, np.arange(size)):
                parts[member] = mine[member]
            else:
                take(member, tuple(v for v in (mine[member], gathered[member]) if v.nbytes), indices, parts[member])
        return parts
