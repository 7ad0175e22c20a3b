"""What a prompt shows of meshes, compiled functions and tensors."""

import numpy as np

import meta_backend as mb


def test_reprs_say_what_a_thing_is(meshes):
    def project(w, x, mask):
        return x @ w["w"].T

    q = mb.QuantTensor.quantize(np.ones((1000, 1024)), "q8_0")
    run = meshes(2).compile(project, {"w": q}, "tensor")
    assert repr(run) == "<CompiledFunction project(x, mask): 1 weight of 1.1 MB, policy 'tensor', on cpu,cpu>"
    assert repr(q.to(meshes(2), mb.split(0))) == "QuantTensor(q8_0[1000, 1024], split(0) on Mesh('cpu,cpu', threads=1))"
    assert repr([mb.split(1, [3, 0]), mb.split(0, ratios=[2, 1]), mb.MIRRORED]) == (
        "[split(1, sizes=[3, 0]), split(0, ratios=[2.0, 1.0]), MIRRORED]"
    )
