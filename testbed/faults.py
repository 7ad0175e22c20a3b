"""Kills, stops and cut links at random moments, on two nodes under load."""

import contextlib
import functools
import os
import random
import threading
import time
import warnings
from collections import Counter, defaultdict

import numpy as np
import psutil

import meta_backend as mb
from testbed import nodes

DEADLINE = 60


class Load:
    """A thread for each caller, which it calls again and again.

    A caller takes a random generator and returns whether its answer was right. With each result from the devices, it
    calls its second argument with the time at which it asked for that result.
    """

    def __init__(self, callers):
        self.outcomes, self.slowest, self.answered = Counter(), 0.0, dict.fromkeys(callers, 0.0)
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._call, args=(each,), daemon=True) for each in callers]
        for thread in self._threads:
            thread.start()

    def _call(self, caller):
        rng = random.Random(0)
        while not self._stopping.is_set():
            start = time.monotonic()
            try:
                outcome = "right" if caller(rng, functools.partial(self.answered.__setitem__, caller)) else "WRONG"
            except mb.DeviceError:
                outcome = "DeviceError"
            except Exception as error:
                outcome = f"UNTYPED {error!r}"
            self.outcomes[outcome] += 1
            self.slowest = max(self.slowest, time.monotonic() - start)

    def wait_for_answers(self, since):
        """Until every thread has begun a call that was answered, and so has finished the one that was under way."""
        while min(self.answered.values()) < since:
            if time.monotonic() > since + 3 * DEADLINE:
                raise TimeoutError(f"no answer for {3 * DEADLINE} s: {self.outcomes}")
            time.sleep(0.02)

    def stop(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join(2 * DEADLINE)
        assert not any(thread.is_alive() for thread in self._threads), "a caller hangs"


def encoding(model, mesh):
    """Callers of a text encoder under two policies, which check every answer against one device's."""
    prompts = [np.random.default_rng(n).integers(96, size=(1 + n % 3, 10 + 25 * n)) for n in range(5)]
    single = mb.load(model, mesh, "mirrored")
    expected = [single.encode(input_ids=ids).last_hidden_state for ids in prompts]

    def call(encoder, rng, answered):
        index, start = rng.randrange(len(prompts)), time.monotonic()
        found = encoder.encode(input_ids=prompts[index]).last_hidden_state
        answered(start)
        return np.abs(found - expected[index]).max() < 1e-4

    return [functools.partial(call, mb.load(model, mesh, policy)) for policy in ("tensor", "layers")]


def inflict(kind, network, rng, longest_cut):
    if kind == "cut":
        network.nodes[-1].cut()
        time.sleep(rng.uniform(0.1, 1) * longest_cut)
        network.nodes[-1].repair()
        return
    while not (actors := network.nodes[0].actors() + network.nodes[-1].actors()):
        time.sleep(0.05)
    with contextlib.suppress(psutil.NoSuchProcess):
        (psutil.Process.kill if kind == "kill" else psutil.Process.suspend)(rng.choice(actors))


def leftovers(network):
    """Device processes, and shared memory that a process still has open or that has a name."""
    found = [process for node in network.nodes for process in node.actors()]
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            links = [os.readlink(f"/proc/{process.pid}/fd/{fd}") for fd in os.listdir(f"/proc/{process.pid}/fd")]
            found += [link for link in links if "memfd:meta-backend" in link]
            found += [name for name in os.listdir(f"/proc/{process.pid}/root/dev/shm") if not name.startswith("plasma")]
    return found


def fault_run(network, callers_on, kinds, seed, longest_cut=16.0, overlap=0.15, retries=2):
    """The outcomes of the calls, the slowest's seconds, the seconds to recover by kind, and what was left behind.

    `callers_on` makes the callers of a `Load` for a mesh.
    """
    rng, recoveries = random.Random(seed), defaultdict(list)
    with (
        warnings.catch_warnings(action="ignore"),
        mb.Mesh("cpu@each", address=nodes.ADDRESS, threads=1, timeout=DEADLINE, wait=3, retries=retries) as mesh,
    ):
        load = Load(callers_on(mesh))
        load.wait_for_answers(time.monotonic())
        for kind in kinds:
            time.sleep(rng.uniform(0, 0.7))
            struck = time.monotonic()
            inflict(kind, network, rng, longest_cut)
            if rng.random() < overlap:  # the next one comes during the recovery
                continue
            load.wait_for_answers(ended := time.monotonic())
            recoveries[kind].append(min(load.answered.values()) - (ended if kind == "cut" else struck))
            if network.nodes[-1].process.poll() is not None:  # Ray gave up on it
                network.add()
            while len(mesh._pids()) < len(mesh.devices) and time.monotonic() < ended + DEADLINE:
                time.sleep(0.2)
            assert len(mesh._pids()) == len(mesh.devices), "the devices did not all come back"
            load.wait_for_answers(time.monotonic())
        load.wait_for_answers(time.monotonic())
        load.stop()
    deadline = time.monotonic() + 15
    while (left := leftovers(network)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return load.outcomes, load.slowest, recoveries, left
