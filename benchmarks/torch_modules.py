"""PyTorch modules through `compile_torch`, beside eager PyTorch and other engines, on the same two cores.

Each contender has a process of its own, and they take turns. A time is that of a whole call, from tensors to a result.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.contenders import modules
from benchmarks.machine import cpu_name, has_bf16

# An engine's idle threads spin for a while after its call.
_SETTLE_SECONDS = 0.15
_MOST_SECONDS = 3600


def serve(pipe, contender, model, folder, cores):
    os.sched_setaffinity(0, cores)
    start = time.perf_counter()
    with modules.CONTENDERS[contender](model, Path(folder)) as call:
        pipe.send((np.asarray(call(), np.float32), time.perf_counter() - start))
        while pipe.recv():
            call()  # to wake the cores
            start = time.perf_counter()
            call()
            pipe.send(time.perf_counter() - start)


def answer(pipe):
    if not pipe.poll(_MOST_SECONDS):
        raise TimeoutError("a contender has not answered")
    return pipe.recv()


def compare(model, contenders, rounds, folder):
    context, cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))[: modules.THREADS]
    pipes, processes, firsts = {}, [], {}
    for name in contenders:
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, name, model, folder, cores)))
        processes[-1].start()
        theirs.close()
        firsts[name] = answer(pipes[name])
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            time.sleep(_SETTLE_SECONDS)
            pipe.send(True)
            samples[name].append(answer(pipe))
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join(60)

    eager = min((samples[name] for name in contenders if name in modules.EAGER), key=statistics.median)
    expected = firsts["eager"][0]
    print(f"{model}\n  {'':22} {'ms':>7} {'over eager':>10} {'error':>8} {'first call, s':>14}")
    for name, own in samples.items():
        error = np.linalg.norm(firsts[name][0] - expected) / np.linalg.norm(expected)
        ratio = statistics.median(np.divide(eager, own))
        print(f"  {name:22} {statistics.median(own) * 1e3:7.1f} {ratio:10.2f} {error:8.0e} {firsts[name][1]:14.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=modules.MODELS, default=list(modules.MODELS))
    parser.add_argument("--contenders", nargs="*", choices=modules.CONTENDERS, default=list(modules.CONTENDERS))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(cpu_name())
    for model in arguments.models:
        chosen = [
            name for name in dict.fromkeys([*modules.EAGER, *arguments.contenders]) if modules.applies(name, model)
        ]
        with tempfile.TemporaryDirectory() as folder:
            compare(model, [name for name in chosen if has_bf16() or "BF16" not in name], arguments.rounds, folder)


if __name__ == "__main__":
    main()
