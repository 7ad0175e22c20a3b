"""Keeps a forked child away from its parent's Ray, whose threads it lacks and whose sockets it shares."""

import atexit
import ctypes
import signal

from ray._private import state, worker
from ray.experimental import internal_kv

from meta_backend.errors import DeviceError

_ADVICE = (
    'use the mesh from the parent process or its threads, or start the child with multiprocessing\'s "spawn" method '
    '(for a DataLoader, multiprocessing_context="spawn") and open a mesh there'
)


def forked_error(what: str) -> DeviceError:
    return DeviceError(f"{what}, because Ray does not survive a fork; {_ADVICE}")


class UnpicklableError(DeviceError, TypeError):
    """Also a TypeError, which is what `pickle` and `copy` raise for such objects."""

    def __str__(self) -> str:
        return (
            "a mesh and its models cannot be pickled, copied or sent to another process; call them from this "
            "process's threads, or open a mesh in a child that was started with multiprocessing's \"spawn\" method"
        )


def disown_ray() -> None:
    """Call this in a new child. However it then ends, it neither waits for Ray's threads nor stops the parent's Ray."""
    driver = worker.global_worker
    # Their destructors would join threads that do not exist here, so they must outlive the interpreter.
    for kept in (driver, driver.node, worker._global_node, state.state, internal_kv.global_gcs_client):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    # Ray's handles and its exception hook do nothing in a process that is not connected.
    driver.node = None
    driver.mode = None
    atexit.unregister(worker.shutdown)
    # Ray's own handler would print a stack trace when a Pool ends its workers.
    if (handler := signal.getsignal(signal.SIGTERM)) is not None:
        signal.signal(signal.SIGTERM, handler)
    skip_native_destructors()


def skip_native_destructors() -> None:
    """Once Python has finished, leave with its exit status. Ray's C++ globals would hang in their destructors."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
