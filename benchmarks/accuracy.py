"""Our error beside llama.cpp's, on real weights in files from its own converter and quantizer.

Exits with 1 unless `exact` is within 1e-4 of transformers on the dequantized weights, and the default's
error against F32 is at most 1.25 times llama.cpp's, on every device count.
"""

import argparse
import os
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

import meta_backend as mb
from benchmarks.contenders.pytorch import load_model
from benchmarks.files import DEFAULT_FOLDER, FLOAT_TYPES, QUANT_TYPES, ModelFiles
from benchmarks.trial import run_trial

PROMPTS = [
    "a red fox in snow",
    "An oil painting of a lighthouse at dusk, seen from a small boat on a rough sea, in thick strokes.",
    "Close-up photograph of an old watchmaker's hands, brass gears on green felt, shallow depth of field, warm light.",
    "A café in Zürich at 7 a.m.: wet cobbles, a tram passing, two people arguing over a newspaper.",
    " ".join(f"In panel {n}, a robot waters {n + 2} sunflowers while the sky turns darker." for n in range(1, 13)),
]


def states_of(model, inputs):
    with torch.inference_mode():
        return [model(input_ids=torch.from_numpy(ids)).last_hidden_state[0].numpy() for ids in inputs]


def error(found, expected):
    found, expected = np.concatenate(found), np.concatenate(expected)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def dequantized(folder, path):
    model = load_model(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, model.config.num_layers)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, parameter in model.named_parameters():
        tensor = tensors[names.get_name(name, try_suffixes=(".weight",))]
        parameter.data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="flan-t5-base")
    parser.add_argument("--types", nargs="+", default=FLOAT_TYPES + QUANT_TYPES, choices=FLOAT_TYPES + QUANT_TYPES)
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--work", type=Path, default=DEFAULT_FOLDER)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()

    files, cores, passed = ModelFiles(arguments.model, arguments.work), os.sched_getaffinity(0), True
    inputs = [np.array([ids]) for ids in transformers.AutoTokenizer.from_pretrained(files.folder)(PROMPTS).input_ids]
    f32 = states_of(load_model(files.folder), inputs)
    meshes = [mb.Mesh(f"{count}xcpu", threads=1) for count in arguments.devices]
    print(f"| file | llama.cpp | default on {arguments.devices} devices | worst ratio | split against whole | exact |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in arguments.types:
        path = files.gguf(name)

        def ours(mesh, precision, path=path):
            encoder = mb.load(path, mesh, "tensor", precision=precision)
            return [encoder.encode(prompt).last_hidden_state[0] for prompt in PROMPTS]

        theirs = error(run_trial("llama", {"path": str(path), "threads": len(cores)}, inputs, cores, 0).states, f32)
        defaults, expected = (
            [ours(mesh, "default") for mesh in meshes],
            states_of(dequantized(files.folder, path), inputs),
        )
        errors = [error(found, f32) for found in defaults]
        split = max(error(found, defaults[0]) for found in defaults)
        exact = max(error(ours(mesh, "exact"), expected) for mesh in meshes)
        passed &= bool(exact <= 1e-4 and max(errors) <= 1.25 * theirs)
        shown = ", ".join(f"{each:.3g}" for each in errors)
        print(
            f"| {name} | {theirs:.3g} | {shown} | {max(errors) / theirs:.2f} | {split:.1e} | {exact:.1e} |", flush=True
        )
    for mesh in meshes:
        mesh.close()
    print("RESULT: PASS" if passed else "RESULT: FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
