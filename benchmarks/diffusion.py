"""A denoising step and a VAE decode at 512 x 512, beside diffusers, stable-diffusion.cpp and OpenVINO.

"flux" is FLUX.1 cut to 2 double and 4 single blocks. diffusers and OpenVINO always get its floats. Each engine has a
process of its own, and those of one case take turns, so each needs its memory at once: up to 8 GB. "1x2" is one
device with all the threads, and "2x1" two with half each. The rows with LoRAs have four of rank 32. stable-
diffusion.cpp gives FLUX 256 tokens of text, so it gets 640 x 512 pixels, which makes the same 1,536 tokens in all.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.contenders import diffusion
from benchmarks.diffusion_files import DiffusionFiles
from benchmarks.files import DEFAULT_FOLDER
from benchmarks.machine import cpu_name

# An engine's idle threads spin for a while after its call.
_SETTLE_SECONDS = 0.2
_MOST_SECONDS = 3600
_USUAL = ("diffusers", "sd.cpp-flash", "ours-1x2", "ours-2x1")
_RIVALS = ("diffusers", "diffusers-bf16", "sd.cpp", "openvino")


def serve(pipe, engine, setting, cores):
    os.sched_setaffinity(0, cores)
    start = time.perf_counter()
    with diffusion.ENGINES[engine](setting) as call:
        # stable-diffusion.cpp builds its graph anew for every step, so its first is like the others.
        result = None if engine.startswith("sd.cpp") else np.asarray(call(), np.float32)
        pipe.send((result, time.perf_counter() - start))
        while pipe.recv():
            start = time.perf_counter()
            call()
            pipe.send(time.perf_counter() - start)


def answer(pipe):
    if not pipe.poll(_MOST_SECONDS):
        raise TimeoutError("an engine has not answered")
    return pipe.recv()


def measure(engines, setting, cores):
    """For each engine: its first result, the seconds until then, and those of each later call."""
    context = multiprocessing.get_context("spawn")
    pipes, processes, firsts = {}, [], {}
    samples = {engine: [] for engine in engines}
    try:
        for engine in engines:
            pipes[engine], theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(theirs, engine, setting, cores)))
            processes[-1].start()
            theirs.close()
            firsts[engine] = answer(pipes[engine])
        for _ in range(setting.calls):
            for engine, pipe in pipes.items():
                time.sleep(_SETTLE_SECONDS)
                pipe.send(True)
                samples[engine].append(answer(pipe))
    finally:
        for pipe, process in zip(pipes.values(), processes, strict=True):
            if process.is_alive():
                pipe.send(False)
            process.join(60)
    return {engine: (*firsts[engine], samples[engine]) for engine in engines}


def _rival_of(engine):
    """The settings of one rival count as one, at their best."""
    return max((rival for rival in _RIVALS if engine.startswith(rival)), key=len, default=None)


def median_ratio(numerators, denominators):
    """Round by round, because a shared machine's speed drifts."""
    return statistics.median(np.divide(numerators, denominators))


def report(name, rows):
    times = {engine: samples for engine, (_, _, samples) in rows.items()}
    best = {}
    for engine, samples in times.items():
        if rival := _rival_of(engine):
            best[rival] = min(samples, best.get(rival, samples), key=statistics.median)
    expected = next((result for engine, (result, _, _) in rows.items() if _rival_of(engine) == "diffusers"), None)
    print(f"{name}\n  {'':24} {'s':>6} {'least':>6} {'most':>6} {'ready, s':>9} {'error':>6}  speed over")
    for engine, (result, ready, samples) in rows.items():
        error, notes = "", []
        if engine.endswith("-loras"):
            if plain := times.get(engine.removesuffix("-loras")):
                notes = [f"(the LoRAs add {median_ratio(samples, plain) - 1:.1%})"]
        elif result is not None and expected is not None:
            error = f"{np.linalg.norm(result - expected) / np.linalg.norm(expected):.0e}"
        if engine.startswith("ours") and not notes:
            notes = [f"{rival} {median_ratio(theirs, samples):.2f}" for rival, theirs in best.items()]
        spread = f"{statistics.median(samples):6.2f} {min(samples):6.2f} {max(samples):6.2f} {ready:9.1f}"
        print(f"  {engine:24} {spread} {error:>6}  {', '.join(notes)}", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=diffusion.CASES, default=list(diffusion.CASES))
    parser.add_argument("--engines", nargs="+", choices=diffusion.ENGINES, default=_USUAL)
    parser.add_argument("--bf16", action="store_true", help="add diffusers in BF16")
    sd_cli_help = "stable-diffusion.cpp's program, built with GGML_LLAMAFILE=ON; without it, that peer is left out"
    parser.add_argument("--sd-cli", type=Path, help=sd_cli_help)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--work", type=Path, default=DEFAULT_FOLDER / "diffusion", help="where the files are kept")
    parser.add_argument("--prepare", action="store_true", help="only make the files")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 2 <= arguments.threads <= len(os.sched_getaffinity(0)):
        parser.error("give at least one round, and from two threads to as many as there are cores")
    return arguments


def main():
    arguments = parse_arguments()
    engines = [engine for engine in arguments.engines if arguments.sd_cli or not engine.startswith("sd.cpp")]
    if arguments.bf16 and "diffusers-bf16" not in engines:
        engines.append("diffusers-bf16")
    files, cores = DiffusionFiles(arguments.work), sorted(os.sched_getaffinity(0))[: arguments.threads]
    print(f"{cpu_name()}, {arguments.threads} threads", flush=True)
    for name, case in diffusion.CASES.items():
        chosen = [engine for engine in engines if diffusion.applies(engine, case)]
        if name not in arguments.cases or not chosen:
            continue
        setting = diffusion.Setting(case, files, arguments.threads, arguments.rounds, arguments.sd_cli)
        for engine in chosen:
            diffusion.prepare(engine, setting)
        if not arguments.prepare:
            report(name, measure(chosen, setting, cores))


if __name__ == "__main__":
    main()
