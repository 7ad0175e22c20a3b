"""Kills, stops and cut links at random moments, while two nodes make pictures; and memory over many requests."""

import argparse
import contextlib
import functools
import os
import random
import statistics
import time
from collections import Counter

import diffusers
import numpy as np
import torch

import meta_backend as mb
from benchmarks.cluster import slowed
from meta_backend.integrations.generation import ImageGenerator
from meta_backend.integrations.image_request import ImageRequest
from meta_backend.integrations.pipeline_files import PipelineFiles
from testbed import nodes
from testbed.faults import fault_run
from testbed.hub_models import download_model

_PIPELINE, _STEPS, _SEEDS = "google/ddpm-cifar10-32", 4, 4


def picturing(mesh):
    """One caller makes a picture at a time, by rows. The other has two in flight through a pipeline of layers."""
    files = PipelineFiles(_PIPELINE)
    reference = diffusers.DDPMPipeline.from_pretrained(files.folder.root.path)
    reference.set_progress_bar_config(disable=True)
    generators = (torch.Generator().manual_seed(seed) for seed in range(_SEEDS + 1))
    expected = [np.asarray(reference(num_inference_steps=_STEPS, generator=each).images[0], int) for each in generators]

    def call(generator, count, rng, answered):
        seed, times = rng.randrange(_SEEDS), []

        def on_step(done, total):
            if times:
                answered(times[-1])
            times.append(time.monotonic())

        pictures = generator.generate(ImageRequest(steps=_STEPS, seed=seed, count=count), on_step)
        return all(np.abs(np.asarray(each) - expected[seed + at]).max() <= 1 for at, each in enumerate(pictures))

    return [
        functools.partial(call, ImageGenerator(files, mesh, policy), n) for policy, n in (("rows", 1), ("layers", 2))
    ]


def memory_run(network, model, policy, requests):
    """Each actor's resident bytes, after a tenth of the requests and after all."""
    rng, marks = np.random.default_rng(0), []
    with mb.Mesh("cpu@each", address=nodes.ADDRESS, threads=1) as mesh:
        encoder = mb.load(model, mesh, policy)
        for count in range(1, requests + 1):
            encoder.encode(input_ids=rng.integers(96, size=(rng.integers(1, 4), rng.integers(1, 80))))
            if count in (requests // 10, requests):
                marks.append([process.memory_info().rss for node in network.nodes for process in node.actors()])
    return marks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--policies", nargs="*", default=["tensor", "layers"], help="for the requests")
    parser.add_argument("--retries", type=int, default=2, help="of the mesh")
    parser.add_argument("--busy", action="store_true", help="a busy process shares each node's core")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    model = str(download_model("google/flan-t5-small", local_files_only=os.getpid() == 1))
    if os.getpid() != 1:  # while the hub can be reached
        PipelineFiles(_PIPELINE).fetch()
    nodes.isolate()
    torch.set_num_threads(1)
    with nodes.Network() as network, contextlib.ExitStack() as rivals:
        network.add()
        for core in network.cores[:2] if arguments.busy else ():
            rivals.enter_context(slowed(core))
        for policy in arguments.policies if arguments.requests else ():
            for before, after in zip(*memory_run(network, model, policy, arguments.requests), strict=True):
                print(f"{policy}: {before / 1e6:.1f} to {after / 1e6:.1f} MB ({after / before - 1:+.1%})", flush=True)
        if arguments.faults:
            kinds = random.Random(arguments.seed).choices(["kill", "stop", "cut"], [12, 5, 3], k=arguments.faults)
            outcomes, slowest, recoveries, left = fault_run(
                network, picturing, kinds, arguments.seed, retries=arguments.retries
            )
            print(f"{Counter(kinds)}\ncalls: {dict(outcomes)}; the slowest took {slowest:.1f} s; left behind: {left}")
            for kind, seconds in recoveries.items():
                print(
                    f"recovery from a {kind}: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
                )


if __name__ == "__main__":
    main()
