"""A stand-in for the CUDA driver's copies, whose GPU memory is the host's, so that a CPU device can play a card.

Its functions have the C signatures of cuda.h. Copies are only queued, and a stream does them when it is waited for.
"""

import collections
import ctypes
import threading
from ctypes import POINTER, c_int, c_size_t, c_uint, c_void_p

_INVALID_VALUE, _INVALID_CONTEXT = 1, 201
_Out = POINTER(c_void_p)


class _Handle(ctypes.Structure):
    _fields_ = (("words", c_size_t * 8),)


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []


class FakeCuda:
    """It is indexed by a function's name, as a library is. Context n + 1 is the primary one of device n."""

    def __init__(self):
        self.refused = set()
        """The names of the functions that fail."""
        self.allocations, self.opened, self.registered = {}, [], set()
        self._thread, self._queued, self._kept = _Thread(), collections.defaultdict(list), []
        self._without_context = {
            "Init": ([c_uint], lambda flags: None),
            "GetErrorString": ([c_int, _Out], lambda status, text: None),
            "DeviceGet": ([POINTER(c_int), c_int], _put),
            "DeviceGetUuid_v2": ([c_void_p, c_int], lambda uuid, device: ctypes.memset(uuid, device, 16)),
            "DevicePrimaryCtxRetain": ([_Out, c_int], lambda out, device: _put(out, device + 1)),
            "CtxSetCurrent": ([c_void_p], lambda context: setattr(self._thread, "contexts", [context])),
            "CtxPushCurrent_v2": ([c_void_p], lambda context: self._thread.contexts.append(context)),
        }
        self._with_context = {
            "CtxPopCurrent_v2": ([_Out], lambda out: _put(out, self._thread.contexts.pop())),
            "CtxGetCurrent": ([_Out], lambda out: _put(out, self._thread.contexts[-1])),
            "CtxGetDevice": ([POINTER(c_int)], lambda out: _put(out, self._thread.contexts[-1] - 1)),
            "MemAlloc_v2": ([_Out, c_size_t], self._allocate),
            "MemFree_v2": ([c_size_t], self.allocations.pop),
            "MemHostAlloc": ([_Out, c_size_t, c_uint], self._allocate_on_host),
            "MemFreeHost": ([c_void_p], lambda address: None),
            "MemHostRegister_v2": ([c_void_p, c_size_t, c_uint], lambda address, *_: self.registered.add(address)),
            "MemHostUnregister": ([c_void_p], self.registered.remove),
            "MemcpyAsync": ([c_size_t, c_size_t, c_size_t, c_void_p], lambda *a: self._queued[a[3]].append(a[:3])),
            "StreamSynchronize": ([c_void_p], self.finish),
            "IpcGetMemHandle": ([POINTER(_Handle), c_size_t], lambda out, address: _put(out[0].words, address)),
            "IpcOpenMemHandle_v2": ([_Out, _Handle, c_uint], self._open),
            "IpcCloseMemHandle": ([c_size_t], self.opened.remove),
        }

    def __getitem__(self, symbol):
        name = symbol.removeprefix("cu")
        types, function = (self._without_context | self._with_context)[name]

        def call(*arguments):
            if name in self._with_context and not self._thread.contexts:
                return _INVALID_CONTEXT
            if name in self.refused:
                return _INVALID_VALUE
            function(*arguments)
            return 0

        self._kept.append(callback := ctypes.CFUNCTYPE(c_int, *types)(call))
        return ctypes.cast(callback, ctypes.CFUNCTYPE(c_int))

    def finish(self, stream):
        for copy in self._queued.pop(stream, ()):
            ctypes.memmove(*copy)

    def _allocate(self, out, nbytes):
        memory = ctypes.create_string_buffer(nbytes)
        self.allocations[ctypes.addressof(memory)] = memory
        out[0] = ctypes.addressof(memory)

    def _allocate_on_host(self, out, nbytes, flags):
        self._kept.append(memory := ctypes.create_string_buffer(nbytes))
        out[0] = ctypes.addressof(memory)

    def _open(self, out, handle, flags):
        self.opened.append(handle.words[0])
        out[0] = handle.words[0]


def _put(out, value):
    out[0] = value
