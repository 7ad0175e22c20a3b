"""Runs one contender in a process of its own, so that load time and peak memory are its alone."""

import contextlib
import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_SLOW_SECONDS = 5
_SAMPLE_SECONDS = 1.5
_TRIAL_SECONDS = 4 * 3600


@dataclass
class Outcome:
    load_seconds: float
    samples: list = field(default_factory=list)
    """For each input, the seconds of each timed call."""
    states: list = field(default_factory=list)
    """For each input, the hidden states of its first prompt."""
    peak_bytes: list = field(default_factory=list)
    """After each input: of all the contender's processes, and of the Ray actors among them."""


def run_trial(contender, options, inputs, cores, repeats):
    """With no repeats, nothing is timed."""
    # These would slow OpenBLAS, or override the thread count.
    unwanted = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_NUM_THREADS")
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    with tempfile.TemporaryDirectory() as folder:
        message = Path(folder, "message")
        message.write_bytes(pickle.dumps((contender, options, inputs, repeats)))
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.trial", message],
            capture_output=True,
            env=environment | {"GGML_NO_BACKTRACE": "1"},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            timeout=_TRIAL_SECONDS,
            check=False,
        )
        if done.returncode:
            raise RuntimeError(
                f"{contender} exited with {done.returncode}: {done.stderr.decode(errors='replace')[-1500:]}"
            )
        return Outcome(**pickle.loads(message.read_bytes()))


def _peak_bytes():
    """Shared pages count once for each process that touched them."""
    total = actors = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(OSError, psutil.Error, TypeError):
            peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024
            total, actors = total + peak, actors + peak * process.cmdline()[0].startswith("ray::DeviceActor")
    return total, actors


def _timed(encode, ids):
    start = time.perf_counter()
    states = encode(ids)
    return time.perf_counter() - start, states[0]


def main(message):
    contender, options, inputs, repeats = pickle.loads(message.read_bytes())
    start = time.perf_counter()
    with importlib.import_module(f"benchmarks.contenders.{contender}").load(**options) as encode:
        encode(inputs[0][:1, :8])  # some contenders only map their weights until the first call
        outcome = Outcome(time.perf_counter() - start)
        for ids in inputs:
            first, states = _timed(encode, ids)
            # The first call is a warm-up, unless it is so long that setting up is lost in it.
            samples = [first] if first > _SLOW_SECONDS else []
            while repeats and (len(samples) < repeats or sum(samples) < _SAMPLE_SECONDS):
                samples.append(_timed(encode, ids)[0])
            outcome.samples.append(samples)
            outcome.states.append(states)
            outcome.peak_bytes.append(_peak_bytes())
    message.write_bytes(pickle.dumps(vars(outcome)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
