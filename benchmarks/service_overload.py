"""The service at ten times its capacity, and with --kill while its actors die. Run as root. Exits with 1 on a fault."""

import argparse
import asyncio
import contextlib
import itertools
import sys
import time
from collections import Counter

import aiohttp
import psutil

import meta_backend as mb
from benchmarks.service_load import MODEL, ask, cases, session, throughput
from meta_backend.runtime.calls import CACHED_PROGRAMS
from testbed.servers import loopback_only, serve

_SAMPLE_SECONDS, _KILL_SECONDS, _MOST_GROWTH = 5, 20, 0.01
_VICTIMS = ("ray::DeviceActor", "ray::ServeReplica")


def megabytes(server):
    """Of the processes' own memory. Mapped files, such as libraries, would be counted many times."""
    total = 0
    for process in server.family():
        with contextlib.suppress(psutil.Error):
            total += (memory := process.memory_info()).rss - memory.shared
    return round(total / 1e6)


async def overload(server, url, work, rate, seconds, kill):
    outcomes, probes, memory, kills, turns = Counter(), [], [], [], itertools.cycle(work)

    async def one(client):
        outcome = await ask(client, url, *next(turns))
        outcomes[outcome] += 1

    async def every(period, action):
        while True:
            await asyncio.sleep(period)
            await action()

    async def probe():
        start = time.perf_counter()
        try:
            async with client.get(f"{url}/healthz", timeout=aiohttp.ClientTimeout(5)) as response:
                probes.append(time.perf_counter() - start if response.status == 200 else None)
        except (aiohttp.ClientError, TimeoutError):
            probes.append(None)

    async def sample():
        memory.append(await asyncio.to_thread(megabytes, server))

    async def kill_one():
        title = _VICTIMS[len(kills) % 2]
        for victim in (await asyncio.to_thread(server.family, title))[:1]:
            victim.kill()
            kills.append(title)

    async with session() as client, asyncio.TaskGroup() as requests:
        periods = [(0.25, probe), (_SAMPLE_SECONDS, sample), *[(_KILL_SECONDS, kill_one)] * kill]
        chores, start, sent = [asyncio.create_task(every(*each)) for each in periods], time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            for _ in range(sent, sent := int(elapsed * rate)):
                requests.create_task(one(client))
            await asyncio.sleep(0.01)
        for chore in chores:
            assert chore.cancel(), chore.exception()

    # The first quarter is warm-up: buffers grow to the size of a full batch.
    half, chosen = len(memory) * 3 // 8, memory[len(memory) // 4 :]
    growth, answered = max(chosen[half:]) / max(chosen[:half]) - 1, sorted(filter(None, probes))
    print(f"sent {sent} in {seconds:g} s: {dict(outcomes)}; killed: {dict(Counter(kills))}")
    print(f"/healthz: {len(answered)} of {len(probes)} answered, median {answered[len(answered) // 2] * 1e3:.0f} ms, "
          f"slowest {answered[-1] * 1e3:.0f} ms")  # fmt: skip
    print(f"memory in MB: {memory}, peak {growth:+.1%} in the last part")
    allowed = {"right", "429", *["503"] * kill}
    return outcomes["right"] and outcomes.keys() <= allowed and None not in probes and growth < _MOST_GROWTH


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kill", action="store_true", help="a device or the replica, in turn, every 20 s")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--devices", default="2xcpu")
    arguments, work = parser.parse_args(), cases(4, 20)
    with loopback_only(), serve(MODEL, "--devices", arguments.devices, "--policy", "tensor") as server:
        url = server.says(r"ready at (\S+)")
        # Each batch has a shape of its own, and adds a program to a bounded cache. Filled now, it cannot hide a leak.
        encoder = mb.connect(url)
        for length in range(1, 1 + CACHED_PROGRAMS):
            encoder.encode(input_ids=[[5] * length, [5]], zero_padding=True)
        capacity = asyncio.run(throughput(url, work, 6, clients=128))
        print(f"capacity: {capacity:.1f} requests/s", flush=True)
        held = asyncio.run(overload(server, url, work, 10 * capacity, arguments.seconds, arguments.kill))
        print(f"afterwards: {asyncio.run(throughput(url, work, 3, clients=128)):.1f} requests/s")
    sys.exit(not held)


if __name__ == "__main__":
    main()
