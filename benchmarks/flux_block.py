"""FLUX.1's single-stream block in the public ops, beside PyTorch, on two cores."""

import argparse

import numpy as np
import torch

import meta_backend as mb
from benchmarks.machine import cpu_name
from benchmarks.own_models import in_turns
from testbed.flux_block import pytorch_block, seeded_inputs, seeded_weights, single_stream_block

HEADS = 24


def on_two_cores(weights, inputs, rounds):
    torch.set_num_threads(2)
    with mb.Mesh("2xcpu", threads=1) as pair, mb.Mesh("cpu", threads=1) as single:
        on_two, on_one = (mesh.compile(single_stream_block, weights, "tensor") for mesh in (pair, single))
        np.testing.assert_allclose(on_two(**inputs), pytorch_block(weights, inputs), atol=1e-4)
        calls = {
            "PyTorch, 2 threads": lambda: pytorch_block(weights, inputs),
            "1x1": lambda: on_one(**inputs),
            "2x1": lambda: on_two(**inputs),
        }
        in_turns(f"F32, {len(inputs['x'])} tokens, on {cpu_name()}", calls, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1536, help="a picture of 512 x 512, and its prompt")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    on_two_cores(seeded_weights(HEADS), seeded_inputs(HEADS, arguments.tokens), arguments.rounds)


if __name__ == "__main__":
    main()
