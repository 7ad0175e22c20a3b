"""Stand-ins for the driver and cuBLAS, on the host's memory. Work is done as soon as it is queued."""

import ctypes
import functools
import hashlib
import re
import subprocess
from pathlib import Path

import numpy as np

from meta_backend.backends.cuda import cuda_kernels

_HERE = Path(__file__).parent
# A GPU faults on a vector access that is not aligned, and so do these kernels.
_COMPILE = "g++ -std=c++17 -O1 -w -fPIC -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error"
_F32, _F16, _I8, _I32, _BF16, _F8 = 0, 2, 3, 10, 14, 28
_STORED = {_F32: "f4", _F16: "f2", _I8: "i1", _I32: "i4", _BF16: "u2", _F8: "u1"}
_EPILOGUE, _BIAS_ADDRESS, _BIAS, _GELU = 7, 8, 4, 32


def _matrix(address, kind, length, count, pitch):
    """`count` rows of that length."""
    dtype = np.dtype(_STORED[kind])
    memory = (ctypes.c_char * (((count - 1) * pitch + length) * dtype.itemsize)).from_address(address)
    return np.ndarray((count, length), dtype, memory, 0, (pitch * dtype.itemsize, dtype.itemsize))


def _numbers(address, kind, *layout):
    stored = _matrix(address, kind, *layout)
    if kind == _BF16:
        return (stored.astype("u4") << 16).view("f4")
    if kind == _F8:
        exponent, fraction = (stored >> 3 & 15).astype(int), (stored & 7).astype("f4")
        size = np.ldexp(fraction + 8 * (exponent > 0), np.maximum(exponent, 1) - 10)
        return np.where(stored & 127 == 127, np.nan, np.where(stored >> 7, -size, size))
    return stored.astype("f8" if kind == _I8 else "f4")


def _bf16_bits(x):
    bits = np.where(np.isnan(x), np.nan, x).astype("f4").view("u4")
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


class Libraries:
    """It is indexed by a function's name, as a library is. One that it lacks, such as a stream's, does nothing."""

    def __init__(self, capability, folder):
        self._capability, self._folder, self._objects = capability, folder, [None]
        self._compiler = [*_COMPILE.split(), f"-D__CUDA_ARCH__={capability}0"]
        self._header = folder / f"device-{capability}.h"
        self._header.write_text((_HERE / "device.h").read_text())
        self._run("-x", "c++-header", self._header, "-o", f"{self._header}.gch")
        self._run("-shared", _HERE / "threads.cpp", "-o", folder / "threads.so")
        self._threads = ctypes.CDLL(str(folder / "threads.so"), ctypes.RTLD_GLOBAL)
        self.kernel = functools.cache(self._compile)

    def __getitem__(self, name):
        function = getattr(self, name, lambda *arguments: None)

        def call(*arguments):
            with np.errstate(all="ignore"):
                function(*(each.value if isinstance(each, ctypes.c_int64) else each for each in arguments))
            return 0

        return call

    def _run(self, *arguments):
        subprocess.run([*self._compiler, *arguments], check=True, timeout=120)

    def _handle(self, thing):
        self._objects.append(thing)
        return len(self._objects) - 1

    def _compile(self, name, shared_bytes=0, module=cuda_kernels.GENERAL):
        text = cuda_kernels.text_of(module._replace(files=module.files[1:]))  # device.h stands for the first
        text = re.sub(r"extern __shared__ .* (\w+)\[\];", r"u16 *\1 = dynamic_shared_memory;", text)
        text += f'\nextern "C" void entry(void **arguments) {{ call_with({name}, arguments); }}'
        digest = hashlib.sha256((self._header.read_text() + text).encode()).hexdigest()
        path = self._folder / f"{self._capability}-{digest[:16]}.so"
        if not path.exists():
            path.with_suffix(".cpp").write_text(text)
            self._run("-include", self._header, "-shared", "-Wl,-Bsymbolic", path.with_suffix(".cpp"), "-o", path)
        return self._handle(ctypes.CDLL(str(path)).entry)

    def cuLaunchKernel(self, kernel, x, y, z, threads, _y, _z, shared_bytes, stream, arguments, extra):
        self._threads.launch(self._objects[kernel], arguments, x, y, z, threads, shared_bytes)

    def cuDeviceGetAttribute(self, out, attribute, device):
        out._obj.value = {75: self._capability // 10, 76: self._capability % 10, 16: 4}[attribute]

    def cuMemAlloc_v2(self, out, nbytes, flags=0):
        self._objects.append(memory := np.empty(nbytes + 256, np.uint8))
        out._obj.value = memory.ctypes.data + -memory.ctypes.data % 256

    def cuMemcpyAsync(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)

    cuMemHostAlloc, cuMemcpyHtoDAsync_v2 = cuMemAlloc_v2, cuMemcpyAsync

    def cublasLtMatrixLayoutCreate(self, out, *layout):
        out._obj.value = self._handle(layout)

    def cublasLtMatmulDescCreate(self, out, *types):
        out._obj.value = self._handle({_EPILOGUE: 0})

    def cublasLtMatmulDescSetAttribute(self, operation, attribute, value, size):
        self._objects[operation][attribute] = value._obj.value

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        arguments[-1]._obj.value = 1

    def cublasLtMatmul(self, handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *_):
        assert a % 16 == b % 16 == d % 16 == 0
        settings, layout = self._objects[operation], self._objects[d_layout]
        y = _numbers(b, *self._objects[b_layout]) @ _numbers(a, *self._objects[a_layout]).T * alpha._obj.value
        if beta._obj.value:
            y += _numbers(c, *self._objects[c_layout])
        if settings[_EPILOGUE] & _BIAS:
            y += _numbers(settings[_BIAS_ADDRESS], layout[0], y.shape[1], 1, 1)
        if settings[_EPILOGUE] & _GELU:
            y = y / 2 * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y**3)))
        _matrix(d, *layout)[...] = _bf16_bits(y) if layout[0] == _BF16 else y

    def cublasGemmStridedBatchedEx(self, handle, is_transposed, _, m, n, k, alpha, *rest):
        a, _, a_pitch, a_step, b, _, b_pitch, b_step, _, c, _, c_pitch, c_step, count, *_ = rest
        for at in range(0, 4 * count, 4):
            right = _matrix(a + at * a_step, _F32, *((k, m) if is_transposed else (m, k)), a_pitch)
            left = _matrix(b + at * b_step, _F32, k, n, b_pitch)
            _matrix(c + at * c_step, _F32, m, n, c_pitch)[...] = left @ (right.T if is_transposed else right)
