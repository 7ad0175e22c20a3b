"""Turns what users pass as an array into a NumPy array. It never imports torch."""

import sys
from typing import Any

import numpy as np

from meta_backend.errors import InputError

# The torch floats that NumPy has too. Every other one fits in float32 exactly.
_SHARED_FLOATS = ("torch.float16", "torch.float32", "torch.float64")


def as_numpy(value: object, name: str = "the value") -> np.ndarray:
    """`value` as a NumPy array, which may share its memory.

    It takes arrays, numbers, nested lists, and torch tensors on any device, with or without gradients, also inside
    lists. The dtype is kept, except that torch's bfloat16 and float8 become float32. The caller checks the dtype.

    Raises InputError, with `name` in its message, for None, ragged lists and arrays with missing elements.
    """
    if type(value) is np.ndarray and value.dtype != object:
        return value
    if value is None:
        raise InputError(f"{name} is None, not an array")
    try:
        array = np.asarray(_readable(value, name))
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array: {error}") from None
    if array.dtype == object and any(element is None for element in array.flat):
        raise InputError(f"{name} holds None, which is not a number")
    return array


def as_ids(integers: np.ndarray, name: str) -> np.ndarray:
    """`integers` as int32, which is how devices hold ids."""
    narrowed = integers.astype(np.int32, copy=False)
    if not np.array_equal(narrowed, integers):
        raise InputError(f"{name} holds {integers[narrowed != integers].flat[0]}, which is too large for an id")
    return narrowed


def is_bfloat16(value: object) -> bool:
    """Whether `value` is a bfloat16 tensor of torch, JAX or ml_dtypes."""
    return str(getattr(value, "dtype", "")).removeprefix("torch.") == "bfloat16"


def is_real(array: np.ndarray) -> bool:
    """Whether `array` holds booleans, integers or floats, including the floats of ml_dtypes."""
    return array.dtype.kind in "biuf" or array.dtype.name.startswith(("bfloat", "float"))


def _readable(value: Any, name: str) -> Any:
    """`value` in a form that NumPy reads without loss."""
    if isinstance(value, list | tuple):
        is_plain = set(map(type, value)) <= {int, float, bool}
        return value if is_plain else [_readable(item, name) for item in value]
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"{name} is a masked array with hidden elements; give them values with its `filled`")
    torch = sys.modules.get("torch")
    return _from_torch(value) if isinstance(value, getattr(torch, "Tensor", ())) else value


def _from_torch(tensor: Any) -> np.ndarray:
    if tensor.is_floating_point() and str(tensor.dtype) not in _SHARED_FLOATS:
        tensor = tensor.detach().float()
    return tensor.to_dense().numpy(force=True)
