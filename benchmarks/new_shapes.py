"""What a new shape costs a deep model, from tracing to the lowered programs, by stage and by depth."""

import argparse
import gc
import pickle
import time
from collections import defaultdict

import meta_backend as mb
from benchmarks.machine import cpu_name
from meta_backend.api.function import input_types
from meta_backend.backends.cpu.lowering import CPU_LOWERING
from meta_backend.backends.executable import prepared
from meta_backend.backends.kinds import kind_of
from meta_backend.ir.passes import optimize
from meta_backend.ir.tracing import record
from meta_backend.sharding.hardware import assumed
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import partition_and_fix
from meta_backend.sharding.search.auto import fastest_layout
from testbed.deep_model import seeded_inputs, seeded_weights, transformer


def timed(times, stage, function, *arguments):
    gc.collect()  # or a stage would pay for the garbage of those before it
    start = time.perf_counter()
    result = function(*arguments)
    times[stage].append(time.perf_counter() - start)
    return result


def time_stages(times, weights, inputs, devices, policy):
    """Each stage by itself. Only the first shape has its layout chosen and its weights placed."""
    types, given = input_types(weights), input_types(inputs)
    graph = timed(times, "passes", optimize, timed(times, "tracing", record, transformer, types, given)[0])
    hardware = assumed(["cpu"] * devices, [kind_of("cpu")] * devices, [0] * devices)
    timed(times, "auto", fastest_layout, Layout.of("auto", types, given, devices), graph, hardware, [], None)
    _, layout = timed(times, "first plan", partition_and_fix, graph, Layout.of(policy, types, given, devices))
    graph = optimize(record(transformer, types, input_types(seeded_inputs(inputs["image"].shape[1] + 100)))[0])
    plan, _ = timed(times, "later plan", partition_and_fix, graph, layout)
    program = timed(times, "pickling", lambda: pickle.loads(pickle.dumps(plan.programs[0])))
    timed(times, "backend passes", prepared, program, CPU_LOWERING, {})
    return len(graph.nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="*", default=[1, 2, 57])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--policy", default="tensor")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"Milliseconds, the least of {arguments.rounds} rounds, on {cpu_name()}")
    with mb.Mesh(f"{arguments.devices}xcpu", executor="inline", threads=1) as mesh:
        for blocks in arguments.blocks:
            weights, times = seeded_weights(blocks), defaultdict(list)
            run = mesh.compile(transformer, weights, arguments.policy)
            run(**seeded_inputs(8))
            for at in range(arguments.rounds):
                inputs = seeded_inputs(10 * blocks + 2 * at)
                nodes = time_stages(times, weights, inputs, arguments.devices, arguments.policy)
                small = seeded_inputs(10 + 2 * at)
                for stage in ("call with a new shape", "call with a known one"):
                    timed(times, stage, run, *small.values())
            stages = ", ".join(f"{stage} {1e3 * min(each):.1f}" for stage, each in times.items())
            print(f"{blocks} blocks, {nodes} nodes: {stages}")


if __name__ == "__main__":
    main()
