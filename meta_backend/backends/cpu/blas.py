"""OpenBLAS, on the calling thread only: ggml's threads already have the cores."""

import ctypes
import functools
import importlib.util
from pathlib import Path

from meta_backend.compat.patching import variables
from meta_backend.errors import DeviceError


@functools.cache
def sgemm_address() -> int | None:
    # Importing its package would make the library global, and a user's SciPy would then get our one thread.
    package = importlib.util.find_spec("scipy_openblas32")
    found = sorted(Path(package.origin).parent.glob("lib/libscipy_openblas*")) if package and package.origin else []
    if not found:
        raise DeviceError("OpenBLAS is missing; run `pip install scipy-openblas32`")
    with variables({"OPENBLAS_NUM_THREADS": "1"}):  # it reads this as it loads, when it would start a pool
        blas = ctypes.CDLL(str(found[0]))
    blas.scipy_openblas_set_num_threads(1)
    return ctypes.cast(blas.scipy_cblas_sgemm, ctypes.c_void_p).value
