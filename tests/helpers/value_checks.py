"""Checks that booleans mask and that NaN stays NaN. Each takes a mesh, so that CPUs and GPUs share them."""

import numpy as np
import reference_ops
import torch
import torch.nn.functional as F
from op_cases import Case
from packed_weights import quantized
from support import CODEBOOK_TYPES, relative_error

import meta_backend as mb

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
            with np.errstate(all="ignore"):
                expected = case.call(reference_ops, *map(np.float64, operands))
            found = run(*operands)
            if name.startswith("conv_transpose"):  # as documented, its NaN can reach further than PyTorch's
                assert not np.isnan(found).all()
                expected = np.where(np.isnan(found), np.nan, expected)
            np.testing.assert_allclose(found, expected, 2e-5, 2e-5, err_msg=f"{name}, operand {spoiled}")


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
    """Packed sequences with grouped heads, against PyTorch on each sequence. One query holds NaN.

    With a `kernel`, a BF16 identity matrix follows, which makes CUDA take its BF16 attention.
    """
    rng, rows = np.random.default_rng(0), sum(lengths)
    q, k, v = (rng.standard_normal((rows, heads * head_dim), np.float32) for heads in (6, 2, 2))
    key_mask = np.where(np.arange(rows) % 11 == 5, -np.inf, 0)
    q[3, 0] = np.nan

    def attend(w, q, k, v, key_mask):
        q, k, v = (x.reshape(rows, -1, head_dim).swapaxes(0, 1) for x in (q, k, v))
        options = {"lengths": lengths, "scale": 0.2, "causal": causal, "window": window}
        mixed = ops.attention(q, k, v, key_mask, **options).swapaxes(0, 1).flatten(1)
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


def check_casts(mesh):
    """Every float16 and the floats midway between them, which covers ties, subnormals and overflow."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(invalid="ignore"):
        x = np.concatenate([halves, halves[1:] / 2 + halves[:-1] / 2, np.float32([65520, 3e9, -3e9, 3.4e38, 1e-30])])
    run = mesh.compile(lambda w, x: [x.astype(name) for name in ("float16", "bfloat16", "int32")], {}, "batch")
    as_f16, as_bf16, as_integers = run(x)
    np.testing.assert_array_equal(as_f16, torch.from_numpy(x).half())
    np.testing.assert_array_equal(as_bf16, torch.from_numpy(x).bfloat16().float())
    np.testing.assert_array_equal(as_integers, np.trunc(np.nan_to_num(np.float64(x))).clip(-(2**31), 2**31 - 1))


def check_large_integers(mesh):
    ids = np.array([[2**31 - 1, -(2**31), 2**24 + 1], [2**24, -7, 0]], np.int32)

    def exact(o, x):
        moved = o.pad(x.T, 1, constant_values=2**30 + 1)[::-1]
        return moved, x[np.array([1, 0])] // 3, x % 5, x.max(1), x.min(0), x[:, 2:].sum(), x == 2**24, x[x[1, 2:]]

    for policy in ("mirrored", mb.split(0), mb.split(1)):
        results = mesh.compile(lambda w, x: exact(ops, x), {}, {"x": policy} if policy != "mirrored" else policy)(ids)
        for found, expected in zip(results, exact(np, ids), strict=True):
            np.testing.assert_array_equal(found, expected)


def check_the_least_float_as_a_mask(mesh):
    """transformers hides keys so. A query whose keys are all hidden then gets the mean of the values."""
    mask = np.where(MASK, 0, np.finfo(np.float32).min).astype(np.float32)
    found = mesh.compile(lambda w, q, mask: ops.attention(q, KEY, VALUE, mask), {})(QUERY, mask)
    np.testing.assert_allclose(found, torch_attention(mask), atol=1e-5)


def check_long_attention(mesh, policy="mirrored"):
    """More queries than a block holds, more keys than a chunk does, and heads wider than a tile."""
    rng = np.random.default_rng(0)
    for width, value_width, options in (
        (128, 128, {"causal": True}),
        (72, 300, {"window": 300, "relative_bias": rng.normal(size=(401, 2))}),
        (160, 40, {"mask": rng.normal(size=(810, 810)) * 4}),
    ):
        shapes = (2, 810, width), (1, 810, width), (1, 810, value_width)
        q, k, v = (rng.standard_normal(shape, np.float32) for shape in shapes)
        k *= np.linspace(0.5, 3, 810, dtype=np.float32)[:, None]  # so that later chunks raise the maximum
        run = mesh.compile(lambda w, q, k, v, options=options: ops.attention(q, k, v, **options), {}, policy)
        assert relative_error(run(q, k, v), reference_ops.attention(q, k, v, **options)) < 1e-5, options.keys()


def check_exchanges(mesh):
    """An all-to-all, a halo exchange and a gather, with odd sizes so that 16-bit pieces are not whole words."""
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 3, 17, 13)).astype(np.float32)
    devices = len(mesh.devices)
    uneven = mb.split(1, [17 - 3 * (devices - 1), *[3] * (devices - 1)])
    for dtype in ("float32", "float16", "int32"):

        def joined(w, a, b, dtype=dtype):
            return ops.concatenate([a.astype(dtype), b.astype(dtype)]), a.astype(dtype).reshape(-1)

        for other, kind in ((mb.split(2), "all_to_all"), (uneven, "halo_exchange")):
            run = mesh.compile(lambda w, a, b: joined(w, a, b)[0], {}, {"a": mb.split(1), "b": other})
            for _ in range(3):
                np.testing.assert_array_equal(run(a, b), np.concatenate([a, b]))
            assert devices == 1 or kind in str(run.explain())
        np.testing.assert_array_equal(mesh.compile(joined, {}, {"a": mb.split(1)})(a, b)[1], a.ravel())
