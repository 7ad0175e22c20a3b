"""OpenBLAS, on the calling thread only: ggml's threads already have the cores."""

import ctypes
import functools
import os


@functools.cache
def sgemm_address() -> int | None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # read on import, when it would start a pool
    import scipy_openblas32

    blas = ctypes.CDLL(os.path.join(scipy_openblas32.get_lib_dir(), scipy_openblas32.get_library(fullname=True)))
    blas.scipy_openblas_set_num_threads(1)
    return ctypes.cast(blas.scipy_cblas_sgemm, ctypes.c_void_p).value
