"""The peak memory and the time of a VAE decode: on one to three devices, in bands, and in diffusers.

Each row has new processes. Its memory is the most that a decoding process grew, so it includes the weights.
"""

import argparse
import multiprocessing
import os
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import diffusers
import numpy as np
import torch

import meta_backend as mb
from benchmarks.contenders.diffusion import empty_pipeline
from benchmarks.diffusion_files import DiffusionFiles
from benchmarks.files import DEFAULT_FOLDER
from benchmarks.machine import cpu_name

_THREADS = 2


def status_bytes(pid, field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def measured(load, pids, size):
    """The picture, the seconds of a second decode, and the most that one of the processes grew."""
    idle = {pid: status_bytes(pid, "VmRSS") for pid in pids}
    vae, latents = load(), torch.randn(1, 4, size // 8, size // 8, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        vae.decode(latents)
        start = time.perf_counter()
        picture = vae.decode(latents).sample.numpy()
    seconds = time.perf_counter() - start
    return picture, seconds, max(status_bytes(pid, "VmHWM") - before for pid, before in idle.items())


def in_diffusers(files, size):
    def load():
        vae = diffusers.AutoencoderKL.from_single_file(str(files.sd15()), config=str(files.config("vae")))
        return vae.to(memory_format=torch.channels_last)

    diffusers.logging.set_verbosity_error()
    torch.set_num_threads(_THREADS)
    return measured(load, [os.getpid()], size)


def on_a_mesh(files, size, devices, memory):
    torch.set_num_threads(1)
    warnings.filterwarnings("always", ".*bands")
    with mb.Mesh(f"{devices}xcpu", threads=max(1, _THREADS // devices), memory=memory) as mesh:
        pipe = empty_pipeline("vae")
        return measured(lambda: mb.shard_pipeline(pipe, mesh, (), vae=files.sd15()).vae, mesh._pids(), size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--budgets", nargs="+", default=["700MB"], help="of one device, a row for each")
    arguments = parser.parse_args()
    files = DiffusionFiles(DEFAULT_FOLDER / "diffusion")
    rows = {"diffusers": (in_diffusers,)}
    rows |= {f"{devices}xcpu": (on_a_mesh, devices, None) for devices in (1, 2, 3)}
    rows |= {f"cpu, {memory}": (on_a_mesh, 1, memory) for memory in arguments.budgets}
    print(f"{cpu_name()}, {arguments.size} x {arguments.size}\n{'':14} {'GB':>5} {'s':>6} {'error':>6}")
    expected = None
    for name, (run, *settings) in rows.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            picture, seconds, grown = pool.submit(run, files, arguments.size, *settings).result(3600)
        expected = picture if expected is None else expected
        error = np.linalg.norm(picture - expected) / np.linalg.norm(expected)
        print(f"{name:14} {grown / 1e9:5.2f} {seconds:6.1f} {error:6.0e}", flush=True)


if __name__ == "__main__":
    main()
