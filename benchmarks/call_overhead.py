"""A call on the smoke test's matmul, through Ray and inline, beside an empty Ray call to two plain actors."""

import statistics
import time

import numpy as np
import ray

import meta_backend as mb


@ray.remote(num_cpus=0)
class Idle:
    def nothing(self):
        pass


def main():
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


if __name__ == "__main__":
    main()
