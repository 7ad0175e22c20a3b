"""FLUX.1's single-stream block in the public ops, beside PyTorch: on two cores, or with --gpu on one card."""

import argparse
import statistics

import numpy as np
import torch

import meta_backend as mb
from benchmarks.gpu import error, median_ms
from benchmarks.machine import cpu_name
from benchmarks.own_models import in_turns
from testbed.flux_block import block_in_pytorch, pytorch_block, seeded_inputs, seeded_weights, single_stream_block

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


def on_a_gpu(weights, inputs, rounds):
    """The time on the card, without the copies of the inputs and of the result."""
    print(f"{len(inputs['x'])} tokens, on {torch.cuda.get_device_name()}")
    expected = pytorch_block(weights, inputs)
    for dtype in (torch.bfloat16, torch.float32):
        w = {name: torch.from_numpy(x).cuda().to(dtype) for name, x in weights.items()}
        given = [
            torch.from_numpy(x).cuda().to(torch.float32 if n in ("cos", "sin") else dtype) for n, x in inputs.items()
        ]
        found = block_in_pytorch(w, *given).float().cpu().numpy()
        milliseconds = median_ms(lambda w=w, given=given: block_in_pytorch(w, *given))
        print(f"  PyTorch eager, {dtype}: {milliseconds:.2f} ms, error {error(found, expected):.1e}")
    with mb.Mesh("cuda:0") as mesh:
        for name in ("BF16", "Q8_0", "F32"):
            stored = {key: mb.QuantTensor.quantize(x, name) if x.ndim == 2 else x for key, x in weights.items()}
            run, samples = mesh.compile(single_stream_block, stored), []
            for _ in range(rounds + 2):
                before = mesh._usage()[0].compute_seconds
                found = run(**inputs)
                samples.append(mesh._usage()[0].compute_seconds - before)
            print(f"  Ours, {name}: {statistics.median(samples[2:]) * 1e3:.2f} ms, error {error(found, expected):.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--tokens", type=int, help="4608 on a GPU, and otherwise 1536")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    inputs = seeded_inputs(HEADS, arguments.tokens or (4608 if arguments.gpu else 1536))
    (on_a_gpu if arguments.gpu else on_two_cores)(seeded_weights(HEADS), inputs, arguments.rounds)


if __name__ == "__main__":
    main()
