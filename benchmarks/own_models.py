"""sgemm beside numpy, ResNet-50 beside PyTorch, and planning beside Ray's start. Each on two cores, in turns."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "2"

import argparse
import re
import statistics
import time
from pathlib import Path

import numpy as np

import meta_backend as mb
from benchmarks.files import DEFAULT_FOLDER, ModelFiles
from benchmarks.machine import cpu_name
from meta_backend.runtime.ray.session import ray_session
from meta_backend.sharding.planning import partition
from meta_backend.tasks.encoder_spec import EncoderSpec

SIZE, ROUNDS = 2048, 21
# A peer's idle threads spin for a while after its call.
SETTLE_SECONDS = 0.3


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_turns(title, calls, rounds=ROUNDS):
    """The first is the peer. Each turn has a call to wake the cores, and then the one that counts."""
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(SETTLE_SECONDS)
            call()
            samples[name].append(seconds(call))
    print(title)
    for name, own in samples.items():
        ratio = statistics.median(np.divide(next(iter(samples.values())), own))
        print(f"  {name:24} {statistics.median(own) * 1e3:8.1f} ms  {ratio:.2f}x")


def sgemm(mesh):
    def function(w, a, b, c):
        return 1.5 * (a @ b) + 0.75 * c

    def in_place():
        result = a @ b
        result *= 1.5
        result += 0.75 * c
        return result

    a, b, c = np.random.default_rng(0).standard_normal((3, SIZE, SIZE), np.float32)
    run = mesh.compile(function, {}, {"a": mb.split(0), "c": mb.split(0)})
    np.testing.assert_allclose(run(a, b, c), in_place(), atol=1e-3)
    calls = {"numpy": in_place, "numpy, only A @ B": lambda: a @ b, "2x1, copies included": lambda: run(a, b, c)}
    in_turns(f"sgemm, {SIZE} cubed", calls)


def resnet(layouts):
    import torch
    from transformers import ResNetForImageClassification

    page = (Path(__file__).parents[1] / "docs/own-models.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example := {"__name__": "example"})
    torch.set_num_threads(2)
    images = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    peer = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").to(memory_format=torch.channels_last)
    calls = {"PyTorch": torch.inference_mode()(lambda: peer(torch.from_numpy(images)).logits.numpy())}
    for name, mesh in layouts.items():
        run = mesh.compile(example["resnet"], example["weights"])
        print(f"{name}: largest difference {np.abs(run(images) - calls['PyTorch']()).max():.1e}")
        calls[name] = lambda run=run: run(images)
    in_turns("ResNet-50, one image", calls)


def planning(work):
    spec = EncoderSpec(ModelFiles("xxl-24", work).folder)
    planned = seconds(lambda: partition(spec.trace([512])[0], spec.layout("tensor", 64)))
    start = time.perf_counter()
    with ray_session(2):
        print(f"planning T5-XXL for 64 devices: {planned:.2f} s; ray.init: {time.perf_counter() - start:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=DEFAULT_FOLDER, help="where the seeded T5-XXL is kept")
    print(cpu_name())
    planning(parser.parse_args().work)
    with mb.Mesh("2xcpu", threads=1) as pair:
        sgemm(pair)
        with mb.Mesh("cpu", threads=2) as single:
            resnet({"2x1": pair, "1x2": single})


if __name__ == "__main__":
    main()
