"""Every primitive is complete: it has a rule, a case, and on every backend a lowering or a decomposition."""

import ctypes
import dataclasses
import functools
import re
import subprocess

import pytest
from op_cases import CASES, Case
from random_programs import RandomProgram
from support import ROOT, plan_of
from traced import graph_of

import meta_backend as mb
from meta_backend.backends.cpu import kernels
from meta_backend.backends.cpu.lowering import CPU_LOWERING
from meta_backend.backends.cuda.expressions import EXPRESSIONS
from meta_backend.backends.cuda.lowering import CUDA_LOWERING
from meta_backend.backends.executable import prepared
from meta_backend.backends.ggml.lowering import GGML_LOWERING, HOST_FUNCTIONS, HOST_OPS
from meta_backend.backends.jobs import ACTIVATION_CODES
from meta_backend.ir import primitives
from meta_backend.ir.dtypes import F32, I32, is_float32
from meta_backend.ir.graph import Graph, Node, Op, Value
from meta_backend.ir.primitives.elementwise import FUNCTIONS
from meta_backend.ir.primitives.fused import Chain, MixedPrecision
from meta_backend.ir.printer import format_graph
from meta_backend.ir.verifier import InvalidGraph, verify
from meta_backend.sharding.program import Compute

# Only a user's ggml graph has a GgmlOp, and only ggml can compute one. test_ggml_graphs.py covers it.
PRIMITIVES = {op for op in Op.__subclasses__() if not op.__module__.endswith((".fused", ".scaling"))}
PRIMITIVES -= {primitives.GgmlOp}


def nodes_of(program):
    return [node for step in program.steps if isinstance(step, Compute) for node in step.nodes]


@functools.cache
def programs_of_the_cases():
    """Each case whole, and with an empty shard of each operand's last dimension."""
    programs = []
    for case in map(Case, CASES):
        for choice in (0, -2):
            function, weights, policy = case.program([case.placements(at)[choice] for at in range(len(case.shapes))])
            programs += plan_of(function, weights, {}, policy, 3).programs
    return programs


@pytest.mark.parametrize("op", sorted(PRIMITIVES, key=lambda op: op.NAME), ids=lambda op: op.NAME)
def test_it_is_one_whole_definition(op):
    assert getattr(primitives, op.__name__) is op
    assert {"infer", "evaluate", "rule", "NAME"} <= vars(op).keys()


def test_the_sweep_of_placements_reaches_every_primitive_and_function():
    ops = [node.op for program in programs_of_the_cases() for node in nodes_of(program)]
    assert set(map(type, ops)) == PRIMITIVES
    assert {op.function for op in ops if isinstance(op, primitives.Elementwise)} == FUNCTIONS.keys()


def test_the_random_programs_reach_every_primitive():
    reached = set()
    for program in (RandomProgram(seed, 3) for seed in range(100)):
        plan = plan_of(program, program.weights, {"x": program.x}, program.policy, 3)
        reached |= {type(node.op) for each in plan.programs for node in nodes_of(each)}
    assert reached == PRIMITIVES


def is_left_to_the_host(node):
    """What docs/devices.md says of the GPUs that have only ggml's kernels."""
    op, has_other_types = node.op, not all(is_float32(value.dtype) for value in (*node.inputs, node.output))
    return (
        isinstance(op, HOST_OPS)
        or has_other_types
        or node.label in (*HOST_FUNCTIONS, "max")
        or (isinstance(op, primitives.Attention) and "relative_keys" in op.extras)
    )


@pytest.mark.parametrize("lowering", [CPU_LOWERING, CUDA_LOWERING, GGML_LOWERING], ids=["cpu", "cuda", "ggml"])
def test_every_backend_lowers_or_decomposes_every_case(lowering):
    for program in programs_of_the_cases():
        for node in nodes_of(prepared(program, lowering, {})):
            op = node.op.op if isinstance(node.op, MixedPrecision) else node.op
            if not lowering.supports(node):
                assert lowering is GGML_LOWERING and is_left_to_the_host(node), node.label
                continue
            assert type(op) in lowering.ops, node.label
            for name in op.step_names(node.inputs) if isinstance(op, Chain) else ():
                assert name in EXPRESSIONS and kernels.library().mb_chain_code(name.encode()) >= 0, name


def test_the_printed_form():
    def mlp(w, x):
        return mb.ops.leaky_relu(x @ w["up"].T, 0.5)[1:]

    graph = graph_of(mlp, {"up": (64, 16)}, {"x": (8, 16)})
    assert format_graph(graph).splitlines() == [
        "input x: F32[8, 16]",
        "weight up: F32[64, 16] for matmul",
        "%0: F32[8, 64] = linear(x, up, transposed=True)",
        "%1: F32[8, 64] = leaky_relu(%0, parameter=0.5)",
        "%2: F32[7, 64] = slice(%1, dim=0, runs=(Run(start=1, length=7, step=1),))",
        "return %2",
    ]


X, Y, IDS = Value((2, 3), F32, "x"), Value((2, 3), F32), Value((2, 3), I32, "ids")
RELU = primitives.Elementwise("relu")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([], "never computed"),
        ([Node(RELU, (Y,), (Y,))], "not defined before it"),
        ([Node(RELU, (X,), (Y,))] * 2, "defines a value again"),
        ([Node(RELU, (IDS,), (Y,))], "does not take its operands"),
        ([Node(primitives.Transpose((1, 0)), (X,), (Y,))], r"gives .*\(3, 2\)"),
    ],
)
def test_the_verifier_names_each_fault(nodes, message):
    graph = Graph({"x": X, "ids": IDS}, nodes=[Node(RELU, (X,), (Y,))], outputs=[Y])
    verify(graph)
    with pytest.raises(InvalidGraph, match=message):
        verify(dataclasses.replace(graph, nodes=nodes))


def test_the_ctypes_structures_and_the_codes_are_those_of_the_c_header(tmp_path):
    claims = [f"{name.upper()} == {code}" for name, code in ACTIVATION_CODES.items()]
    for name, structure in vars(kernels).items():
        if isinstance(structure, type) and issubclass(structure, ctypes.Structure):
            c_name = re.sub(r"\B[A-Z]", r"_\g<0>", name).lower()
            claims.append(f"sizeof({c_name}) == {ctypes.sizeof(structure)}")
            for field, _ in structure._fields_:
                place = getattr(structure, field)
                claims.append(f"offsetof({c_name}, {field}) == {place.offset}")
                claims.append(f"sizeof((({c_name} *)0)->{field}) == {place.size}")
    assert len(claims) > 300
    source = tmp_path / "claims.c"
    source.write_text('#include "kernels.h"\n' + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims))
    command = ["cc", "-fsyntax-only", f"-I{ROOT}/meta_backend/backends/cpu/csrc", source]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr
