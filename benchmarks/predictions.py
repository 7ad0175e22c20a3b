"""The cost model's time for a call beside the measured one, on the devices of this host."""

import argparse
import dataclasses
import itertools
import statistics
from pathlib import Path

import numpy as np
import torch

import meta_backend as mb
from benchmarks.diffusion_files import DiffusionFiles
from benchmarks.files import DEFAULT_FOLDER, ModelFiles
from benchmarks.workloads import Loaded, Workloads

_CALLS, _WARM_CALLS = 12, 3


def report(label, loaded):
    samples = [(loaded.timed()[0], loaded.model.device_seconds) for _ in range(_CALLS)]
    call, on_device = map(statistics.median, zip(*samples[_WARM_CALLS:], strict=True))
    predicted = loaded.prediction()
    cells = (f"{each * 1e3:.1f}" for each in (predicted.seconds, call, predicted.compute, on_device))
    print(f"| {label} | {' | '.join(cells)} | {predicted.seconds / call - 1:+.0%} |", flush=True)


def report_encoders(mesh, arguments):
    for name, kind in itertools.product(arguments.models, arguments.types):
        encoder = mb.load(ModelFiles(name, arguments.work).folder, mesh, quantize=None if kind == "BF16" else kind)
        for shape in arguments.shapes:
            ids = np.random.default_rng(0).integers(3, 250, list(map(int, shape.split("x"))))
            loaded = Loaded(lambda encoder=encoder, ids=ids: encoder.encode(input_ids=ids), encoder._model)
            report(f"{name} {kind} | {shape}", loaded)
        encoder.unload()


def report_pictures(mesh, arguments):
    for side in arguments.sizes:
        workloads = Workloads(DiffusionFiles(arguments.work / "diffusion"), side, arguments.blocks, layers=0)
        for kind in arguments.types:
            report(f"FLUX {kind} | {side} px", dataclasses.replace(workloads, type_name=kind).load("flux", mesh))
        report(f"VAE | {side} px", workloads.load("vae", mesh))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="*", default=["xxl-8", "qwen3-8"], help="xxl-N is N seeded layers")
    add("--devices", default="cuda:0")
    add("--types", nargs="+", default=["BF16", "Q8_0"], help="of the weights")
    add("--shapes", nargs="+", default=["1x77", "1x512", "8x512"], help="batch x tokens, 4,096 tokens at most")
    add("--sizes", type=int, nargs="*", default=[1024], help="of the square pictures")
    add("--blocks", type=int, nargs=2, default=[4, 8], help="FLUX's double and single ones")
    add("--work", type=Path, default=DEFAULT_FOLDER, help="where model files are made and kept")
    arguments = parser.parse_args()
    print("| Model | Input | Predicted ms | Measured | Predicted, on the device | Measured | Error of the call |")
    with mb.Mesh(arguments.devices) as mesh:
        report_encoders(mesh, arguments)
        report_pictures(mesh, arguments)


if __name__ == "__main__":
    main()
