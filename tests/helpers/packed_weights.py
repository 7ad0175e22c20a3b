"""Quantized arrays in the form that `compile` takes."""

import numpy as np
from support import quantize

from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.ir import dtypes


def quantized(array, type_name):
    data, values = quantize(array, type_name)
    return ArrayTensor.from_bytes(data, array.shape, dtypes.WEIGHT_TYPES[type_name]), np.float64(values)
