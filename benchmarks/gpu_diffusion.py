"""A step of FLUX.1 and a VAE decode on one GPU, beside diffusers. It needs a CUDA build of torch.

Every engine is given BF16 tensors on the GPU and returns one there, and the whole call is timed. The reference for the
errors is diffusers in F32 on the BF16 weights, so they include what a quantized file has lost.
"""

import argparse
import gc
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import torch

import meta_backend as mb
from benchmarks.diffusion_files import DiffusionFiles, empty_module, seeded_state
from benchmarks.files import DEFAULT_FOLDER
from benchmarks.machine import cpu_name
from benchmarks.quick_files import Flux, empty_pipeline

_OURS = ("BF16", "Q8_0", "Q4_K", "BF16:fast", "Q4_K:fast", "Q4_K:6GB")
_PEERS = ("eager", "compiled", "Q8_0", "Q4_K")


def report(name, call, expected, rounds, part=None):
    """The first three calls compile and record."""

    def once():
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    first, _, _, *samples = (once() for _ in range(rounds + 3))
    error = ((call().float() - expected).norm() / expected.norm()).item()
    on_gpu = f"{part.forward.runner().model.device_seconds * 1e3:.1f}" if part else ""
    cells = f"{statistics.median(samples):.1f} | {min(samples):.1f} | {on_gpu} | {first / 1e3:.1f} | {error:.4f}"
    print(f"| {name} | {cells} |", flush=True)


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def peer_step(peer, flux, paths, config):
    if peer in paths:
        decoding = diffusers.GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
        settings = {"config": str(config), "quantization_config": decoding, "torch_dtype": torch.bfloat16}
        return diffusers.FluxTransformer2DModel.from_single_file(str(paths[peer]), **settings).cuda()
    module = flux.module(torch.bfloat16)
    if peer == "compiled":
        module.compile_repeated_blocks(fullgraph=True)
    return module


def measure_steps(arguments, flux, paths, config):
    inputs = flux.inputs(arguments.size, "cuda")
    expected = flux.module(torch.float32)(**{name: x.float() for name, x in inputs.items()}).sample
    for peer in arguments.peers:
        free_memory()
        module = peer_step(peer, flux, paths, config)
        report(f"FLUX.1, diffusers, {peer}", lambda step=module: step(**inputs).sample, expected, arguments.rounds)
        del module
    for case in arguments.ours:
        free_memory()
        type_name, _, option = case.partition(":")
        precision, memory = ("fast", None) if option == "fast" else ("default", option or None)
        with mb.Mesh(arguments.devices, executor=arguments.executor, memory=memory) as mesh:
            step = mb.shard_pipeline(
                empty_pipeline(), mesh, (), denoiser=paths[type_name], precision=precision
            ).transformer
            report(f"FLUX.1, ours, {case}", lambda step=step: step(**inputs).sample, expected, arguments.rounds, step)


def measure_decodes(arguments):
    def vae(dtype):
        module = empty_module("flux-vae")
        module.load_state_dict(seeded_state(module, torch.bfloat16), assign=True)
        return module.eval().to(dtype)

    free_memory()
    torch.backends.cudnn.allow_tf32 = False
    latents = torch.randn(1, 16, arguments.size // 8, arguments.size // 8, device="cuda", dtype=torch.bfloat16)
    expected = vae(torch.float32).cuda().decode(latents.float()).sample
    peers = {"eager": vae(torch.bfloat16).cuda()} if "eager" in arguments.peers else {}
    if "compiled" in arguments.peers:
        peers["compiled, channels last"] = tuned = vae(torch.bfloat16).cuda().to(memory_format=torch.channels_last)
        tuned.decoder.compile()
    for name, peer in peers.items():
        report(f"VAE, diffusers, {name}", lambda peer=peer: peer.decode(latents).sample, expected, arguments.rounds)
    with mb.Mesh(arguments.devices, executor=arguments.executor) as mesh:
        for type_name, dtype in (("BF16", torch.bfloat16), ("F16", torch.float16), ("F32", torch.float32)):
            ours = mb.shard_pipeline(empty_pipeline(vae=vae(dtype)), mesh, (), vae=True).vae
            given = latents.to(dtype)
            report(f"VAE, ours, {type_name}", lambda v=ours, x=given: v.decode(x).sample, expected, arguments.rounds)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--work", type=Path, default=DEFAULT_FOLDER / "diffusion", help="where the files are kept: 43 GB")
    add("--parts", nargs="+", choices=("flux", "vae"), default=["flux", "vae"])
    add("--ours", nargs="*", default=_OURS, help="a weight type, and after a colon `fast` or a memory budget")
    add("--peers", nargs="*", choices=_PEERS, default=_PEERS, help="the last two are diffusers' own GGUF loading")
    add("--devices", default="cuda:0")
    add("--executor", choices=("ray", "inline"), default="ray")
    add("--blocks", type=int, nargs=2, default=[19, 38], help="FLUX's double and single ones")
    add("--size", type=int, default=1024, help="of the square picture")
    add("--rounds", type=int, default=10)
    add("--prepare", action="store_true", help="only make the files")
    return parser.parse_args()


def make_files(arguments, flux):
    files, name = DiffusionFiles(arguments.work), "flux-{}-{}".format(*arguments.blocks)
    types = {case.partition(":")[0] for case in arguments.ours} | set(arguments.peers) - {"eager", "compiled"}

    def made(type_name):
        return files.made(f"{name}-{type_name}.gguf", lambda path: flux.write(path, type_name))

    with ThreadPoolExecutor() as pool:
        return dict(zip(types, pool.map(made, types), strict=True)), files.made(f"{name}-config", flux.save_config)


@torch.no_grad()
def main():
    arguments = parse_arguments()
    if "flux" in arguments.parts:
        flux = Flux(*arguments.blocks)
        paths, config = make_files(arguments, flux)
    if arguments.prepare:
        return
    print(f"{torch.cuda.get_device_name()}, {cpu_name()}, torch {torch.__version__}, {arguments.executor}\n")
    print("| engine | median, ms | least | on the GPU | first call, s | error |\n|---|--:|--:|--:|--:|--:|")
    if "flux" in arguments.parts:
        measure_steps(arguments, flux, paths, config)
    if "vae" in arguments.parts:
        measure_decodes(arguments)


if __name__ == "__main__":
    main()
