"""ggml's own meta backend, on CPUs.

x86-64 only: the split callback returns a structure, which ctypes can do only by filling in the hidden first argument.
"""

import contextlib
import ctypes
from ctypes import c_float, c_int, c_int64, c_uint32, c_void_p
from importlib.util import find_spec
from pathlib import Path


class _SplitState(ctypes.Structure):
    _fields_ = (("axis", c_int), ("ne", c_int64 * 256), ("nr", c_uint32 * 16), ("n_segments", c_uint32))


_library = None
_callbacks = []  # ggml keeps its meta devices for good, and finds them again by their callback's address


def g(name, *arguments):
    """Call ggml. Every integer or pointer travels in a 64-bit register."""
    function = _library[f"ggml_{name}"]
    function.restype = c_void_p
    return function(
        *(c_int64(a) if isinstance(a, int) else c_float(a) if isinstance(a, float) else a for a in arguments)
    )


@contextlib.contextmanager
def meta_backend_of(package, devices, threads, split):
    """`split(tensor)` gives the axis and the sizes. Yields `g` and the backend."""
    global _library
    _library = ctypes.CDLL(str(Path(find_spec(package).origin).parent / "lib/libggml.so"))

    @ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p)
    def callback(out, tensor, _):
        state, (axis, sizes) = _SplitState(n_segments=1), split(tensor)
        state.axis, state.nr[0], state.ne[: len(sizes)] = axis, 1, sizes
        ctypes.memmove(out, ctypes.byref(state), ctypes.sizeof(state))
        return out

    _callbacks.append(callback)
    cpus = (c_void_p * devices)(*[g("backend_dev_by_type", 0)] * devices)
    backend = g("backend_dev_init", g("backend_meta_device", cpus, devices, callback, None), None)
    for index in range(devices):
        g("backend_cpu_set_n_threads", g("backend_meta_simple_backend", backend, index), threads * devices)
    yield g, backend
    g("backend_free", backend)
