"""Two one-core nodes on shaped links: `auto` beside fixed policies, and T5-XXL beside one node."""

import argparse
import contextlib
import os
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np

import meta_backend as mb
from benchmarks.files import DEFAULT_FOLDER, ModelFiles
from benchmarks.machine import cpu_name
from testbed import nodes

SETTINGS = {"unshaped": None, "1 Gbit/s": 1000, "100 Mbit/s": 100, "one at half speed": 1000}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_turns(encoders, ids, rounds, warm=True):
    for encoder in encoders.values() if warm else ():
        encoder.encode(input_ids=ids)
    samples = [
        {name: seconds(lambda e=e: e.encode(input_ids=ids)) for name, e in encoders.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(each[name] for each in samples) for name in encoders}


@contextlib.contextmanager
def slowed(core):
    """A busy process takes half of the core."""
    with subprocess.Popen(["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]) as rival:
        try:
            yield
        finally:
            rival.kill()


def first_share(encoder):
    ratios = encoder._model.layout.ratios
    return f"{ratios[0] / sum(ratios):.0%}"


def choices(network, arguments):
    path, rng = ModelFiles("flan-t5-base", arguments.work).gguf("Q4_K"), np.random.default_rng(0)
    print("| Links | Goal | auto chose | Predicted | Measured | tensor | heads | batch | layers | auto / best |")
    for name in arguments.settings:
        network.nodes[1].shape(SETTINGS[name])
        with (
            slowed(network.cores[1]) if "half" in name else contextlib.nullcontext(),
            mb.Mesh("cpu@each", address=nodes.ADDRESS, threads=1) as mesh,
        ):
            fixed = {policy: mb.load(path, mesh, policy) for policy in ("tensor", "heads", "batch", "layers")}
            for goal in ("latency", "throughput"):
                encoders = {"auto": mb.load(path, mesh, f"auto:{goal}"), **fixed}
                chosen, ids = encoders["auto"]._model.layout, rng.integers(32000, size=(48, 256))
                if goal == "latency":
                    predicted, times = chosen.predicted.seconds, in_turns(encoders, ids[:1], 3 * arguments.rounds)
                else:  # for each of three calls with 16 prompts; a policy that is far behind is timed on 4 prompts
                    predicted = (chosen.predicted.seconds + 2 * chosen.predicted.period) / 3
                    times = {each: 4 * took for each, took in in_turns(encoders, ids[:4], 1, warm=False).items()}
                    close = {each: e for each, e in encoders.items() if times[each] < 2 * times["auto"]}
                    times |= {each: took / 3 for each, took in in_turns(close, ids, arguments.rounds, False).items()}
                row = [predicted, *(times[each] for each in ("auto", *fixed))]
                best = min(times[each] for each in fixed)
                winner = chosen.reason.split(", ")[1].partition(" is ")[0]
                cells = [name, goal, winner, *(f"{each * 1e3:,.0f}" for each in row), f"{times['auto'] / best:.2f}"]
                shares = (
                    f"first node's share: auto {first_share(encoders['auto'])}, batch {first_share(fixed['batch'])}"
                )
                print(f"| {' | '.join(cells)} | {shares}", flush=True)


def xxl(network, arguments):
    path, rng = ModelFiles(f"xxl-{arguments.layers}", arguments.work).gguf(arguments.type), np.random.default_rng(0)
    network.nodes[1].shape(1000)
    with (
        mb.Mesh("cpu@each", address=nodes.ADDRESS, threads=1) as mesh,
        mb.Mesh(f"cpu@{nodes.HEAD}", address=nodes.ADDRESS, threads=1) as alone,
    ):
        single = mb.load(path, alone)
        for goal, prompts in (("latency", 1), ("throughput", arguments.prompts)):
            if not prompts:
                continue
            auto = mb.load(path, mesh, f"auto:{goal}")
            times = in_turns(
                {"one": single, "two": auto}, rng.integers(32000, size=(prompts, 512)), arguments.rounds, prompts == 1
            )
            one, two = times.values()
            print(f"{prompts} x 512 tokens: one node {one:.2f} s, two {two:.2f} s, {one / two:.2f}x")
            print(f"  {auto._model.layout.reason}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("choices", "xxl"))
    parser.add_argument("--work", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--settings", nargs="*", default=list(SETTINGS), choices=SETTINGS)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompts", type=int, default=12, help="for throughput")
    parser.add_argument("--type", default="Q4_K")
    arguments = parser.parse_args()
    is_xxl = arguments.part == "xxl"
    if os.getpid() != 1:  # while the hub can be reached
        ModelFiles(f"xxl-{arguments.layers}" if is_xxl else "flan-t5-base", arguments.work).gguf(
            arguments.type if is_xxl else "Q4_K"
        )
    nodes.isolate()
    print(cpu_name())
    # The head has room for the mesh that stands for one node too. The two take turns on its core.
    with nodes.Network(head_cpus=1 + is_xxl) as network:
        network.add()
        os.sched_setaffinity(0, network.cores[:1])
        (xxl if is_xxl else choices)(network, arguments)


if __name__ == "__main__":
    main()
