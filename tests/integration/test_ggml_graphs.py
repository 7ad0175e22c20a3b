"""Programs in plain ggml-python, against ggml itself."""

import ctypes
import platform

import gguf
import numpy as np
import pytest
from ggml_graphs import F16, F32, GRAPHS, I32, Q8_0, Builder, any_split, check_graph, ggml, read, write
from support import finish_gguf, relative_error

import meta_backend as mb
from testbed.ggml_meta_backend import meta_backend_of

MIRRORED = {"axis": 10}


def halves(axis, size):
    return {"axis": axis, "ne": [size // 2, size - size // 2]}


@pytest.mark.parametrize("name", GRAPHS)
def test_any_split_gives_ggmls_answer(meshes, name):
    for policy in ("tensor", *map(any_split, range(3))):
        check_graph(meshes(3), name, policy)


def test_a_grid_takes_a_split_function_for_each_axis(meshes):
    check_graph(meshes((2, 2)), "transformer", (any_split(0), any_split(1)))


def test_heads_stay_split_through_views_and_permutes(meshes):
    def by_heads(info, devices):
        if info.ne[:2] == (48, 144):
            return {"axis": 1, "ne": [24, 24], "n_segments": 1, "nr": [3]}
        return {(48, 48): halves(0, 48), (48, 64): halves(1, 64), (64, 48): halves(0, 64)}.get(info.ne[:2], MIRRORED)

    plan = check_graph(meshes(2), "transformer", by_heads)._compiled().plan
    assert [step.kind for step in plan.collectives] == ["all_reduce"] * 2


def test_rows_stay_split_through_ggmls_convolutions(meshes):
    plan = check_graph(meshes(2), "convolutional", "auto")._compiled().plan
    assert [step.kind for step in plan.collectives if step.kind != "all_reduce"] == ["halo_exchange"] * 2


def test_unallocated_tensors_are_set_afterwards_many_times(meshes):
    g, seen, rng = Builder(allocate=False), [], np.random.default_rng(0)
    weight, x = g.new_tensor_2d(Q8_0, 64, 6), g.new_tensor_2d(F32, 64, 3)
    ggml.ggml_set_input(x)
    hidden = g.mul_mat(weight, x)
    ggml.ggml_set_output(hidden)
    result = ggml.ggml_set_name(g.relu(hidden), b"out")

    def split_fn(info, devices):
        seen.append((info.type, info.ne, info.flags))
        return MIRRORED if info.flags else halves(0, 64)

    run = meshes(2).compile_ggml(g.graph(result), split_fn, precision="exact")
    assert set(seen) == {(Q8_0, (64, 6, 1, 1), 0), (F32, (64, 3, 1, 1), 1)}
    with pytest.raises(mb.InputError, match=r"\(ne \[64, 6\]\) has no data"):
        run.compute()
    with pytest.raises(mb.InputError, match="call compute first"):
        run.get(result)
    for form in (lambda q: q, lambda q: q.tobytes(), lambda q: q.dequantize()):
        quantized = mb.QuantTensor.quantize(rng.normal(size=(6, 64)), "q8_0")
        run.set(weight, form(quantized))
        for _ in range(3):
            run.set(x, data := rng.normal(size=(3, 64)))
            run.compute()
            assert relative_error(run.get(hidden), data @ quantized.dequantize().T) < 1e-6
            np.testing.assert_array_equal(run.get("out"), np.maximum(run.get(hidden), 0))

    for data, message in [(np.ones((64, 3)), r"shape \(3, 64\), its ne reversed"), (b"1234", "takes 768 bytes")]:
        with pytest.raises(mb.InputError, match=message):
            run.set(x, data)
    with pytest.raises(mb.InputError, match="not a leaf"):
        run.set(hidden, np.ones((3, 6)))
    with pytest.raises(mb.InputError, match="call ggml_set_output"):
        run.get(x)


def test_an_input_in_its_own_memory_is_read_each_time_and_state_carries_over(meshes):
    g = Builder()
    x, total = g.leaf(4, 2), g.leaf(4, 2, data=np.zeros((2, 4)))
    result = g.neg(g.add_inplace(total, x))
    run = meshes(2).compile_ggml(g.graph(result), "batch")
    for step in (1, 2, 3):
        write(x, np.full((2, 4), step, np.float32))
        run.compute()
    assert (run.get(result) == -6).all()
    assert (read(total) == 6).all()


def test_weights_are_read_from_a_gguf_by_name(meshes, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "model.gguf"
    weight, bias = mb.QuantTensor.quantize(rng.normal(size=(6, 64)), "q8_0"), rng.standard_normal((1, 6), np.float32)
    writer = gguf.GGUFWriter(path, "anything")
    writer.add_tensor(
        "w", np.frombuffer(weight.tobytes(), np.uint8).reshape(6, -1), raw_dtype=gguf.GGMLQuantizationType.Q8_0
    )
    writer.add_tensor("b", bias)
    finish_gguf(writer)

    def compiled(kind):
        w, b = (ggml.ggml_set_name(t, name) for t, name in ((g.new_tensor_2d(kind, 64, 6), b"w"), (g.leaf(6), b"b")))
        result = g.add(g.mul_mat(w, ggml.ggml_set_name(g.leaf(64, 3), b"x")), b)
        return meshes(2).compile_ggml(g.graph(result), {"w": mb.split(0)}, gguf=path, precision="exact"), result

    g = Builder(allocate=False)
    run, result = compiled(Q8_0)
    run.set("x", x := rng.normal(size=(3, 64)))
    run.compute()
    assert relative_error(run.get(result), x @ weight.dequantize().T + bias) < 1e-6
    with pytest.raises(mb.ModelFileError, match=r"'w' \(ne \[64, 6\]\) as F16, but .* has it as Q8_0"):
        compiled(F16)


def test_an_op_with_no_rule_is_shown(meshes):
    run = check_graph(meshes(2), "conv_transpose_1d", "batch")
    assert "With no rule, and so run mirrored: CONV_TRANSPOSE_1D." in str(run.explain())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g.map_custom1(g.leaf(4), ggml.ggml_custom1_op_t(print), 1, None), "MAP_CUSTOM1, .* this process"),
        (lambda g: g.add(*[g.leaf(2, kind=I32, data=[1, 2])] * 2), "cannot run ADD, .* ggml itself stops on it"),
        (lambda g: g.cast(g.leaf(32), Q8_0), "CPY, .* its result is quantized"),
        (lambda g: g.neg(g.view_2d(g.leaf(8), 2, 3, 16, 0)), "reaches past the end"),
        (lambda g: g.neg(g.new_tensor_1d(ggml.GGML_TYPE_F64, 4)), "ggml type 28"),
        (lambda g: g.leaf(4), "has no nodes"),
    ],
)
def test_what_cannot_run_is_refused_by_name(meshes, build, message):
    g = Builder()
    with pytest.raises(mb.InputError, match=message):
        meshes(2).compile_ggml(g.graph(build(g)))


def test_only_a_graph_is_taken(meshes):
    g = Builder()
    for wrong in (None, 1234, g.leaf(4), ctypes.POINTER(ggml.ggml_cgraph)()):
        with pytest.raises(mb.InputError, match="expected a ggml_cgraph"):
            meshes(2).compile_ggml(wrong)


@pytest.mark.skipif(
    platform.machine() != "x86_64", reason="ctypes can return ggml's split state only on x86-64 hardware"
)
@pytest.mark.parametrize("axes", [(10, 10), (1, 0), (10, 1)])
def test_one_split_function_gives_the_same_on_ggmls_own_meta_backend(meshes, axes):
    def split_fn(info, devices):
        axis = dict(zip([(32, 96), (96, 32)], axes, strict=True)).get(tuple(info.ne[:2]), 10)
        return mb.SplitState(axis=axis, ne=[] if axis == 10 else [info.ne[axis] // devices] * devices)

    def build():
        weights, work = Builder(allocate=False), Builder(allocate=False)
        x, gain, up, down = (weights.leaf(*ne) for ne in [(32, 8), (32,), (32, 96), (96, 32)])
        hidden = work.silu(work.mul_mat(up, work.mul(work.rms_norm(x, 1e-6), gain)))
        result = work.scale(work.mul_mat(down, hidden), 0.5)
        return weights, work, result, work.graph(result)

    weights, work, result, graph = build()
    run = meshes(2).compile_ggml(graph, split_fn)
    for tensor, data in weights.data:
        run.set(tensor, data)
    run.compute()
    ours = run.get(result)

    def callback(address):
        state = split_fn(ggml.ggml_tensor.from_address(address), 2)
        return state.axis, state.ne

    with meta_backend_of("ggml", 2, 1, callback) as (g, backend):
        g("backend_alloc_ctx_tensors", ctypes.cast(weights.context, ctypes.c_void_p), backend)
        for tensor, data in weights.data:
            g("backend_tensor_set", tensor, data.ctypes.data, 0, data.nbytes)
        g("gallocr_alloc_graph", g("gallocr_new", g("backend_get_default_buffer_type", backend)), graph)
        g("backend_graph_compute", backend, graph)
        g("backend_tensor_get", result, (theirs := np.empty((8, 32), np.float32)).ctypes.data, 0, theirs.nbytes)
    assert relative_error(ours, theirs) < 1e-6
    del work
