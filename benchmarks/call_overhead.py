"""What a call costs beyond the devices' own time, through Ray and inline.

Without `--devices`, it times the smoke test's matmul beside an empty Ray call to two plain actors.
"""

import argparse
import statistics
import time

import numpy as np
import ray

import meta_backend as mb

_WIDTH = 4096
_ROWS = (1, 77, 512, 4096)
_SECONDS_PER_CASE, _WARM_CALLS, _MOST_CALLS = 0.4, 4, 200


@ray.remote(num_cpus=0)
class Idle:
    def nothing(self):
        pass


def beside_an_empty_call():
    weights, x = {"w": np.ones((64, 32), np.float32)}, np.ones((8, 32), np.float32)
    with mb.Mesh("2xcpu", threads=1) as mesh, mb.Mesh("2xcpu", threads=1, executor="inline") as inline:
        idle = [Idle.remote() for _ in range(2)]
        calls = {"empty Ray call": lambda _: ray.get([actor.nothing.remote() for actor in idle], timeout=60)}
        for label, choice in (
            ("mirrored", mb.MIRRORED),
            ("split on axis 1", mb.split(0)),
            ("split on axis 0", mb.split(1)),
        ):
            calls[label] = mesh.compile(lambda w, x: mb.ops.linear(x, w["w"]), weights, {"w": choice})
        calls["inline, axis 0"] = inline.compile(lambda w, x: mb.ops.linear(x, w["w"]), weights, {"w": mb.split(1)})
        samples = {label: [] for label in calls}
        for _ in range(20):
            for label, call in calls.items():
                for _ in range(50):
                    start = time.perf_counter()
                    call(x)
                    samples[label].append(time.perf_counter() - start)
    medians = {label: statistics.median(seconds) for label, seconds in samples.items()}
    for label, median in medians.items():
        print(f"{label:16} {median * 1e3:.3f} ms  {median / medians['empty Ray call']:.2f}x")


def median_seconds(run, x, pause):
    """Of the whole call, and of the devices' part. Each result is kept until the next is there, as in a user's loop."""
    whole, own, end = [], [], float("inf")
    while len(whole) < _MOST_CALLS and time.perf_counter() < end:
        time.sleep(pause)
        start = time.perf_counter()
        result = run(x)
        whole.append(time.perf_counter() - start)
        own.append(run._model.device_seconds)
        if len(whole) == _WARM_CALLS + 1:
            end = time.perf_counter() + _SECONDS_PER_CASE
    assert result[-1, -1] == x[-1, 0]
    return statistics.median(whole[_WARM_CALLS:]), statistics.median(own[_WARM_CALLS:])


def by_result_size(devices, threads, pause):
    """A tiny input and an op that needs no kernel probe, with results as large as T5-XXL's."""
    print("executor  rows  result, MB  whole, ms  on the devices, ms  overhead, ms")
    for executor in ("inline", "ray"):
        with mb.Mesh(devices, threads=threads, executor=executor) as mesh:
            run = mesh.compile(lambda w, x: x * w["w"], {"w": np.ones((1, _WIDTH), np.float32)}, "mirrored")
            for rows in _ROWS:
                whole, own = median_seconds(run, np.full((rows, 1), 3, np.float32), pause)
                sizes = f"{executor:8} {rows:5} {rows * _WIDTH * 4 / 1e6:11.2f}"
                print(f"{sizes} {whole * 1e3:10.3f} {own * 1e3:19.3f} {(whole - own) * 1e3:13.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", help="such as cuda:0; times results of several sizes on them")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--pause", type=float, default=0.005, help="seconds between calls, in which threads fall asleep"
    )
    arguments = parser.parse_args()
    if arguments.devices:
        by_result_size(arguments.devices, arguments.threads, arguments.pause)
    else:
        beside_an_empty_call()


if __name__ == "__main__":
    main()
