"""The fused attention, and rotary positions."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from meta_backend.ir.dtypes import F32, TensorType
from meta_backend.ir.graph import Cost, Node, Op, Part, Rows, Value
from meta_backend.ir.primitives.checks import require, require_float32
from meta_backend.ir.primitives.layout import join
from meta_backend.ir.ranges import Ranges, located, union
from meta_backend.ir.rule import Dims, Factor, Rule, Window, broadcast, free_but
from meta_backend.ir.tensor import Tensor

T = TypeVar("T")


class Span(NamedTuple):
    """Consecutive queries that attend to the same run of keys, such as one of several packed sequences."""

    queries: int
    first_key: int
    keys: int
    position: int = 0
    """Where the first query stands, counted from the first key."""


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(query @ key.T * scale + biases) @ value` for each head, without ever storing the scores.

    The operands are query [batch, queries, heads, width], key [batch, keys, key heads, width] and value
    [batch, keys, key heads, any width], and then those that `extras` names:

    - "mask" [batch or 1, heads or 1, queries or 1, keys] is added to the scores.
    - "relative_bias" [2 * reach + 1, heads]: row `reach + j - i` is added to the score of key j for query i. Keys that
      are further away take the first or the last row.
    - "relative_keys" and "relative_values" [2 * reach + 1, width]: that row is added to a key and to its value. Keys
      that are further away get nothing.
    """

    NAME = "attention"
    spans: tuple[Span, ...]
    """They cover the queries, in order."""
    scale: float
    extras: tuple[str, ...] = ()
    causal: bool = False
    window: int | None = None
    """A query sees only the keys that are nearer than this."""
    packed: bool = False
    """The spans are sequences of a batch."""
    blind_is_nan: bool = False
    """A query that sees no key gives NaN, as a plain softmax does, and not zeros."""

    def named(self, operands: Sequence[T]) -> dict[str, T]:
        return dict(zip(("query", "key", "value", *self.extras), operands, strict=True))

    def with_starts(self) -> Iterator[tuple[int, Span]]:
        """Each span, after the row of its first query."""
        return zip(itertools.accumulate((span.queries for span in self.spans), initial=0), self.spans, strict=False)

    @property
    def reach(self) -> tuple[float, float]:
        """How many keys a query sees before its own position, and how many after."""
        before = math.inf if self.window is None else self.window - 1
        return before, 0 if self.causal else before

    def offsets(self, span: Span) -> tuple[np.ndarray, np.ndarray]:
        """For each query and key of a span, the key's position less the query's, and whether that hides the key."""
        offsets = np.arange(span.keys) - np.arange(span.position, span.position + span.queries)[:, None]
        return offsets, (offsets < -self.reach[0]) | (offsets > self.reach[1])

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        require_float32(*operands)
        shapes = self.named([value.shape for value in operands])
        (batch, queries, heads, width), (_, keys, key_heads, _) = shapes["query"], shapes["key"]
        require(shapes["key"] == (batch, keys, key_heads, width), "keys like its queries")
        require(shapes["value"][:3] == shapes["key"][:3], "a value for each key")
        require(not heads or heads % key_heads == 0, "equally many heads for each key head")
        require(sum(span.queries for span in self.spans) == queries, "spans that cover its queries")
        require(all(0 <= span.first_key <= keys - span.keys for span in self.spans), "spans within its keys")
        if "mask" in shapes:
            scores = (batch, heads, queries, keys)
            require(
                np.broadcast_shapes(shapes["mask"], scores) == scores and shapes["mask"][3] == keys, "a fitting mask"
            )
        return [TensorType((batch, queries, heads, shapes["value"][3]), F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        results = [self._attend(self.named(arrays), start, span) for start, span in self.with_starts()]
        return [np.concatenate(results, 1)]

    def _attend(self, given: dict[str, np.ndarray], start: int, span: Span) -> np.ndarray:
        rows, columns = slice(start, start + span.queries), slice(span.first_key, span.first_key + span.keys)
        query = given["query"][:, rows].swapaxes(1, 2) * self.scale
        group = query.shape[1] // given["key"].shape[2]
        key, value = (np.repeat(given[name][:, columns].swapaxes(1, 2), group, 1) for name in ("key", "value"))
        offsets, is_hidden = self.offsets(span)

        def nearby(table: np.ndarray) -> np.ndarray:
            reach = len(table) // 2
            return np.where((abs(offsets) <= reach)[..., None], table[offsets.clip(-reach, reach) + reach], 0)

        scores = query @ key.swapaxes(2, 3) + np.where(is_hidden, -np.inf, 0)
        if (mask := given.get("mask")) is not None:
            scores = scores + mask[:, :, rows if mask.shape[2] > 1 else slice(None), columns]
        if (table := given.get("relative_bias")) is not None:
            scores = scores + table[(offsets + len(table) // 2).clip(0, len(table) - 1)].transpose(2, 0, 1)
        if "relative_keys" in given:
            scores = scores + np.einsum("bhid,ijd->bhij", query, nearby(given["relative_keys"]))
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min))
        total = weights.sum(-1, keepdims=True)
        weights /= total if self.blind_is_nan else np.maximum(total, 1)
        mixed = weights @ value
        if "relative_values" in given:
            mixed = mixed + np.einsum("bhij,ijd->bhid", weights, nearby(given["relative_values"]))
        return mixed.swapaxes(1, 2)

    def rule(self, node: Node) -> Rule:
        """A step of the heads is one key head with its queries. If there is only one, every device has it."""
        shapes = self.named([value.shape for value in node.inputs])
        (size, queries, count, _), (_, keys, key_heads, _) = shapes["query"], shapes["key"]
        is_lone = key_heads == 1 < count
        batch, rows = Factor("batch"), Factor("positions")
        heads = Factor("heads", 1 if is_lone else count // max(key_heads, 1))
        columns = rows if keys == queries else None
        of_keys = (batch, columns, None if is_lone else Factor("heads"), None)
        dims: dict[str, Dims] = {"query": (batch, rows, heads, None), "key": of_keys, "value": of_keys}
        dims |= {"relative_bias": (None, heads), "relative_keys": (None, None), "relative_values": (None, None)}
        if "mask" in shapes:
            is_full = [found == full for found, full in zip(shapes["mask"], (size, count, queries), strict=False)]
            leading = [factor if full else None for factor, full in zip((batch, heads, rows), is_full, strict=True)]
            dims["mask"] = (*leading, columns if self.packed else None)
        return Rule(
            tuple(dims[name] for name in shapes),
            dims["query"],
            windows=(Window(1),),
            seams={rows.name: (*(start for start, _ in self.with_starts()), queries)} if self.packed else {},
            growing=rows.name if self.causal and self.window is None and len(self.spans) == 1 else None,
            shared=(1, 2) if is_lone else (),
        )

    def part(self, node: Node, dim: int, rows: Ranges) -> Part:
        spans = [
            self.narrowed(span, max(first - start, 0), min(last - start, span.queries))
            for first, last in rows
            for start, span in self.with_starts()
            if first < start + span.queries and start < last
        ]
        seen = union((span.first_key, span.first_key + span.keys) for span in spans)
        reads: dict[str, Rows] = {"query": (1, rows), "key": (1, seen), "value": (1, seen), "mask": (3, seen)}
        operands = self.named(node.inputs)
        if "mask" in operands and operands["mask"].shape[2] > 1:
            # A part is cut along one dimension, so a mask with a row for each query keeps all the keys.
            reads = {"query": (1, rows), "mask": (2, rows)}
        else:
            spans = [
                span._replace(first_key=located(seen, ((span.first_key, span.first_key + 1),))[0][0]) for span in spans
            ]
        return Part(dataclasses.replace(self, spans=tuple(spans)), rows, [reads.get(name) for name in operands])

    def narrowed(self, span: Span, start: int, stop: int) -> Span:
        """Those queries of a span, with only the keys that they can see, but at least one."""
        first = int(min(max(span.position + start - self.reach[0], 0), span.keys - 1))
        last = int(max(min(span.position + stop + self.reach[1], span.keys), first + 1))
        return Span(stop - start, span.first_key + first, last - first, span.position + start - first)

    def cost(self, node: Node) -> Cost:
        batch, _, heads, width = node.inputs[0].shape
        pairs = sum(map(self._visible_pairs, self.spans))
        return Cost(2 * batch * heads * pairs * (width + node.output.shape[3]), 0.7)

    def _visible_pairs(self, span: Span) -> int:
        if not self.causal and self.window is None:
            return span.queries * span.keys
        positions = span.position + np.arange(span.queries)
        counts = np.minimum(positions + self.reach[1] + 1, span.keys) - np.maximum(positions - self.reach[0], 0)
        return int(counts.clip(0).sum())


@dataclass(frozen=True)
class Rope(Op):
    """Rotates the pairs of x's last dimension, from the operands (x, cos, sin).

    A pair is `interleaved`, or else half the width apart. The tables have one shape, whose leading dimensions
    broadcast to x's. Their last has an entry for each pair, or one for each element.
    """

    NAME = "rope"
    interleaved: bool = False

    def _sides(self, width: int) -> tuple[slice, slice]:
        """The first elements of the pairs, and the second ones."""
        if self.interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(width // 2), slice(width // 2, None)

    def _rotated(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        """The two sides of the result. It works on arrays and on traced tensors."""
        x, cos, sin = operands
        width = x.shape[-1]

        def sides(each: Any) -> list[Any]:
            return [each[..., side] if each.shape[-1] == width else each for side in self._sides(width)]

        (a, b), (cos_a, cos_b), (sin_a, sin_b) = sides(x), sides(cos), sides(sin)
        return a * cos_a - b * sin_a, b * cos_b + a * sin_b

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        x, cos, sin = operands
        require_float32(*operands)
        require(x.shape[-1] % 2 == 0 and cos.shape[-1] in (x.shape[-1], x.shape[-1] // 2), "an angle for each pair")
        leading = np.broadcast_shapes(x.shape[:-1], cos.shape[:-1])
        require(cos.shape == sin.shape and leading == x.shape[:-1], "tables that broadcast to x")
        return [TensorType(x.shape, F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [np.stack(self._rotated(arrays), -1 if self.interleaved else -2).reshape(arrays[0].shape)]

    def rule(self, node: Node) -> Rule:
        x, cos, _ = node.inputs
        dims, tables = free_but(len(x.shape), len(x.shape) - 1), (*broadcast(cos.shape[:-1], x.shape[:-1]), None)
        return Rule((dims, tables, tables), dims)

    def decompose(self, operands: Sequence[Tensor]) -> Tensor:
        sides = [side[..., None] if self.interleaved else side for side in self._rotated(operands)]
        return join(sides, sides[0].ndim - 1).reshape(operands[0].shape)
