"""The executor whose workers are threads of this process. It needs no Ray, and so it starts at once.

A thread cannot be killed. So a worker is cancelled instead: it stops after its current op, or its wait for a peer.
"""

import concurrent.futures
import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from meta_backend.backends.gpus import require_devices
from meta_backend.collectives.segment import Segment
from meta_backend.errors import DeviceError
from meta_backend.runtime import cores
from meta_backend.runtime.devices import DeviceSpec, parse_device_specs
from meta_backend.runtime.executor import (
    INTERRUPTED,
    MISSED_DEADLINE,
    START_SECONDS,
    Awaited,
    Calls,
    Executor,
    MeshOptions,
    WorkersLost,
)
from meta_backend.runtime.worker import CommSetup, HostShares, Opened, Worker, WorkerConfig
from meta_backend.sharding.program import CommGroup

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 5.0


class InlineWorker(Worker):
    """A worker that shares its process with the user's program, and so changes only its own thread."""

    def __init__(self) -> None:
        self._cancelled = ctypes.c_int32(0)
        self._is_open = False

    def open(self, config: WorkerConfig, ranks: int, timeout: float) -> Opened:
        cores.run_thread_on(config.cores)
        opened = super().open(config, ranks, timeout)
        self._cpu.stop_when_set(self._cancelled)
        self._is_open = True
        return opened

    def cancel(self) -> None:
        """Any thread may call this."""
        self._cancelled.value = 1

    def is_cancelled(self) -> bool:
        return bool(self._cancelled.value)

    def call(self, method: str, *arguments: Any) -> Any:
        if self.is_cancelled():
            raise DeviceError("its worker was stopped")
        return getattr(self, method)(*arguments)

    def close(self) -> None:
        """Give back what a process would give back by ending."""
        if self._is_open:
            self._runtime.close()
            self._cpu.close()
            del self._runtime, self._router, self._host_groups, self._segment, self._backend, self._cpu


class InlineExecutor(Executor):
    def __init__(self, names: list[str], options: MeshOptions, is_abandoned: Callable[[], bool]) -> None:
        super().__init__(range(len(names)), names)
        self._timeout, self._is_abandoned = options.timeout, is_abandoned
        self._ending = threading.Lock()
        self._workers = [InlineWorker() for _ in names]
        self._pools = [ThreadPoolExecutor(1, f"meta-backend-device-{rank}") for rank in self.members]
        self._shares = HostShares(dict(enumerate(names)), options.threads, cores.allowed_cores())
        self.hosts = [0] * len(names)
        self.threads = [config.threads for config in self._shares.configs]
        try:
            self._start()
        except BaseException:
            self.kill()
            raise

    def _start(self) -> None:
        configs = self._shares.configs
        # The timeout is for calls, and may be shorter than opening a GPU takes.
        calls = {
            config.rank: self.submit(config.rank, "open", config, len(configs), self._timeout) for config in configs
        }
        self._note_devices(self.wait(calls, deadline=time.monotonic() + START_SECONDS))
        self.segment = Segment(configs[0].segment, len(configs))
        self._shares.close_segment_path()

    def submit(self, rank: int, method: str, *arguments: Any) -> Future[Any]:
        with self._ending:
            if self._ended:
                raise WorkersLost(self._ended)
            return self._pools[rank].submit(self._workers[rank].call, method, *arguments)

    def wait(self, calls: Calls, collective: bool = False, deadline: float | None = None) -> list[Any]:
        deadline = deadline or time.monotonic() + self._timeout
        self.awaited = Awaited(deadline, list(calls))
        while True:
            done, pending = concurrent.futures.wait(calls.values(), _POLL_SECONDS, concurrent.futures.FIRST_EXCEPTION)
            failures = {rank: error for rank, call in calls.items() if call in done and (error := call.exception())}
            if not failures and not pending:
                return [call.result() for call in calls.values()]
            if self._is_abandoned():
                raise self._fail(INTERRUPTED, is_final=True)
            if self._ended:
                raise WorkersLost(self._ended)
            if failures:
                rank, cause = next(iter(failures.items()))
                error = self._error_for(rank, cause, collective)
                raise error from (None if error is cause else cause)
            late = [rank for rank, call in calls.items() if call in pending]
            self.awaited = Awaited(deadline, late)
            if time.monotonic() > deadline:
                raise self._fail(f"{self.labels(late)} {MISSED_DEADLINE}", is_final=True)

    def connect(self, comm_groups: Iterable[CommGroup]) -> None:
        setups = []
        for comm_group in sorted(set(comm_groups) - self.transports.keys()):
            setups.append(CommSetup(comm_group, len(self.transports)))
            self.transports[comm_group] = "shared memory"
        if setups:
            self.wait(self._submit_to_all("connect", setups), collective=True)

    def kill(self, why: str = "the devices were stopped") -> None:
        with self._ending:
            if self._ended:
                return
            self._ended = why
            closing = []
            for worker, pool in zip(self._workers, self._pools, strict=True):
                worker.cancel()
                with contextlib.suppress(RuntimeError):  # Python is exiting, and has ended the pool's thread
                    closing.append(pool.submit(worker.close))
                pool.shutdown(wait=False)
            concurrent.futures.wait(closing, _EXIT_SECONDS)
            self._shares.release()
            self.segment = None


class InlineLauncher:
    def __init__(self, options: MeshOptions, is_abandoned: Callable[[], bool]) -> None:
        self._options, self._is_abandoned = options, is_abandoned
        self._specs = parse_device_specs(options.devices)
        require_devices(spec.name for spec in self._specs)

    def specs(self) -> list[DeviceSpec]:
        return self._specs

    def launch(self) -> Executor:
        return InlineExecutor([spec.name for spec in self._specs], self._options, self._is_abandoned)

    def retire_if_outgrown(self, executor: Executor) -> None:
        """An inline executor always has every device."""

    def close(self) -> None:
        """Nothing outlives an inline executor."""
