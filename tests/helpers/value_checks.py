"""Checks that booleans mask and that NaN stays NaN. Each takes a mesh, so that CPUs and GPUs share them."""

import numpy as np
import reference_ops
import torch
import torch.nn.functional as F
from op_cases import Case
from packed_weights import quantized
from support import CODEBOOK_TYPES, relative_error

import meta_backend as mb
from meta_backend.ir import head_ops

ops = mb.ops
QUERY, KEY, VALUE = np.random.default_rng(0).standard_normal((3, 2, 4, 5, 8), np.float32)
IDS = np.array([[0, 0, 7, 3, 9], [4, 2, 0, 0, 0]])
SEEN, EARLIER = (IDS != 0)[:, None, None, :], np.tri(5, dtype=bool)
MASK = SEEN & EARLIER
"""The first two queries of the first prompt see no key."""

# Each gives MASK, from the weights and from inputs of booleans, ids and floats.
MASK_FORMS = {
    "a numpy constant": lambda w, seen, ids, floats: MASK,
    "a list": lambda w, seen, ids, floats: MASK.tolist(),
    "a torch constant": lambda w, seen, ids, floats: torch.from_numpy(MASK),
    "a weight": lambda w, seen, ids, floats: w["mask"],
    "a torch weight": lambda w, seen, ids, floats: w["torch"],
    "an input and a constant": lambda w, seen, ids, floats: EARLIER & seen[:, None, None],
    "a comparison": lambda w, seen, ids, floats: (floats > 0)[:, None, None] & w["earlier"],
    "compared ids": lambda w, seen, ids, floats: (ids != 0)[:, None, None] & torch.from_numpy(EARLIER),
    "or and not": lambda w, seen, ids, floats: ~((ids == 0)[:, None, None] | ~w["earlier"]),
    "xor": lambda w, seen, ids, floats: w["mask"] ^ (floats < 0)[:, None, None],
    "a product": lambda w, seen, ids, floats: (1 - (floats == 0))[:, None, None] * w["earlier"],
    "a sum": lambda w, seen, ids, floats: w["mask"] + w["torch"],
    "a negated sum": lambda w, seen, ids, floats: ~(~w["mask"] + ~w["torch"]),
    "minimum": lambda w, seen, ids, floats: ops.minimum(seen[:, None, None], EARLIER),
    "min and max": lambda w, seen, ids, floats: ops.stack([w["mask"][:, 0], MASK[:, 0]]).min(0)[:, None].max(1, True),
    "where": lambda w, seen, ids, floats: ops.where(ids[:, None, None], w["earlier"], False),
    "moved": lambda w, seen, ids, floats: ops.repeat(w["mask"].T.reshape(5, 5, 2).T[:, None], 4, 1),
    "joined": lambda w, seen, ids, floats: ops.concatenate([w["mask"][:1], MASK[1:]]),
    "padded": lambda w, seen, ids, floats: ops.pad(w["mask"], 1)[1:-1, 1:-1, 1:-1, 1:-1],
    "looked up": lambda w, seen, ids, floats: w["is_word"][ids][:, None, None] & EARLIER,
    "added floats": lambda w, seen, ids, floats: ops.where(w["mask"], 0, -np.inf),
    "a constant of floats": lambda w, seen, ids, floats: np.where(MASK, 0, -np.inf),
}


def torch_attention(mask, query=QUERY):
    return F.scaled_dot_product_attention(*map(torch.from_numpy, (query, KEY, VALUE, mask))).numpy()


def check_mask_form(mesh, form):
    def attend(w, query, seen, ids, floats):
        return ops.attention(query, KEY, VALUE, MASK_FORMS[form](w, seen, ids, floats))

    weights = {"mask": MASK, "torch": torch.from_numpy(MASK), "earlier": EARLIER, "is_word": np.arange(10) > 0}
    found = mesh.compile(attend, weights, "batch")(QUERY, IDS != 0, IDS, np.float32(IDS))
    np.testing.assert_allclose(found, torch_attention(MASK), atol=1e-5, err_msg=form)


def check_a_query_that_sees_no_key(mesh):
    """Left padding with `causal`, where neither the mask nor the order alone hides every key."""
    expected = torch_attention(MASK)
    assert not expected[0, :, :2].any()
    for mask in (SEEN, np.where(SEEN, 0, -np.inf)):
        for policy in ("mirrored", "heads", {"mask": mb.split(3)}):
            run = mesh.compile(lambda w, q, mask: ops.attention(q, KEY, VALUE, mask, causal=True), {}, policy)
            np.testing.assert_allclose(run(QUERY, mask), expected, atol=1e-5)
        fixed = mesh.compile(lambda w, q, mask=mask: ops.attention(q, KEY, VALUE, mask, causal=True), {})
        np.testing.assert_allclose(fixed(QUERY), expected, atol=1e-5)


def check_nan_through_an_op(mesh, name):
    """With NaN in each operand in turn."""
    case = Case(name)

    def function(w, a=None, b=None, c=None):
        return case.call(ops, *(a, b, c)[: len(case.shapes)])

    run = mesh.compile(function, {}, "mirrored", precision="exact")
    for spoiled in range(len(case.shapes)):
        for place in (0, case.operands[spoiled].size // 2 + 1):
            operands = [operand.copy() for operand in case.operands]
            operands[spoiled].flat[place % operands[spoiled].size] = np.nan
            with np.errstate(invalid="ignore"):
                expected = case.call(reference_ops, *map(np.float64, operands))
            np.testing.assert_allclose(run(*operands), expected, 2e-5, 2e-5, err_msg=f"{name}, operand {spoiled}")


def check_relus_at_the_extremes(mesh):
    x = np.resize(np.float32([np.nan, -np.inf, np.inf, -0.0, 2, -3, -np.nan]), (3, 37))
    found = mesh.compile(lambda w, x: (ops.relu(x), ops.leaky_relu(x, 0.25)), {}, "batch")(x)
    np.testing.assert_array_equal(found[0], F.relu(torch.from_numpy(x)))
    np.testing.assert_array_equal(found[1], F.leaky_relu(torch.from_numpy(x), 0.25))


def check_nan_through_a_matmul(mesh, type_name, kernel):
    """NaN in a token spoils that token's results, and NaN in a weight's row spoils that column."""
    rng = np.random.default_rng(0)
    weight, values = quantized(rng.normal(size=(64, 256)), type_name)
    run = mesh.compile(lambda w, x: ops.relu(x @ w["w"].T), {"w": weight}, "mirrored", kernel=kernel)
    for tokens in (1, 9):
        x = rng.normal(size=(tokens, 256))
        x[tokens // 2, 77] = np.nan
        found, expected = run(x), np.maximum(x @ values.T, 0)
        np.testing.assert_array_equal(np.isnan(found), np.isnan(expected), err_msg=f"{type_name}, {kernel}")
    assert relative_error(found[:4], expected[:4]) < 3e-2

    if type_name not in CODEBOOK_TYPES:
        weight.data[5] = 0xFF  # as a float of any width, and as a block's scale, this is NaN
        run = mesh.compile(lambda w, x: x @ w["w"].T, {"w": weight}, "mirrored", kernel=kernel)
        assert (np.isnan(run(np.ones((9, 256)))) == (np.arange(64) == 5)).all(), (type_name, kernel)


def check_packed_attention(mesh, causal, window, head_dim=16, policy="mirrored", lengths=(70, 1, 131), kernel=None):
    """The fused op with grouped heads, against PyTorch on each sequence. One query holds NaN.

    With a `kernel`, a BF16 identity matrix follows, which makes CUDA take its BF16 attention.
    """
    rng, rows = np.random.default_rng(0), sum(lengths)
    q, k, v = (rng.standard_normal((rows, heads * head_dim), np.float32) for heads in (6, 2, 2))
    key_mask = np.where(np.arange(rows) % 11 == 5, -np.inf, 0)
    q[3, 0] = np.nan

    def attend(w, q, k, v, key_mask):
        bias = head_ops.causal_bias(q, lengths, 6, window, causal)
        options = {"lengths": lengths, "scale": 0.2, "causal": causal, "window": window}
        mixed = head_ops.attention(q, k, v, bias, key_mask, **options)
        return mixed @ w["identity"].T if kernel else mixed

    expected = []
    for own in np.split(np.arange(rows), np.cumsum(lengths)[:-1]):
        distance = own[:, None] - own
        visible = (abs(distance) < (window or rows)) & ((distance >= 0) | (not causal)) & (key_mask[own] == 0)
        by_head = (torch.from_numpy(x[own]).reshape(len(own), -1, head_dim).transpose(0, 1) for x in (q, k, v))
        mixed = F.scaled_dot_product_attention(*by_head, torch.from_numpy(visible), scale=0.2, enable_gqa=True)
        expected.append(mixed.transpose(0, 1).reshape(len(own), -1).numpy())
    expected = np.concatenate(expected)
    assert np.isnan(expected[3, :head_dim]).all()
    identity = torch.eye(6 * head_dim, dtype=torch.bfloat16)
    found = mesh.compile(attend, {"identity": identity}, policy, kernel=kernel)(q, k, v, key_mask)
    if kernel:
        assert np.isnan(found[3]).all()
        assert relative_error(np.delete(found, 3, 0), np.delete(expected, 3, 0)) < 2e-2
    else:
        np.testing.assert_allclose(found, expected, atol=2e-5)
