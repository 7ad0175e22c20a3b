"""A step of FLUX.1 in a real ComfyUI, from one Q4_K file: our loader against that of ComfyUI-GGUF.

Each engine has a ComfyUI of its own, and they take turns. A step lasts from one tick of the progress bar to the next.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.diffusion import median_ratio
from benchmarks.diffusion_files import DiffusionFiles
from benchmarks.files import DEFAULT_FOLDER
from benchmarks.machine import cpu_name
from benchmarks.workloads import Workloads
from testbed import comfyui
from testbed.comfyui import node

_FILE = "flux.gguf"
_PEER_FLAGS = {
    "gguf": [],
    "gguf-sdpa": ["--use-pytorch-cross-attention"],
    "gguf-sdpa-bf16": ["--use-pytorch-cross-attention", "--bf16-unet"],
}
_SEEDED_PROMPT = """
import torch

class SeededPrompt:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"
    INPUT_TYPES = classmethod(lambda cls: {"required": {}})

    def run(self):
        generator = torch.Generator().manual_seed(0)
        states, pooled = (torch.randn(shape, generator=generator) for shape in ((1, 512, 4096), (1, 768)))
        return ([[states, {"pooled_output": pooled, "guidance": 4.0}]],)

NODE_CLASS_MAPPINGS = {"SeededPrompt": SeededPrompt}
"""


def workflow_of(engine, side, steps, seed):
    """`engine` is one of the peer's settings, or the devices of our mesh."""
    if engine in _PEER_FLAGS:
        loading = {"model": node("UnetLoaderGGUF", unet_name=_FILE)}
    else:
        loading = {
            "mesh": node("MetaBackendMesh", devices=engine, policy="auto", precision="default", memory=""),
            "model": node("MetaBackendDiffusionModelLoader", mesh=["mesh", 0], unet_name=_FILE),
        }
    given = {"model": ["model", 0], "positive": ["prompt", 0], "negative": ["prompt", 0], "latent_image": ["empty", 0]}
    settings = {"seed": seed, "steps": steps, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    return loading | {
        "prompt": node("SeededPrompt"),
        "empty": node("EmptySD3LatentImage", width=side, height=side, batch_size=1),
        "sampler": node("KSampler", **given, **settings),
        "save": node("SaveLatent", samples=["sampler", 0], filename_prefix="latent"),
    }


def server_for(engine, base, model_file, arguments):
    for folder in ("custom_nodes", "models/diffusion_models"):
        (base / folder).mkdir(parents=True)
    (base / "models/diffusion_models" / _FILE).symlink_to(model_file)
    (base / "custom_nodes/seeded_prompt.py").write_text(_SEEDED_PROMPT)
    (base / "custom_nodes/ComfyUI-GGUF").symlink_to(arguments.gguf_nodes.resolve())
    return comfyui.started(arguments.checkout.resolve(), base, *_PEER_FLAGS.get(engine, ()))


def sample(server, workflow):
    """The seconds of its median step and of the whole run, and its latents."""
    run = server.run(workflow)
    (saved,) = run.outputs("latents")
    ticks = [time for time, kind, _ in run.events if kind == "progress"]
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(ticks))
    latents = safetensors.numpy.load(server.get("/view", **saved).data)["latent_tensor"]
    return step, run.events[-1][0] - run.events[0][0], latents


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("checkout", type=Path, help="of ComfyUI, with this package in its venv")
    add("gguf_nodes", type=Path, help="a checkout of ComfyUI-GGUF")
    add("--engines", nargs="+", default=["cpu", *_PEER_FLAGS], help="the first is the one that all are compared with")
    add("--size", type=int, default=512, help="of the square picture")
    add("--blocks", type=int, nargs=2, default=[2, 4], help="FLUX's double and single ones")
    add("--steps", type=int, default=2, help="two or more")
    add("--rounds", type=int, default=3, help="after one that loads the model")
    add("--work", type=Path, default=DEFAULT_FOLDER / "diffusion", help="where the file is kept")
    arguments = parser.parse_args()
    model_file = Workloads(DiffusionFiles(arguments.work), arguments.size, arguments.blocks, layers=0).flux_file()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        servers = {
            engine: stack.enter_context(server_for(engine, Path(folder, str(index)), model_file, arguments))
            for index, engine in enumerate(arguments.engines)
        }
        first, *rounds = (
            {
                engine: sample(server, workflow_of(engine, arguments.size, arguments.steps, seed))
                for engine, server in servers.items()
            }
            for seed in range(1 + arguments.rounds)
        )
    print(f"{cpu_name()}\n\n| Seconds (ratio) | A step | A whole run | The first run | Difference of the latents |")
    our_steps, our_runs, (expected, *_) = zip(*(each[arguments.engines[0]] for each in rounds), strict=True)
    for engine in arguments.engines:
        steps, runs, (latents, *_) = zip(*(each[engine] for each in rounds), strict=True)
        cells = (
            f"{statistics.median(steps):.2f} ({median_ratio(steps, our_steps):.2f})",
            f"{statistics.median(runs):.2f} ({median_ratio(runs, our_runs):.2f})",
            f"{first[engine][1]:.1f}",
            f"{np.linalg.norm(latents - expected) / np.linalg.norm(expected):.1e}",
        )
        print(f"| {engine} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
