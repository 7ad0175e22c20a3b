"""Every weight type with every kind of model on one GPU: the time on the GPU, over that from BF16.

Each model has a few layers of a published shape. The encoders get 512 tokens, and FLUX.1 a picture of 1024 x 1024.
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

import meta_backend as mb
from benchmarks.quick_files import Encoder, Flux, empty_pipeline
from meta_backend.backends.autotune.probe import Case, Probe
from meta_backend.backends.autotune.workloads import weight_rows
from meta_backend.ir.dtypes import WEIGHT_TYPES

_LAYERS = {"T5-XXL": 2, "Qwen3-4B": 4, "Gemma 3 12B": 2}


@functools.cache
def _some_rows(type_name, depth):
    return weight_rows(np.random.default_rng(0), WEIGHT_TYPES[type_name], depth)


def of_a_few_rows(matrix, type_name):
    """Quantizing all rows would take minutes, and the time of a matmul does not depend on them."""
    rows = _some_rows(type_name, matrix.shape[1])
    return rows[np.arange(len(matrix)) % len(rows)]


def median_ms(call, model):
    def once():
        call()
        return model().device_seconds * 1e3

    return statistics.median([once() for _ in range(13)][3:])


def encoder_timer(name, folder):
    seeded, ids = Encoder(name, _LAYERS[name]), Encoder.input_ids(512)

    def measure(mesh, type_name):
        encoder = mb.load(seeded.write(folder, type_name, of_a_few_rows), mesh)
        return median_ms(lambda: encoder.encode(input_ids=ids, mask_padding=False), lambda: encoder._model)

    return measure


def flux_timer(folder):
    flux, inputs = Flux(1, 2), Flux.inputs(1024, "cpu")

    def measure(mesh, type_name):
        flux.write(folder / "flux.gguf", type_name, of_a_few_rows)
        step = mb.shard_pipeline(empty_pipeline(), mesh, (), denoiser=folder / "flux.gguf").transformer
        return median_ms(lambda: step(**inputs), lambda: step.forward.runner().model)

    return measure


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=WEIGHT_TYPES, default=list(WEIGHT_TYPES))
    parser.add_argument("--device", default="cuda:0")
    arguments = parser.parse_args()
    types = list(dict.fromkeys(["BF16", *arguments.types]))
    Probe(1, arguments.device).outcomes([Case(name, "large") for name in types])  # in one process, and not one each

    with tempfile.TemporaryDirectory() as folder, mb.Mesh(arguments.device, executor="inline") as mesh:
        timers = {name: encoder_timer(name, Path(folder, name)) for name in _LAYERS}
        timers["FLUX.1"] = flux_timer(Path(folder))
        print(f"| ms | {' | '.join(timers)} |\n|---|{'--:|' * len(timers)}")
        from_bf16 = None
        for type_name in types:
            row = [measure(mesh, type_name) for measure in timers.values()]
            from_bf16 = from_bf16 or row
            cells = (f"{ms:.2f} ({ms / base:.2f})" for ms, base in zip(row, from_bf16, strict=True))
            print(f"| {type_name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
