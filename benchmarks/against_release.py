"""This code beside another release of it, in alternate calls.

Install that release in an environment of its own, and give its Python. A ratio over 1 means that this code is faster.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    model: str
    shapes: tuple[tuple[int, int], ...] = ((1, 512),)
    """Prompts by tokens."""
    quantize: str | None = None
    in_f16: bool = False


_GPU_SHAPES = ((1, 77), (1, 512), (8, 512))
ENCODERS = {
    "flan-t5-base F32": Case("flan-t5-base", ((1, 256),)),
    "clip-12 F32": Case("clip-12", ((1, 77),)),
    "xxl-2 BF16": Case("xxl-2"),
    "xxl-2 F16": Case("xxl-2", in_f16=True),
    "xxl-2 Q8_0": Case("xxl-2", quantize="q8_0"),
    "xxl-2 Q4_0": Case("xxl-2", quantize="q4_0"),
    "qwen3-2 Q8_0": Case("qwen3-2", quantize="q8_0"),
}
GPU_ENCODERS = {
    "xxl-8 BF16": Case("xxl-8", _GPU_SHAPES),
    "xxl-8 F16": Case("xxl-8", _GPU_SHAPES, in_f16=True),
    "xxl-8 Q8_0": Case("xxl-8", _GPU_SHAPES, "q8_0"),
    "xxl-8 Q4_0": Case("xxl-8", _GPU_SHAPES, "q4_0"),
    "qwen3-8 BF16": Case("qwen3-8", _GPU_SHAPES),
    "qwen3-8 Q8_0": Case("qwen3-8", _GPU_SHAPES, "q8_0"),
}
"""With enough layers for a GPU's time to count. They run only when they are named."""
VOICES = ("en_US-ljspeech-medium", "en_GB-cori-high")
_PHONEMES = 200
_SETTLE_SECONDS = 0.1
_WARM_UP_CALLS = 2  # a GPU captures its graph in the second


def work(devices):
    """Answers each line of standard input: a model to load, or the shape of the ids for one timed call of the last."""
    import meta_backend as mb

    with mb.Mesh(devices) as mesh:
        for request in map(json.loads, sys.stdin):
            start = time.perf_counter()
            if "source" in request:
                model = mb.load(request["source"], mesh, **request["options"])
                on_devices = 0
            elif len(request["shape"]) == 1:
                model.synthesize(_ids(request["shape"]), noise_scale=0, noise_w=0)
                on_devices = float("nan")  # a voice runs several graphs, and only the last one's time is kept
            else:
                model.encode(input_ids=_ids(request["shape"]))
                on_devices = model._model.device_seconds
            print("seconds", time.perf_counter() - start, on_devices, flush=True)


def _ids(shape):
    return np.arange(np.prod(shape)).reshape(shape) % 50 + 3


def ask(worker, **request):
    """The seconds of the whole call, and of the devices' part in it."""
    time.sleep(_SETTLE_SECONDS)
    print(json.dumps(request), file=worker.stdin, flush=True)
    answer = next(line for line in worker.stdout if line.startswith("seconds "))
    return [float(word) for word in answer.split()[1:]]


def start_worker(python, devices, folder):
    """It runs outside the checkout, whose code it would import.

    Its temporary folder is its own too. Cores are claimed there, and only the first mesh to claim them is pinned.
    """
    command = [python, Path(__file__).absolute(), "--work", devices]
    environment = os.environ | {"TMPDIR": folder}
    return subprocess.Popen(
        command, cwd=folder, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


def folder_of(case):
    from safetensors.torch import load_file, save_file

    from benchmarks.files import DEFAULT_FOLDER, ModelFiles

    files = ModelFiles(case.model, DEFAULT_FOLDER)

    def write_in_f16(folder):
        shutil.copytree(files.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        for shard in files.folder.glob("*.safetensors"):
            tensors = {name: tensor.half() for name, tensor in load_file(shard).items()}
            save_file(tensors, folder / shard.name, {"format": "pt"})

    return files._made(f"{case.model}-F16", write_in_f16) if case.in_f16 else files.folder


def compare(workers, name, rounds):
    if case := (ENCODERS | GPU_ENCODERS).get(name):
        source, options, shapes = str(folder_of(case)), {"quantize": case.quantize}, case.shapes
    else:
        source, options, shapes = name, {}, [(_PHONEMES,)]
    for worker in workers:
        ask(worker, source=source, options=options)
    for shape in shapes:
        seconds = [[ask(worker, shape=shape) for worker in workers] for _ in range(_WARM_UP_CALLS + rounds)]
        cells = []
        for theirs, ours in np.transpose(seconds[_WARM_UP_CALLS:]):
            times = " ".join(f"{statistics.median(each) * 1e3:8.2f}" for each in (theirs, ours))
            cells.append(f"{times} {statistics.median(theirs / ours):5.2f}")
        print(f"{name:22} {'x'.join(map(str, shape)):6}", *cells, sep=" |", flush=True)


def main():
    from benchmarks.machine import cpu_name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of the other release's environment")
    parser.add_argument("--devices", default="2xcpu")
    parser.add_argument("--cases", nargs="*", default=[*ENCODERS, *VOICES], help=f"also {', '.join(GPU_ENCODERS)}")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    print(f"{cpu_name()}, {arguments.devices}")
    print("Their ms, our ms and the ratio: of the whole call | on the devices", flush=True)
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        workers = [
            start_worker(arguments.python, arguments.devices, theirs),
            start_worker(sys.executable, arguments.devices, ours),
        ]
        for name in arguments.cases:
            compare(workers, name, arguments.rounds)
        for worker in workers:
            worker.communicate(timeout=60)


if __name__ == "__main__":
    work(sys.argv[2]) if sys.argv[1:2] == ["--work"] else main()
