"""One call on several hosts, over the same call on one of them. It needs root.

The hosts are Ray nodes in network namespaces, with shaped links. "flux" is a step of FLUX.1 in Q4_K, "vae" is its
decoder, and "t5" is T5-XXL in Q4_K. All layouts take turns, and a ratio is the median of the rounds' own.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
from pathlib import Path

import numpy as np
import torch

import meta_backend as mb
from benchmarks.cluster import slowed
from benchmarks.contenders import rpc
from benchmarks.diffusion import median_ratio
from benchmarks.diffusion_files import DiffusionFiles
from benchmarks.files import DEFAULT_FOLDER
from benchmarks.machine import cpu_name
from benchmarks.workloads import CASES, Workloads
from testbed import nodes

_CALLS_TO_ADAPT = 10
_COLUMNS = {
    "case": "", "hosts": "", "engine": "", "preset": "", "predicted": ".2f", "seconds": ".2f", "least": ".2f",
    "computing": ".2f", "ratio": ".2f", "difference": ".1e",
}  # fmt: skip


def mesh_on(network, hosts, **options):
    devices = ",".join(f"cpu@{node.address}" for node in network.nodes[:hosts])
    return mb.Mesh(devices, address=nodes.ADDRESS, threads=network.cores_each, **options)


def timed_with_usage(loaded):
    """The call's seconds, those for which its busiest device computed, and its result."""
    usage = loaded.model._dispatcher.usage
    before = usage()
    seconds, result = loaded.timed()
    return (
        seconds,
        max(new.compute_seconds - old.compute_seconds for old, new in zip(before, usage(), strict=True)),
        result,
    )


def our_rows(case, workloads, meshes, policies, rounds):
    """`meshes` has one for each number of hosts."""
    keys = [(1, "auto"), *((hosts, policy) for hosts in meshes if hosts > 1 for policy in policies)]
    layouts = {(hosts, policy): workloads.load(case, meshes[hosts], policy) for hosts, policy in keys}
    samples = [{key: timed_with_usage(each) for key, each in layouts.items()} for _ in range(rounds)]
    alone, _, (expected, *_) = zip(*(each[keys[0]] for each in samples), strict=True)
    for (hosts, policy), loaded in layouts.items():
        seconds, computing, (result, *_) = zip(*(each[hosts, policy] for each in samples), strict=True)
        yield {
            "case": case,
            "hosts": hosts,
            "engine": policy,
            "preset": loaded.model.layout.preset,
            "predicted": loaded.prediction().seconds,
            "seconds": statistics.median(seconds),
            "least": min(seconds),
            "computing": statistics.median(computing),
            "ratio": median_ratio(alone, seconds),
            "difference": float(np.linalg.norm(result - expected) / np.linalg.norm(expected)),
        }
        loaded.model.sleep()


def peer_rows(case, workloads, network, arguments):
    """Each is timed once, and its ratio is over its own time on one host."""
    if case == "t5" and arguments.llama:
        engine, measure = "llama.cpp", functools.partial(rpc.llama_seconds, folder=arguments.llama)
    elif case == "flux" and arguments.sd_cpp:
        flags = ["--fa"] if arguments.sd_cpp_flash else []
        engine = "stable-diffusion.cpp"
        measure = functools.partial(rpc.sd_cpp_seconds, folder=arguments.sd_cpp, flags=flags)
    else:
        return
    times = {}
    for hosts in (1, *(arguments.peer_hosts or arguments.hosts)):
        times[hosts] = seconds = measure(network, hosts, workloads=workloads)
        yield {"case": case, "hosts": hosts, "engine": engine, "seconds": seconds, "ratio": times[1] / seconds}


def compare(workloads, network, arguments):
    report = {"version": 1, "cpu": cpu_name(), "cores": arguments.cores, "megabits": arguments.megabits, "rows": []}
    print(f"| {' | '.join(_COLUMNS)} |")
    with contextlib.ExitStack() as stack:
        if arguments.slowed:
            stack.enter_context(slowed(network.cores[1]))
        meshes = {hosts: stack.enter_context(mesh_on(network, hosts)) for hosts in (1, *arguments.hosts)}
        for case in arguments.cases:
            ours = our_rows(case, workloads, meshes, arguments.policies, arguments.rounds)
            for rows in (ours, peer_rows(case, workloads, network, arguments)):
                for row in rows:
                    cells = (format(row[name], spec) if name in row else "" for name, spec in _COLUMNS.items())
                    print(f"| {' | '.join(cells)} |", flush=True)
                    report["rows"].append(row)
                    if arguments.out:
                        arguments.out.write_text(json.dumps(report, indent=1))


def follow(case, workloads, network, arguments):
    """The second host loses half of its core in mid-run. The rival has the shares that suit that from the start."""
    with mesh_on(network, 2) as mesh:
        adapting = workloads.load(case, mesh, arguments.policies[0])
        before, preset = adapting.timed()[0], adapting.model.layout.preset
        with slowed(network.cores[1]), mesh_on(network, 2, ratios=[2, 1]) as fitted:
            calls = [adapting.timed()[0] for _ in range(_CALLS_TO_ADAPT)]
            print(f"{case}, {preset}: {before:.2f} s; then", *(f"{each:.2f}" for each in calls))
            fixed = workloads.load(case, fitted, preset)
            ours, theirs = zip(*((adapting.timed()[0], fixed.timed()[0]) for _ in range(arguments.rounds)), strict=True)
    share = adapting.model.layout.ratios[0] / sum(adapting.model.layout.ratios)
    print(f"with {share:.0%} on the first host, it takes {median_ratio(ours, theirs):.2f} times as long as with 2 to 1")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--policies", nargs="+", default=["auto"])
    add("--hosts", type=int, nargs="+", default=[2])
    add("--cores", type=int, default=1, help="of each host")
    add("--megabits", type=int, default=1000)
    add("--size", type=int, default=512, help="of the square picture")
    add("--blocks", type=int, nargs=2, default=[2, 4], help="FLUX's double and single ones")
    add("--layers", type=int, default=2, help="of T5")
    add("--kernel", help="for our matmuls; tile-int8 keeps them off AMX")
    add("--slowed", action="store_true", help="a busy process takes half of the second host's core")
    add("--follow", action="store_true", help="instead, that process starts in mid-run, and the shares must follow")
    add("--rounds", type=int, default=5)
    add("--llama", type=Path, help="a folder with llama-bench and its ggml-rpc-server")
    add("--sd-cpp", type=Path, help="a folder with sd-cli and its ggml-rpc-server")
    add("--sd-cpp-flash", action="store_true", help="turn its flash attention on")
    add("--peer-hosts", type=int, nargs="+", help="if not those of --hosts")
    add("--work", type=Path, default=DEFAULT_FOLDER / "diffusion", help="where the files are kept")
    add("--out", type=Path, help="a JSON file for the rows, which benchmarks.scaling_plot draws")
    arguments = parser.parse_args()
    if min(arguments.hosts) < 2 or max(arguments.hosts) * arguments.cores > len(os.sched_getaffinity(0)):
        parser.error("give from two hosts to as many as there are cores for")
    if (arguments.slowed or arguments.follow) and arguments.cores > 1:
        parser.error("only a host with one core can be slowed")
    return arguments


def make_files(workloads, arguments):
    """While this process still has every core."""
    files = workloads.files
    makers = {
        "flux": [workloads.flux_file, *([files.clip, files.flux_vae] if arguments.sd_cpp else [])],
        "t5": [workloads.t5_file, *([workloads.t5_file_for_llama] if arguments.llama else [])],
        "vae": [files.flux_vae],
    }
    for case in arguments.cases:
        for make in makers[case]:
            make()


@torch.no_grad()
def main():
    arguments = parse_arguments()
    nodes.isolate()
    files = DiffusionFiles(arguments.work)
    workloads = Workloads(files, arguments.size, arguments.blocks, arguments.layers, kernel=arguments.kernel)
    make_files(workloads, arguments)
    print(f"{cpu_name()}, hosts with {arguments.cores} of its cores, at {arguments.megabits} Mbit/s\n")
    # Each host has room for all the meshes, which take turns on its cores.
    cpus = arguments.cores * (len(arguments.hosts) + 1)
    with nodes.Network(cpus, agents=False, cores_each=arguments.cores) as network:
        for _ in range(max(arguments.hosts) - 1):
            network.add(cpus, agents=False).shape(arguments.megabits)
        os.sched_setaffinity(0, network.cores_of(0))
        torch.set_num_threads(1)
        if not arguments.follow:
            compare(workloads, network, arguments)
            return
        for case in arguments.cases:
            follow(case, workloads, network, arguments)


if __name__ == "__main__":
    main()
