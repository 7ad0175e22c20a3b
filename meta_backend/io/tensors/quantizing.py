"""Which weights `quantize=` shrinks as they load, and to which types."""

from collections.abc import Collection, Mapping
from typing import Any

from meta_backend.errors import InputError
from meta_backend.io.tensors.converted_tensor import Weight, converted
from meta_backend.ir.dtypes import QUANT_TYPES


def check_quantize(quantize: object) -> None:
    if quantize is not None and str(quantize).upper() not in QUANT_TYPES:
        raise InputError(f"quantize is {quantize!r}; it must be one of {', '.join(map(str.lower, QUANT_TYPES))}")


def quantized(
    weights: Mapping[str, Any], quantize: str, matrices: Collection[str], tables: Collection[str] = ()
) -> dict[str, Weight]:
    """Matrices get the type, or Q8_0 if its blocks do not fit their rows. Tables get Q8_0. What fits neither stays."""
    if found := next((name for name in matrices if weights[name].type.dtype.block > 1), None):
        raise InputError(
            f"{found!r} is already {weights[found].type.dtype}, and quantizing it again would add to its error; "
            "leave quantize out, or give a file of floats"
        )
    choices = dict.fromkeys(matrices, (quantize.upper(), "Q8_0")) | dict.fromkeys(tables, ("Q8_0",))
    result: dict[str, Weight] = {}
    for name, preferred in choices.items():
        stored = weights[name].type
        fitting = [QUANT_TYPES[each] for each in preferred if stored.shape[1] % QUANT_TYPES[each].block == 0]
        if fitting and stored.dtype.block == 1:
            result[name] = converted(weights[name], fitting[0])
    return result
