"""Checks of a mesh whose devices use NCCL, whether its cards are real or fake."""

import numpy as np

import meta_backend as mb


def transports(mesh):
    return set(mesh._dispatcher.executor().transports.values())


def _whole_numbers(seed, *shape):
    """Their products and sums are exact."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def check_gathers(mesh, shape):
    """A running sum needs all of the dimension that it runs along."""
    x = _whole_numbers(0, *shape)
    for dim in range(len(shape)):
        run = mesh.compile(lambda w, x, dim=dim: mb.ops.cumsum(x + x, dim), {}, {"x": mb.split(dim)})
        np.testing.assert_array_equal(run(x), np.cumsum(x + x, dim), f"dim {dim}")


def two_branches(w, x, y):
    """Each branch has work to do while the other's sum is under way."""
    for _ in range(3):
        x, y = x @ w["a"].T, mb.ops.relu(mb.ops.relu(y) - 1) @ w["b"].T
        x, y = mb.ops.clip(x, -2, 2), mb.ops.clip(y, -2, 3)
    return x, y


def check_overlapping_sums(mesh, tokens, width):
    weights = {"a": _whole_numbers(1, width, width), "b": _whole_numbers(2, width, width)}
    run = mesh.compile(two_branches, weights, {"a": mb.split(1), "b": mb.split(1)}, precision="exact")
    for call in range(3):  # a GPU records its second call, and replays it in the third
        x, y = (_whole_numbers(3 + 2 * call + each, tokens, width) for each in range(2))
        results = run(x, y)
        for _ in range(3):
            x, y = np.clip(x @ weights["a"].T, -2, 2), np.clip(np.maximum(y - 1, 0) @ weights["b"].T, -2, 3)
        np.testing.assert_array_equal(results, (x, y))


def check_stages(mesh):
    """The devices send to each other, for which they form a further group."""
    weights, x = {name: _whole_numbers(seed, 16, 16) for seed, name in enumerate("ab")}, _whole_numbers(2, 4, 16)
    run = mesh.compile(lambda w, x: x @ w["a"].T @ w["b"].T, weights, "layers", precision="exact")
    np.testing.assert_array_equal(run(x), x @ weights["a"].T @ weights["b"].T)
