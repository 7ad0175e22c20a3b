"""What a prompt shows of meshes, compiled functions and tensors."""

import numpy as np
from support import save_seeded_t5

import meta_backend as mb


def test_reprs_say_what_a_thing_is(meshes):
    def project(w, x, mask):
        return x @ w["w"].T

    q = mb.QuantTensor.quantize(np.ones((1000, 1024)), "q8_0")
    run = meshes(2).compile(project, {"w": q}, "tensor")
    assert repr(run) == "<CompiledFunction project(x, mask): 1 weight of 1.1 MB, policy 'tensor', on cpu,cpu>"
    assert repr(q.to(meshes(2), mb.split(0))) == (
        "QuantTensor(q8_0[1000, 1024], split(0) on Mesh('cpu,cpu', threads=1, executor='inline'))"
    )
    assert repr([mb.split(1, [3, 0]), mb.split(0, ratios=[2, 1]), mb.MIRRORED]) == (
        "[split(1, sizes=[3, 0]), split(0, ratios=[2.0, 1.0]), MIRRORED]"
    )


def test_an_encoder_and_its_result_show_their_sizes(meshes, tmp_path):
    encoder = mb.load(save_seeded_t5(tmp_path), meshes(1), layers=[1])
    assert repr(encoder) == f"<TextEncoder '{tmp_path}': T5, 1 of 2 layers, width 32>"
    assert repr(encoder.encode(input_ids=[5, 1])).startswith("Encoding(hidden_states=float32[1, 1, 2, 32], input_ids=")
