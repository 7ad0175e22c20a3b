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
import transformers

import meta_backend as mb
from benchmarks.diffusion_files import seeded_state
from benchmarks.gpu_files import Flux, empty_pipeline, repeated, write_gguf
from meta_backend.backends.autotune.probe import Case, Probe
from meta_backend.backends.autotune.workloads import weight_rows
from meta_backend.ir.dtypes import WEIGHT_TYPES

_VOCABULARY, _TOKENS = 256, 512
_ENCODERS = {
    "T5-XXL": (
        transformers.T5EncoderModel,
        {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"},
        ("num_layers", 2),
    ),
    "Qwen3-4B": (
        transformers.Qwen3Model,
        {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8},
        ("num_hidden_layers", 4),
    ),
    "Gemma 3 12B": (
        transformers.Gemma3TextModel,
        {"hidden_size": 3840, "intermediate_size": 15360, "num_attention_heads": 16, "num_key_value_heads": 8},
        ("num_hidden_layers", 2),
    ),
}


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
    kind, settings, (depth_name, depth) = _ENCODERS[name]
    kind.config_class(**settings, **{depth_name: depth}, vocab_size=_VOCABULARY).save_pretrained(folder)
    with torch.device("meta"):
        first = kind(kind.config_class(**settings, **{depth_name: 1}, vocab_size=_VOCABULARY))
    tensors = repeated(seeded_state(first, torch.bfloat16), lambda blocks: depth)
    tensors.pop("encoder.embed_tokens.weight", None)
    ids = np.random.default_rng(0).integers(3, _VOCABULARY, (1, _TOKENS))

    def measure(mesh, type_name):
        encoder = mb.load(write_gguf(folder / "model.gguf", "", tensors, type_name, of_a_few_rows), mesh)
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
        timers = {name: encoder_timer(name, Path(folder, name)) for name in _ENCODERS}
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
