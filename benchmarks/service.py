"""The service's speed: what HTTP adds to a call, and its throughput beside transformers behind FastAPI. Run as root."""

import argparse
import asyncio
import contextlib
import os
import statistics
import tempfile
import time

import numpy as np
import psutil

import meta_backend as mb
from benchmarks.service_load import MODEL, cases, throughput
from testbed.servers import Program, loopback_only, serve

_READY = r"ready at (\S+)"


@contextlib.contextmanager
def suspended(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.resume()


def overhead(rounds):
    """Each takes its turn while the other is stopped, so that the server's idle work counts against it alone."""
    ids, samples = np.random.default_rng(0).integers(3, 32000, (1, 256)), {"direct": [], "HTTP": []}
    # With a temporary folder of its own, the server does not see the mesh's locks, and both pin their threads.
    with tempfile.TemporaryDirectory() as own, serve(MODEL, TMPDIR=own) as server, mb.Mesh("cpu") as mesh:
        encoders = {"direct": mb.load(MODEL, mesh), "HTTP": mb.connect(server.says(_READY))}
        served = server.family()
        others = {"direct": served, "HTTP": set(psutil.Process().children(recursive=True)) - set(served)}
        for _ in range(rounds):
            for name, encoder in encoders.items():
                with suspended(others[name]):
                    encoder.encode(input_ids=ids)
                    for _ in range(5):
                        start = time.perf_counter()
                        encoder.encode(input_ids=ids)
                        samples[name].append(time.perf_counter() - start)
    direct, http = (statistics.median(seconds) for seconds in samples.values())
    print(f"256 tokens: direct {direct * 1e3:.1f} ms, over HTTP {http * 1e3:.1f} ms, {http / direct - 1:+.1%}")


def against_fastapi(rounds, seconds, loads):
    rates = {(load, name): [] for load in loads for name in ("ours", "peer")}

    def measure(name, url):
        for load, work in loads.items():
            rates[load, name].append(asyncio.run(throughput(url, work, seconds)))

    with Program("-m", "benchmarks.contenders.fastapi_server", MODEL, len(os.sched_getaffinity(0))) as peer:
        for _ in range(rounds):
            measure("peer", peer.says(_READY))
            with serve(MODEL) as server:  # started afresh, so that the peer never shares its cores with Ray
                measure("ours", server.says(_READY))
    for load, work in loads.items():
        tokens, (ours, theirs) = [answer.shape[1] for _, answer in work], (rates[load, n] for n in ("ours", "peer"))
        print(
            f"32 clients, {min(tokens)} to {max(tokens)} tokens: {np.round(ours, 1)} requests/s against "
            f"{np.round(theirs, 1)}, {statistics.median(ours) / statistics.median(theirs):.2f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("overhead", "throughput"))
    parser.add_argument("--rounds", type=int, help="turns for each (default: 12 for overhead, 2 for throughput)")
    parser.add_argument("--seconds", type=float, default=8, help="of each turn of throughput")
    arguments = parser.parse_args()
    os.environ.pop("OPENBLAS_CORETYPE", None)
    # The second has almost no padding, which the peer computes and we do not.
    loads = {"mixed": cases(4, 20), "equal": cases(12, 12)} if arguments.what == "throughput" else {}
    with loopback_only():
        if loads:
            against_fastapi(arguments.rounds or 2, arguments.seconds, loads)
        else:
            os.environ["HF_HUB_OFFLINE"] = "1"
            overhead(arguments.rounds or 12)


if __name__ == "__main__":
    main()
