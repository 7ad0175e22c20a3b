"""This code beside another release of it, in alternate calls through the public interface.

Install that release in an environment of its own, and give its Python. A ratio over 1 means that this code is faster.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

# For each: the model, the options of `load`, and the tokens of its one prompt.
ENCODERS = {
    "flan-t5-base F32": ("flan-t5-base", {}, 256),
    "clip-12 F32": ("clip-12", {}, 77),
    "xxl-2 BF16": ("xxl-2", {}, 512),
    "xxl-2 Q8_0": ("xxl-2", {"quantize": "q8_0"}, 512),
    "xxl-2 Q4_0": ("xxl-2", {"quantize": "q4_0"}, 512),
    "qwen3-2 Q8_0": ("qwen3-2", {"quantize": "q8_0"}, 512),
}
VOICES = ("en_US-ljspeech-medium", "en_GB-cori-high")
_PHONEMES = 200
_SETTLE_SECONDS = 0.1


def work(devices):
    """Reads requests from standard input: a model to load, or null for one timed call of the last."""
    import meta_backend as mb

    with mb.Mesh(devices) as mesh:
        for line in sys.stdin:
            if request := json.loads(line):
                source, options, tokens = request
                model, ids = mb.load(source, mesh, **options), np.arange(tokens or _PHONEMES) % 50 + 3
            start = time.perf_counter()
            model.encode(input_ids=ids[None]) if tokens else model.synthesize(ids, noise_scale=0, noise_w=0)
            print(f"seconds {time.perf_counter() - start}", flush=True)


def ask(worker, request):
    time.sleep(_SETTLE_SECONDS)
    print(json.dumps(request), file=worker.stdin, flush=True)
    return float(next(line for line in worker.stdout if line.startswith("seconds ")).split()[1])


def main():
    from benchmarks.files import DEFAULT_FOLDER, ModelFiles
    from benchmarks.machine import cpu_name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of the other release's environment")
    parser.add_argument("--devices", default="2xcpu")
    parser.add_argument("--cases", nargs="*", default=[*ENCODERS, *VOICES])
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    print(cpu_name())
    with tempfile.TemporaryDirectory() as outside:  # in the checkout, both would import its code
        command, pipes = [Path(__file__).absolute(), "--work", arguments.devices], {"stdin": -1, "stdout": -1}
        workers = [
            subprocess.Popen([each, *command], cwd=outside, text=True, **pipes)
            for each in (arguments.python, sys.executable)
        ]
        for case in arguments.cases:
            source, options, tokens = ENCODERS.get(case, (case, {}, 0))
            for worker in workers:
                ask(worker, [str(ModelFiles(source, DEFAULT_FOLDER).folder) if tokens else source, options, tokens])
            theirs, ours = np.transpose([[ask(worker, None) for worker in workers] for _ in range(arguments.rounds)])
            times = (f"{statistics.median(each) * 1e3:8.1f} ms" for each in (theirs, ours))
            print(f"{case:24}", *times, f"{statistics.median(theirs / ours):.2f}", flush=True)
        for worker in workers:
            worker.communicate(timeout=60)


if __name__ == "__main__":
    work(sys.argv[2]) if sys.argv[1:2] == ["--work"] else main()
