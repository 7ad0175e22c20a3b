"""Where collectives start, and where they are awaited."""

from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.primitives import Elementwise
from meta_backend.sharding.overlap import MOST_IN_FLIGHT, Start, Wait, overlapped
from meta_backend.sharding.program import Collective, Compute, Program


def schedule(text, can_overlap=lambda step: True):
    """In `text`, "a=x" computes a from x, and "A<a" is a collective. A start shows as "A(", and its wait as ")A"."""
    values = {name: Value((4,), F32, name) for name in text}
    program = Program({"x": values["x"]})
    for result, sign, source in text.split():
        if sign == "=":
            program.add(Node(Elementwise("relu"), (values[source],), (values[result],)))
        else:
            program.append(Collective("all_reduce", (0, 1), values[source], values[result], None, ""))

    def shown(step):
        if isinstance(step, Compute):
            return " ".join(node.output.name for node in step.nodes)
        if isinstance(step, Start):
            return f"{step.collective.result.name}("
        return f"){step.collective.result.name}" if isinstance(step, Wait) else step.result.name

    return " ".join(map(shown, overlapped(program, can_overlap)))


def test_a_collective_starts_after_its_source_and_ends_before_its_first_reader():
    assert schedule("a=x b=x A<a c=b d=A") == "a A( b c )A d"


def test_one_with_nothing_to_overlap_stays_one_step():
    assert schedule("a=x A<a b=A B<b") == "a A b B"


def test_a_result_that_no_node_reads_is_awaited_at_the_end():
    assert schedule("a=x A<a b=x") == "a A( b )A"


def test_collectives_start_in_the_order_that_every_member_has():
    assert schedule("a=x b=x c=x B<b A<a d=A e=B") == "a b B( A( c )A d )B e"


def test_a_collective_waits_for_the_one_that_makes_its_source():
    assert schedule("a=x b=x A<a B<A c=b d=B") == "a A( b )A B( c )B d"


def test_one_that_cannot_overlap_stays_where_it_is():
    found = schedule("a=x b=x c=x A<a B<b d=c e=B f=A", lambda step: step.result.name == "B")
    assert found == "a b c A B( d )B e f"


def test_few_results_are_held_early():
    assert MOST_IN_FLIGHT == 2
    assert schedule("a=x A<x b=A B<x c=B C<x d=C") == "A( B( a )A C( b )B c )C d"
