"""A value keeps its meaning: booleans mask, NaN stays NaN, None is no number, and torch's tensors are arrays."""

import inspect

import numpy as np
import pytest
import reference_ops
import torch
import torch.nn.functional as F
import value_checks
from op_cases import CASES, Case
from safetensors.numpy import load_file, save_file
from support import WEIGHT_TYPES, plan_of, relative_error, save_seeded_t5, transformers_encoder, transformers_states
from value_checks import IDS, KEY, MASK, MASK_FORMS, QUERY, SEEN, VALUE, torch_attention

import meta_backend as mb

ops = mb.ops
MASKED = np.ma.array([1.0, 2.0], mask=[False, True])


@pytest.mark.parametrize("form", MASK_FORMS)
def test_booleans_mask_however_they_are_made(meshes, form):
    value_checks.check_mask_form(meshes(2), form)


def test_an_input_masks_if_it_is_boolean_and_is_added_if_it_is_not(meshes):
    run = meshes(2).compile(lambda w, q, mask: ops.attention(q, KEY, VALUE, mask), {})
    for mask in (SEEN, np.float32(SEEN), SEEN.tolist(), torch.from_numpy(SEEN), list(torch.from_numpy(SEEN))):
        np.testing.assert_allclose(run(QUERY, mask), torch_attention(np.stack(mask)), atol=1e-5)


def test_a_query_that_sees_no_key_gives_zeros(meshes):
    value_checks.check_a_query_that_sees_no_key(meshes(2))


def test_a_mask_of_integers_is_refused_because_it_could_mean_either(meshes):
    as_input = meshes(1).compile(lambda w, q, mask: ops.attention(q, q, q, mask), {})
    with pytest.raises(mb.InputError, match=r"mask holds integers.*mask != 0"):
        as_input(QUERY, SEEN.astype(int))
    with pytest.raises(mb.InputError, match="mask holds integers"):
        meshes(1).compile(lambda w, q: ops.attention(q, q, q, SEEN.astype(int).tolist()), {})(QUERY)
    added = meshes(1).compile(lambda w, q: ops.attention(q, KEY, VALUE, np.where(SEEN, 0, -10000)), {})
    np.testing.assert_allclose(added(QUERY), torch_attention(SEEN), atol=1e-5)
    with pytest.raises(mb.InputError, match=r"mask\[:, None, None, :\]"):
        as_input(QUERY, IDS != 0)


def test_booleans_are_still_zeros_and_ones_in_arithmetic(meshes):
    run = meshes(2).compile(lambda w, x, m: ((x > 0) + (x > 1) + m, 1 - ((x > 0) + m), m * 3), {})
    assert [each.tolist() for each in run([0.0, 1, 2], [True, False, True])] == [[1, 1, 3], [0, 0, -1], [3, 0, 3]]
    with pytest.raises(mb.InputError, match="`&` needs booleans"):
        meshes(2).compile(lambda w, x: x & (x > 0), {})([1.0])


@pytest.mark.parametrize("name", CASES)
def test_nan_stays_nan_in_every_op(meshes, name):
    value_checks.check_nan_through_an_op(meshes(1), name)


def test_relus_keep_nan_and_infinity(meshes):
    value_checks.check_relus_at_the_extremes(meshes(2))


@pytest.mark.parametrize("type_name", [*WEIGHT_TYPES, "IQ4_NL", "IQ3_S"])
def test_nan_stays_nan_in_ggmls_matmuls_and_in_blas(meshes, type_name):
    """Our own engines are swept in test_kernels.py."""
    value_checks.check_nan_through_a_matmul(meshes(1), type_name, "blas")
    if type_name not in ("F16", "Q4_1", "Q5_1"):  # where ggml overflows, and is never used
        value_checks.check_nan_through_a_matmul(meshes(1), type_name, "ggml")
    if type_name == "Q4_0":
        value_checks.check_nan_through_a_matmul(meshes(1), type_name, "ggml-repack")


@pytest.mark.parametrize("quantize", [None, "Q8_0", "Q4_0"])
def test_a_t5_with_nan_in_a_matrix_gives_nan_as_transformers_does(meshes, tmp_path, quantize):
    folder = save_seeded_t5(tmp_path, feed_forward_proj="relu", d_ff=64)
    tensors = load_file(folder / "model.safetensors")
    tensors["encoder.block.1.layer.1.DenseReluDense.wi.weight"][3, 4] = np.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert np.isnan(transformers_states(transformers_encoder(folder), [[5, 6, 1]])).all()
    encoder = mb.load(folder, meshes(2), "tensor", quantize=quantize)
    assert np.isnan(encoder.encode(input_ids=[[5, 6, 1]]).last_hidden_state).all()


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("causal", [False, True])
def test_packed_attention_in_both_directions_with_grouped_heads(meshes, causal, window):
    for policy in ("mirrored", "heads", "batch"):
        value_checks.check_packed_attention(meshes(2), causal, window, policy=policy)
    value_checks.check_packed_attention(meshes(2), causal, window, policy="time", lengths=(90,))


def test_a_missing_weight_is_an_error_and_not_nan(meshes):
    with pytest.raises(mb.InputError, match=r"is None.*weights.get(.|\n)*test_values.py"):
        meshes(1).compile(lambda w, x: x + w.get("missing"), {"w": np.ones(2)})(np.ones(2))


@pytest.mark.parametrize("bad", [None, [1, None], "1.5", 1j, MASKED], ids=lambda bad: type(bad).__name__)
@pytest.mark.parametrize(
    "use",
    [
        lambda x, bad: bad * x,
        lambda x, bad: x == bad,
        lambda x, bad: x**bad,
        lambda x, bad: x @ bad,
        lambda x, bad: ops.maximum(x, bad),
        lambda x, bad: ops.where(bad, x, 0),
        lambda x, bad: ops.where(x > 0, x, bad),
        lambda x, bad: ops.concatenate([x[0], bad]),
        lambda x, bad: ops.linear(x, bad),
        lambda x, bad: ops.linear(x, x, [bad, bad]),
        lambda x, bad: ops.attention(x, x, bad),
        lambda x, bad: ops.attention(x, x, x, [bad, bad]),
        lambda x, bad: ops.embedding(bad, x),
        lambda x, bad: ops.take(x, bad),
        lambda x, bad: ops.pad(x, 1, constant_values=bad),
        lambda x, bad: ops.leaky_relu(x, bad),
        lambda x, bad: ops.reshape(x, bad),
    ],
)
def test_what_is_no_number_is_refused_as_an_operand(use, bad):
    with pytest.raises(mb.InputError):
        plan_of(lambda w, x: use(x, bad), {}, {"x": np.ones((2, 2))}, "mirrored", 1)


@pytest.mark.parametrize("name", ops.__all__)
def test_none_is_refused_for_every_required_argument_of_every_op(name):
    """The op's own test case is run, with None for each argument in turn that has no default."""
    case, op = Case(next(key for key in CASES if key.split()[0] == name)), getattr(ops, name)
    required = [p.name for p in inspect.signature(op).parameters.values() if p.default is p.empty]
    operands = dict(zip("abc", case.operands, strict=False))
    for argument in required:

        class WithNone:
            def __getattr__(self, asked, argument=argument):
                def call(*args, **kwargs):
                    return op(*(None if at == required.index(argument) else a for at, a in enumerate(args)), **kwargs)

                return call if asked == name else getattr(ops, asked)

        with pytest.raises(mb.InputError):
            plan_of(lambda w, **x: case.call(WithNone(), *x.values()), {}, operands, "mirrored", 1)


@pytest.mark.parametrize("bad", [None, [1.0, None], MASKED], ids=lambda bad: type(bad).__name__)
def test_what_is_no_number_is_refused_as_an_input_or_a_weight(meshes, bad):
    with pytest.raises(mb.InputError, match=r"input 'x' .*(None|masked)"):
        meshes(1).compile(lambda w, x: x + 1, {})(bad)
    with pytest.raises(mb.InputError, match=r"weight 'bias' .*(None|masked)"):
        meshes(1).compile(lambda w, x: x + 1, {"bias": bad})
    with pytest.raises(mb.InputError, match=r"None|masked"):
        mb.QuantTensor.quantize(bad, "f16")


def test_a_shape_keeps_the_closure_that_it_was_traced_with_whatever_the_cache_holds(meshes):
    state, traced = {"factor": 2.0, "table": np.arange(600.0)}, []

    def scale(w, x):
        traced.append(x.shape)
        return {"y": x[:1] * state["factor"] + state["table"]}

    run = meshes(2).compile(scale, {})
    first = run(np.ones(1))["y"]
    state["factor"] = 3.0
    state["table"][:] = 0
    for size in range(2, 72):
        assert run(np.ones(size))["y"][5] == 3
    np.testing.assert_array_equal(run(np.ones(1))["y"], first)
    assert first[5] == 7
    assert len(traced) == len(set(traced))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_torch_modules_own_tensors_are_weights_inputs_and_constants(meshes, dtype):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.BatchNorm1d(8)).to(dtype)
    weights = dict(module.named_parameters()) | dict(module.named_buffers())
    assert weights["1.num_batches_tracked"].dtype == torch.int64
    x, gain = torch.randn(32, 3, dtype=dtype, requires_grad=True).T, torch.nn.Parameter(torch.randn(8, dtype=dtype))

    def layer(w, x):
        return gain * ops.linear(x, w["0.weight"], w["0.bias"]) + gain

    run = meshes(2).compile(layer, weights, mb.split(0), precision="exact")
    expected = gain.double() * F.linear(x.double(), module[0].weight.double(), module[0].bias.double()) + gain
    with torch.no_grad():
        module[0].weight.zero_()  # the weights were copied
    assert relative_error(run(x), expected.detach().numpy()) < 1e-6
    assert relative_error(run(list(x)), expected.detach().numpy()) < 1e-6
    assert {torch.float16: "F16", torch.bfloat16: "BF16"}.get(dtype, "F32") in repr(stored_type(meshes(2), gain))
    np.testing.assert_array_equal(mb.QuantTensor.quantize(gain, "f32").dequantize(), gain.detach().float())


def stored_type(mesh, weight):
    seen = []
    mesh.compile(lambda w: seen.append(w["w"]) or w["w"], {"w": weight}).explain()
    return seen[0]


def test_a_weight_of_integers_is_ids(meshes):
    table, weights = np.arange(12.0).reshape(6, 2), {"order": torch.tensor([[5, 0, 3]]), "unused": np.array(2**40)}
    run = meshes(2).compile(lambda w: w["table"][w["order"][:, 1:]], weights | {"table": table}, "tensor")
    np.testing.assert_array_equal(run(), table[[[0, 3]]])
    with pytest.raises(mb.InputError, match="order holds 5, but the table only has rows 0 to 3"):
        meshes(2).compile(lambda w: w["table"][w["order"]], weights | {"table": table[:4]})()
    with pytest.raises(mb.InputError, match="'order' holds integers"):
        meshes(2).compile(lambda w: w["order"] @ np.ones(3), weights)()


def test_results_have_the_types_that_numpy_would_give_except_that_booleans_are_floats(meshes):
    def typed(w, x, ids):
        half = x.astype(np.float16)
        results = ids * 2 + 1, ids / 2, ids * 0.5, ids > 1, half * 2, half * x, x.astype(torch.bfloat16), x.argmax()
        return (*results, ops.sum(half), ops.concatenate([half, x]), (ids > 1).cumsum())

    run = meshes(2).compile(typed, {}, "batch")
    results = run([1.001, 70000], [2**30, 1])
    assert " ".join(each.dtype.str[1:] for each in results) == "i4 f4 f4 f4 f2 f4 f4 i4 f2 f4 i4"
    assert results[0].tolist() == [1 - 2**31, 3]
    assert results[4].tolist() == [np.float16(1.001) * 2, np.inf]
    assert results[6].tolist() == [1, 70144]


def test_casts_round_as_pytorch_does_and_saturate(meshes):
    value_checks.check_casts(meshes(2))


def test_integers_are_exact_beyond_float32(meshes):
    value_checks.check_large_integers(meshes(2))


def test_computed_ids_are_checked_too(meshes):
    weights = {"table": np.arange(8.0).reshape(4, 2)}
    shifted = meshes(2).compile(lambda w, ids: w["table"][ids + 1], weights)
    assert shifted([2]).tolist() == [[6, 7]]
    with pytest.raises(mb.InputError, match="ids holds 4, but the table only has rows 0 to 3"):
        shifted([3])
    best = meshes(2).compile(lambda w, x: {"row": w["table"][x.argmax()]}, weights, {"x": mb.split(0)})
    assert {name: row.tolist() for name, row in best([0.0, 0, 1, 0, 0]).items()} == {"row": [4, 5]}
    with pytest.raises(mb.InputError, match="computed ids holds 4"):
        best([0.0, 0, 0, 0, 1])


def test_a_mask_of_the_least_float_is_added_as_in_pytorch(meshes):
    value_checks.check_the_least_float_as_a_mask(meshes(2))


def test_a_tensor_without_data_is_refused_by_name(meshes):
    with pytest.raises(mb.InputError, match=r"weight 'w' is not an array.*meta tensor"):
        meshes(1).compile(lambda w: w["w"], {"w": torch.empty(2, device="meta")})


@pytest.mark.parametrize(("batch", "key_heads"), [((), 4), ((1,), 2), ((2,), 1)])
def test_the_heads_policy_splits_the_heads_of_ops_attention(meshes, batch, key_heads):
    def block(o, w, x):
        q, k, v = (o.linear(x, w[name]).reshape(*batch, 6, -1, 8).swapaxes(-2, -3) for name in "qkv")
        x = x + o.linear(o.attention(q, k, v, causal=True).swapaxes(-2, -3).reshape(*batch, 6, 32), w["o"])
        return x + o.linear(o.gelu(o.linear(x, w["up"])), w["down"])

    rng = np.random.default_rng(0)
    rows = {"q": 32, "k": 8 * key_heads, "v": 8 * key_heads, "o": 32, "up": 32, "down": 32}
    weights, x = {name: rng.normal(size=(n, 32)) / 6 for name, n in rows.items()}, rng.normal(size=(*batch, 6, 32))
    plan = plan_of(lambda w, x: block(ops, w, x), weights, {"x": x}, "heads", 2)
    cuts = {name: (cut.dim, cut.sizes()) for name, cut in plan.placements.items() if cut != mb.MIRRORED}
    halves = {name: (int(name == "o"), (rows[name] // 2,) * 2) for name in ("qkvo" if key_heads > 1 else "qo")}
    assert cuts == halves
    assert [step.kind for step in plan.collectives] == ["reduce_scatter"]
    found = meshes(2).compile(lambda w, x: block(ops, w, x), weights, "heads")(x)
    assert relative_error(found, block(reference_ops, weights, x)) < 1e-5


def test_the_heads_policy_splits_queries_keys_and_values_that_are_inputs():
    inputs = {"q": QUERY, "k": KEY[:, :2], "v": VALUE[:, :2]}
    plan = plan_of(lambda w, q, k, v: ops.attention(q, k, v, MASK), {}, inputs, "heads", 2)
    assert {name: (cut.dim, sum(cut.sizes())) for name, cut in plan.placements.items()} == {
        "q": (1, 4), "k": (1, 2), "v": (1, 2),
    }  # fmt: skip
    assert not plan.collectives
