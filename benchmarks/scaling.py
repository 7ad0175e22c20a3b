"""One call on several one-core hosts, over the same call on one of them. It needs root.

The hosts are Ray nodes in network namespaces, with shaped links. "flux" is a step of FLUX.1 in Q4_K, cut to 2 double
and 4 single blocks, and "vae" is SD 1.5's decoder, both for 512 x 512 pixels. "t5" is 2 layers of T5-XXL in Q4_K, on
512 tokens. All layouts take turns, and a ratio is the median of the rounds' own.
"""

import argparse
import contextlib
import functools
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

import meta_backend as mb
from benchmarks.cluster import seconds, slowed
from benchmarks.contenders.diffusion import Step, empty_pipeline, inputs_of
from benchmarks.diffusion import median_ratio
from benchmarks.diffusion_files import DiffusionFiles, seeded_state
from benchmarks.files import DEFAULT_FOLDER
from benchmarks.gpu_files import repeated, write_gguf
from benchmarks.machine import cpu_name
from benchmarks.predictions import predict_last_call
from meta_backend.runtime.model import ShardedModel
from testbed import nodes

_T5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu", "vocab_size": 256}
_T5_LAYERS, _CALLS_TO_ADAPT = 2, 10


class Loaded(NamedTuple):
    call: Callable[[], np.ndarray]
    model: ShardedModel


def _write_t5(folder):
    transformers.T5Config(**_T5, num_layers=_T5_LAYERS).save_pretrained(folder)
    with torch.device("meta"):
        first = transformers.T5EncoderModel(transformers.T5Config(**_T5, num_layers=1))
    tensors = seeded_state(first, torch.bfloat16)
    del tensors["encoder.embed_tokens.weight"]
    tensors["encoder.block.0.layer.0.SelfAttention.q.weight"] /= 8  # T5 does not scale its scores
    write_gguf(folder / "model.gguf", "", repeated(tensors, lambda blocks: _T5_LAYERS), "Q4_K")


def load(case, files, mesh, policy):
    """It has been called once."""
    if case == "t5":
        encoder = mb.load(files.made(f"t5-{_T5_LAYERS}-Q4_K", _write_t5) / "model.gguf", mesh, policy)
        ids = np.random.default_rng(0).integers(3, _T5["vocab_size"], (1, 512))
        encoder.encode(input_ids=ids)
        return Loaded(lambda: encoder.encode(input_ids=ids).last_hidden_state, encoder._model)
    pipe, source = empty_pipeline(case), {"denoiser": files.flux("Q4_K")} if case == "flux" else {"vae": files.sd15()}
    mb.shard_pipeline(pipe, mesh, (), policy=policy, **source)
    part = pipe.transformer if case == "flux" else pipe.vae
    step = functools.partial(Step(part), *inputs_of(case))
    step()
    return Loaded(lambda: step().numpy(), (part if case == "flux" else part.decoder).forward.runner().model)


def compare(case, files, alone, mesh, policies, rounds):
    layouts = {"one host": load(case, files, alone, "auto")}
    layouts |= {policy: load(case, files, mesh, policy) for policy in policies}
    samples, results = {name: [] for name in layouts}, {}
    for _ in range(rounds):
        for name, layout in layouts.items():
            samples[name].append(seconds(lambda n=name, call=layout.call: results.update({n: call()})))
    expected = results["one host"]
    for name, (_, model) in layouts.items():
        times = predict_last_call(model).seconds, statistics.median(samples[name]), min(samples[name])
        ratio = median_ratio(samples["one host"], samples[name])
        difference = np.linalg.norm(results[name] - expected) / np.linalg.norm(expected)
        cells = [case, name, model.layout.preset, *(f"{each:.2f}" for each in (*times, ratio)), f"{difference:.1e}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        model.sleep()


def follow(case, files, mesh, slow_down, rounds):
    """The second host loses half of its core in mid-run. The rival has the shares that suit that from the start."""
    adapting = load(case, files, mesh, "auto")
    before = seconds(adapting.call)
    with slow_down, mb.Mesh("cpu@each", address=nodes.ADDRESS, threads=1, ratios=[2, 1]) as fitted:
        calls = [seconds(adapting.call) for _ in range(_CALLS_TO_ADAPT)]
        print(f"{case}, {adapting.model.layout.preset}: {before:.2f} s; then", *(f"{each:.2f}" for each in calls))
        fixed = load(case, files, fitted, adapting.model.layout.preset)
        ours, theirs = zip(*((seconds(adapting.call), seconds(fixed.call)) for _ in range(rounds)), strict=True)
    share = adapting.model.layout.ratios[0] / sum(adapting.model.layout.ratios)
    print(f"with {share:.0%} on the first host, it takes {median_ratio(ours, theirs):.2f} times as long as with 2 to 1")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--cases", nargs="+", choices=("flux", "t5", "vae"), default=["flux", "t5", "vae"])
    add("--policies", nargs="+", default=["auto"])
    add("--hosts", type=int, default=2)
    add("--megabits", type=int, default=1000)
    add("--slowed", action="store_true", help="a busy process takes half of the second host's core")
    add("--follow", action="store_true", help="instead, that process starts in mid-run, and the shares must follow")
    add("--rounds", type=int, default=5)
    add("--work", type=Path, default=DEFAULT_FOLDER / "diffusion", help="where the files are kept")
    arguments = parser.parse_args()
    if not 2 <= arguments.hosts <= len(os.sched_getaffinity(0)):
        parser.error("give from two hosts to as many as there are cores")
    return arguments


@torch.no_grad()
def main():
    arguments = parse_arguments()
    nodes.isolate()
    files = DiffusionFiles(arguments.work)
    print(f"{cpu_name()}, {arguments.hosts} hosts at {arguments.megabits} Mbit/s\n")
    if not arguments.follow:
        print("| Work | Policy | Preset | Predicted, s | Median | Least | Ratio | Difference |")
    # The hosts have room for the meshes that ours is compared with too. All take turns on the same cores.
    with nodes.Network(head_cpus=3, agents=False) as network:
        for _ in range(arguments.hosts - 1):
            network.add(cpus=2, agents=False).shape(arguments.megabits)
        os.sched_setaffinity(0, network.cores[:1])
        torch.set_num_threads(1)
        with (
            slowed(network.cores[1]) if arguments.slowed else contextlib.nullcontext(),
            mb.Mesh("cpu@each", address=nodes.ADDRESS, threads=1) as mesh,
            mb.Mesh(f"cpu@{nodes.HEAD}", address=nodes.ADDRESS, threads=1) as alone,
        ):
            for case in arguments.cases:
                if arguments.follow:
                    follow(case, files, mesh, slowed(network.cores[1]), arguments.rounds)
                else:
                    compare(case, files, alone, mesh, arguments.policies, arguments.rounds)


if __name__ == "__main__":
    main()
