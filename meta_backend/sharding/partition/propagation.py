"""Chooses a strategy for every node: forwards from the weights and inputs, and then backwards from the uses.

Both directions remember what they made of a repeated block, given the placements at its edges, and reuse it.
"""

import functools
import operator
from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meta_backend.errors import PolicyError
from meta_backend.ir.blocks import Block
from meta_backend.ir.dtypes import resized
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.primitives import Attention, Conv, Matmul, Reduce, Reshape, Slice
from meta_backend.ir.rule import Rule
from meta_backend.sharding.alignment import even_split
from meta_backend.sharding.partition.annotations import Annotations, TokenSplit
from meta_backend.sharding.partition.outline import Outline
from meta_backend.sharding.partition.routes import find_route
from meta_backend.sharding.partition.strategies import OpStrategy, following, giving, sliced_in_place, whole
from meta_backend.sharding.partition.tokens import TOKENS, by_rows, row_dimension, share_attention
from meta_backend.sharding.placement import MIRRORED, NOWHERE, PARTIAL, Cut, Group, Held, Placement, Split, covering
from meta_backend.sharding.program import Collective


class Decision(NamedTuple):
    """How this axis divides a node, or a collective of an earlier axis."""

    step: Node | Collective
    strategy: OpStrategy

    @property
    def operands(self) -> Sequence[Value]:
        return self.step.inputs if isinstance(self.step, Node) else (self.step.source,)


@dataclass(frozen=True, eq=False)
class BlockStrategy:
    """The decisions for every block of one kind whose edges lie alike. They speak of the values of `example`."""

    example: Block
    decisions: Sequence[Decision]

    @functools.cached_property
    def needed_whole(self) -> set[Value]:
        return needed_whole(self.decisions)


class BlockDecision(NamedTuple):
    block: Block
    strategy: BlockStrategy


Decisions = Sequence[Decision | BlockDecision]
_State = tuple[tuple[Placement, ...], bool]
"""The placements that a value has had, and whether it was made cut or partial."""


def needed_whole(decisions: Decisions) -> set[Value]:
    """The values that some step reads mirrored. Those that stay within a repeated block are left out."""
    found = set()
    for each in decisions:
        if isinstance(each, Decision):
            uses = zip(each.operands, each.strategy.operands, strict=True)
            found.update([value for value, placement in uses if placement is MIRRORED])
        else:
            edges = zip(each.block.edges, each.strategy.example.edges, strict=True)
            found.update([value for value, counterpart in edges if counterpart in each.strategy.needed_whole])
    return found


class ForwardPropagation:
    """Gives each node the strategy that moves the fewest bytes, given how its operands lie by then."""

    def __init__(self, annotations: Annotations, members: int) -> None:
        self._annotations, self._members = annotations, members
        self.decisions: list[Decision | BlockDecision] = []
        self._placements: dict[Value, list[Placement]] = {}
        """Every placement that a value has had so far. The first is the one in which it was made."""
        self._cut_or_partial: set[Value] = set()
        self._known_blocks: dict[Hashable, tuple[BlockStrategy, list[_State]]] = {}

    def run(self, source: Outline) -> Generator[tuple[Group, Placement | None], Placement, None]:
        """At a collective of an earlier axis, its members must agree on how this axis divides its tensor."""
        for leaf in (*source.program.inputs.values(), *source.program.weights.values()):
            self._define(leaf, self._annotations.placements.get(leaf.name, MIRRORED))
        for item in source.items(apart=self._annotations.handovers):
            if isinstance(item, Node):
                self._place(item)
            elif isinstance(item, Block):
                self._place_block(item)
            else:
                self._place_collective(item, (yield item.group, self._offer(item)))

    def results(self, outputs: Mapping[int, Value]) -> dict[int, Placement]:
        """Where each output is to end up."""
        made = {index: self._placement(value) for index, value in outputs.items()}
        reduced = {index: MIRRORED if each == PARTIAL else each for index, each in made.items()}
        return {**reduced, **self._annotations.results}

    def _place_block(self, block: Block) -> None:
        stages, gathered = self._annotations.stages, self._annotations.gathered
        before = tuple(map(self._state, block.inputs))
        key = (
            block.kind,
            before,
            tuple(map(stages.get, block.nodes)) if stages else (),
            tuple([value.name in gathered for value in block.inputs]) if gathered else (),
        )
        if key not in self._known_blocks:
            inner = ForwardPropagation(self._annotations, self._members)
            inner._restore(block.inputs, before)
            for node in block.nodes:
                inner._place(node)
            decisions = [each for each in inner.decisions if isinstance(each, Decision)]
            self._known_blocks[key] = BlockStrategy(block, decisions), list(map(inner._state, block.edges))
        strategy, after = self._known_blocks[key]
        self._restore(block.edges, after)
        self.decisions.append(BlockDecision(block, strategy))

    def _state(self, value: Value) -> _State:
        return tuple(self._placements[value]), value in self._cut_or_partial

    def _restore(self, values: Sequence[Value], states: Sequence[_State]) -> None:
        for value, (placements, is_cut_or_partial) in zip(values, states, strict=True):
            self._placements[value] = list(placements)
            if is_cut_or_partial:
                self._cut_or_partial.add(value)

    def _place_collective(self, step: Collective, agreed: Placement) -> None:
        is_send = step.kind == "send"
        source = MIRRORED if is_send and not step.source.nbytes else agreed
        result = MIRRORED if is_send and not step.result.nbytes else agreed
        self._placements.setdefault(step.source, [source])
        self._use(step.source, source)
        self._define(step.result, result)
        self.decisions.append(Decision(step, OpStrategy([source], result)))

    def _define(self, value: Value, placement: Placement) -> None:
        self._placements[value] = [placement]
        if placement is not MIRRORED:
            self._cut_or_partial.add(value)

    def _placement(self, value: Value) -> Placement:
        return self._placements[value][0]

    def _offer(self, step: Collective) -> Placement | None:
        if not step.source.nbytes:
            return None
        placement, crossed_dim = (
            self._placement(step.source),
            step.split.dim if step.split else 0 if step.counts else None,
        )
        return placement if isinstance(placement, Split) and placement.dim != crossed_dim else MIRRORED

    def _place(self, node: Node) -> None:
        tokens = self._annotations.tokens
        if node in self._annotations.stages:
            self._decide(node, whole(node, Held(frozenset({self._annotations.stages[node]}))))
        elif tokens and isinstance(node.op, Attention) and self._can_share_tokens(node):
            self._place_attention(node, tokens)
        elif tokens and isinstance(node.op, tokens.first_op) and self._can_share_rows(node):
            self._adopt(node, by_rows(node, tokens.shares))
        elif self._cut_or_partial.isdisjoint(node.inputs):
            self._decide(node, whole(node))
        else:
            node = self._reduced_locally(node)
            strategy = self._cheapest(node)
            if isinstance(strategy.result, Split) and self._is_gathered_at_once(node):
                self._adopt_and_move(node, strategy, MIRRORED, "what follows")
            else:
                self._adopt(node, strategy)

    def _cheapest(self, node: Node) -> OpStrategy:
        priced = []
        for strategy in self._strategies(node, node.op.rule(node)):
            if not (cost := self._cost(node, strategy)):
                return strategy
            priced.append((cost, strategy))
        return min(priced, key=operator.itemgetter(0))[1]

    def _is_gathered_at_once(self, node: Node) -> bool:
        if not isinstance(node.op, Matmul | Conv):
            return False
        weight = node.inputs[1]
        return weight.name in self._annotations.gathered and isinstance(self._placement(weight), Split)

    def _can_share_rows(self, node: Node) -> bool:
        """A convolution exchanges halos anyway, so it also evens out the rows that strides have left uneven."""
        if isinstance(node.op, Attention) or _has_empty_tensor(node):
            return False
        x, weight = map(self._placement, node.inputs)
        windows = node.op.rule(node).windows
        is_by_rows = isinstance(x, Split) and bool(windows) and x.dim == row_dimension(windows)
        return weight is MIRRORED and (x is MIRRORED or is_by_rows)

    def _can_share_tokens(self, attention: Node) -> bool:
        """Queries that are split in another way, such as by windows of an image, stay so."""
        query, key = attention.inputs[:2]
        if _has_empty_tensor(attention) or query.shape[TOKENS] == key.shape[TOKENS] == 1:
            return False
        placement = self._placement(query)
        return not isinstance(placement, Split) or placement.dim == TOKENS

    def _place_attention(self, node: Node, tokens: TokenSplit) -> None:
        """Its operands are computed for a share of the tokens, and so is all that follows, however it runs itself."""
        operands, extras = node.inputs[:3], node.inputs[3:]
        placements, strategy = share_attention(node, list(map(self._placement, operands)), tokens)
        wanted = dict(zip(operands, placements, strict=True))
        moved = {value: self._moved(value, placement, node.label) for value, placement in wanted.items()}
        node = Node(node.op, (*(moved[value] for value in operands), *extras), node.outputs)
        if strategy.result == placements[0]:
            self._adopt(node, strategy)
        else:
            self._adopt_and_move(node, strategy, placements[0], "what follows attention")

    def _moved(self, value: Value, placement: Placement, purpose: str, result: Value | None = None) -> Value:
        """`value` as a tensor that lies only in that placement."""
        if result is None and self._placement(value) == placement:
            return value
        result = result or Value(value.shape, value.dtype)
        strategy = OpStrategy([placement], placement, needed_by=purpose)
        self._adopt(Node(Reshape(value.shape), (value,), (result,)), strategy)
        return result

    def _adopt_and_move(self, node: Node, strategy: OpStrategy, placement: Placement, purpose: str) -> None:
        made = Value(node.output.shape, node.output.dtype)
        self._adopt(Node(node.op, node.inputs, (made,)), strategy)
        self._moved(made, placement, purpose, node.output)

    def _adopt(self, node: Node, strategy: OpStrategy) -> None:
        for value, placement in zip(node.inputs, strategy.operands, strict=True):
            self._use(value, placement)
        self._decide(node, strategy)

    def _decide(self, node: Node, strategy: OpStrategy) -> None:
        self._define(node.output, strategy.result)
        self.decisions.append(Decision(node, strategy))

    def _use(self, value: Value, wanted: Placement) -> None:
        """Note the placements that resharding will leave behind."""
        placements = self._placements[value]
        if wanted in placements or not value.nbytes:
            return
        kind = find_route(value, placements, wanted, self._members).kind
        if PARTIAL in placements:
            placements.clear()
        if kind in ("all_reduce", "all_gather"):
            placements.append(MIRRORED)
        if isinstance(wanted, Cut):
            placements.append(wanted)

    def _reduced_locally(self, node: Node) -> Node:
        """For the largest along a split dimension, only each member's own largest has to be gathered."""
        op = node.op
        if not isinstance(op, Reduce) or op.function != "max":
            return node
        (x,) = node.inputs
        split = self._placement(x)
        if not isinstance(split, Split) or split.dim != op.dim or MIRRORED in self._placements[x]:
            return node
        counts = tuple(min(size, 1) for size in split.sizes())
        candidates = Value(resized(x.shape, op.dim, sum(counts)), x.dtype)
        self._decide(Node(op, (x,), (candidates,)), OpStrategy([split], Split(op.dim, (counts,)), 0))
        return Node(op, (candidates,), node.outputs)

    def _strategies(self, node: Node, rule: Rule) -> Iterator[OpStrategy]:
        """The strategies worth comparing, best first among equals."""
        made = [self._placement(value) for value in node.inputs]
        if rule.additive and all(placement == PARTIAL for placement in made):
            yield OpStrategy(made, PARTIAL, 0)
            return
        # A packed weight cannot be read back, so it is used where it lies.
        packed = [index for index, value in enumerate(node.inputs) if value.is_packed]
        for index in packed:
            if isinstance(split := made[index], Split):
                yield following(node, rule, index, split) or _refuse_split_taps(node.inputs[index], split)
                return
        if isinstance(node.op, Slice) and len(made) == 2:
            splits = [self._joinable(value, node.op.dim) for value in node.inputs]
            is_any_split = any(isinstance(each, Split) and each.dim == node.op.dim for each in made)
            if is_any_split and all(splits) and (joined := sliced_in_place(node.op, list(filter(None, splits)))):
                yield joined
        for operand, value in enumerate(node.inputs):
            for placement in self._placements[value]:
                cut = self._scatter(value) if placement == PARTIAL else placement
                strategy = following(node, rule, operand, cut) if isinstance(cut, Split) else None
                if strategy and all(strategy.operands[index] == MIRRORED for index in packed):
                    yield strategy
        yield whole(node)

    def _joinable(self, value: Value, dim: int) -> Split | None:
        """How one side of a join is split along `dim`. Whole tokens that join split ones are shared out too."""
        placement, tokens = self._placement(value), self._annotations.tokens
        if tokens and placement is MIRRORED:
            return even_split(dim, value.shape[dim], tokens.shares)
        return placement if isinstance(placement, Split) and placement.dim == dim else None

    def _scatter(self, value: Value) -> Split | None:
        shares, least_bytes = self._annotations.scatter
        dim = 0
        if not least_bytes:  # every sum is to be scattered, so a batch of one is divided by its tokens
            dim = next((d for d, size in enumerate(value.shape[:-1]) if size > 1), 0)
        if value.nbytes < least_bytes or value.shape[dim : dim + 1] < (len(shares),):
            return None
        return even_split(dim, value.shape[dim], shares)

    def _cost(self, node: Node, strategy: OpStrategy) -> float:
        """Bytes that cross between devices, counting a partial sum as if it were reduced at once."""
        cost: float = 2 * node.output.nbytes if strategy.result is PARTIAL else 0
        for value, wanted in dict.fromkeys(zip(node.inputs, strategy.operands, strict=True)):
            placements = self._placements[value]
            if wanted not in placements:
                cost += find_route(value, placements, wanted, self._members).nbytes
        return cost


def _refuse_split_taps(filters: Value, split: Split) -> OpStrategy:
    raise PolicyError(
        f"{filters.name!r} cannot be split along its taps (dim {split.dim}); "
        "split its output channels (dim 0) or its input channels (dim 2)"
    )


def _has_empty_tensor(node: Node) -> bool:
    """Such an op has no rows to cut."""
    return 0 in sum([value.shape for value in node.inputs], node.output.shape)


def propagate_backwards(
    decisions: Decisions, outputs: Iterable[tuple[Value, Placement]], members: int
) -> tuple[Decisions, Mapping[Value, Placement]]:
    """Where every member would repeat a node, let each compute only what its own later steps read.

    Returns the new decisions, and for each value a placement that covers all of its uses.
    """
    needs: dict[Value, Placement] = {}

    def need(value: Value, placement: Placement) -> None:
        needs[value] = covering(needs[value], placement, value.shape, members) if value in needs else placement

    @functools.cache
    def narrowed_block(strategy: BlockStrategy, wanted: tuple[Placement, ...]) -> tuple[BlockStrategy, list[Placement]]:
        """Also what it then needs of each input."""
        example = strategy.example
        inner, inner_needs = propagate_backwards(strategy.decisions, zip(example.outputs, wanted, strict=True), members)
        narrowed = BlockStrategy(example, [each for each in inner if isinstance(each, Decision)])
        return narrowed, [inner_needs[value] for value in example.inputs]

    for value, placement in outputs:
        need(value, placement)
    narrowed: list[Decision | BlockDecision] = []
    for decision in reversed(decisions):
        placements: Sequence[Placement]
        if isinstance(decision, BlockDecision):
            block, operands = decision.block, decision.block.inputs
            wanted = tuple([needs.get(value, NOWHERE) for value in block.outputs])
            strategy, placements = narrowed_block(decision.strategy, wanted)
            narrowed.append(BlockDecision(block, strategy))
        else:
            decision = _narrowed(decision, needs, members)
            operands, placements = decision.operands, decision.strategy.operands
            narrowed.append(decision)
        for value, placement in zip(operands, placements, strict=True):
            need(value, placement)
    return narrowed[::-1], needs


def _narrowed(decision: Decision, needs: Mapping[Value, Placement], members: int) -> Decision:
    step, strategy = decision
    if not isinstance(step, Node) or strategy.result is not MIRRORED or strategy.needed_by:
        return decision
    wanted = needs.get(step.output, NOWHERE)
    return decision if wanted is MIRRORED or _has_empty_tensor(step) else Decision(step, giving(step, wanted, members))
