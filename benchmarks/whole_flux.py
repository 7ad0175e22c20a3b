"""FLUX.1 at its full size from a Q4_K file: who holds how much, and the wait for the first step.

The times count from this process's start, so they include its imports and Ray's start.
"""

import argparse
import re
import resource
import time

import diffusers
import gguf
import psutil
import torch

import meta_backend as mb
from benchmarks.diffusion_files import DiffusionFiles
from benchmarks.files import DEFAULT_FOLDER
from benchmarks.machine import cpu_name

_DEPTHS = {"double_blocks": 19, "single_blocks": 38}


def write_whole(short, path):
    """Every block is a copy of the first of its kind in `short`."""
    writer = gguf.GGUFWriter(path, "flux")
    for tensor in gguf.GGUFReader(short).tensors:
        names = [tensor.name]
        if block := re.fullmatch(r"(\w+_blocks)\.(\d+)\.(.*)", tensor.name):
            names = [f"{block[1]}.{index}.{block[3]}" for index in range(_DEPTHS[block[1]]) if block[2] == "0"]
        for name in names:
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def step_seconds(transformer, size, text_tokens):
    side = torch.arange(size / 16)
    places = torch.cartesian_prod(torch.zeros(1), side, side)
    embeddings = torch.randn(1, len(places), 64), torch.randn(1, text_tokens, 4096), torch.randn(1, 768)
    start = time.time()
    result = transformer(*embeddings, torch.tensor([0.5]), places, torch.zeros(text_tokens, 3), torch.tensor([3.5]))
    assert result.sample.isfinite().all()
    return time.time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="2xcpu")
    parser.add_argument("--policy", default="auto")
    parser.add_argument("--sizes", type=int, nargs="+", default=[512], help="of square pictures, a step at each")
    parser.add_argument("--text-tokens", type=int, default=512)
    parser.add_argument("--prepare", action="store_true", help="only make the file; do that first")
    arguments = parser.parse_args()
    files = DiffusionFiles(DEFAULT_FOLDER / "diffusion")
    path = files.made("flux-whole-Q4_K.gguf", lambda path: write_whole(files.flux("Q4_K"), path))
    if arguments.prepare:
        return

    def note(what):
        print(f"{time.time() - psutil.Process().create_time():6.1f} s  {what}", flush=True)

    parts = dict.fromkeys(("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2", "transformer"))
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), **parts)
    note(f"imported, on {cpu_name()}")
    with mb.Mesh(arguments.devices) as mesh, torch.no_grad():
        note("the mesh is up")
        mb.shard_pipeline(pipe, mesh, (), denoiser=path, policy=arguments.policy)
        note("sharded")
        for size in arguments.sizes:
            seconds = step_seconds(pipe.transformer, size, arguments.text_tokens)
            model = pipe.transformer.forward.runner().model
            own = model.device_seconds
            note(f"a step at {size}: {own:.1f} s on the devices, and {seconds - own:.1f} s more")
        file_bytes = path.stat().st_size
        held = next(iter(mesh._dispatcher.call(mesh._dispatcher.executor).held.values()))
        print(f"The file has {file_bytes / 1e9:.2f} GB. The policy is {model.layout.preset}: {model.layout.reason}.")
        for weights, pid in zip(held, mesh._pids(), strict=True):
            resident = psutil.Process(pid).memory_info().rss
            print(f"A device holds {weights / file_bytes:.1%} of it, in a process of {resident / 1e9:.2f} GB.")
        print(f"The caller's peak is {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
