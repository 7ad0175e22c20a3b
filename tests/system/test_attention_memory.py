"""Attention never stores its scores."""

import numpy as np
import reference_ops
from support import peak_above_idle, relative_error

import meta_backend as mb


def test_two_heads_of_16384_positions_need_under_300_mb(ray_meshes):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 16384, 64), np.float32)
    mesh, results = ray_meshes(1), []

    def attend(causal):
        results.append(mesh.compile(lambda w, q, k, v: mb.ops.attention(q, k, v, causal=causal), {})(q, k, v))

    kilobytes = peak_above_idle(mesh, [lambda: attend(False), lambda: attend(True)])
    assert max(kilobytes) < 300_000
    # The last query sees every key either way.
    for found in results:
        assert relative_error(found[:, -1:], reference_ops.attention(q[:, -1:], k, v)) < 1e-5
