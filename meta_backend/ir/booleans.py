"""Follows which traced tensors hold booleans. Devices store them as the floats 0 and 1, so only tracing knows."""

from collections.abc import Mapping, Sequence
from typing import Any

from meta_backend.ir.graph import Meaning, Value

# For each op whose results are elements of its operands: which operands those are.
_CHOOSES_FROM = {
    "reshape": slice(None),
    "transpose": slice(None),
    "take": slice(None),
    "abs": slice(None),
    "max": slice(None),
    "maximum": slice(None),
    "minimum": slice(None),
    "where": slice(1, None),
    "embedding": slice(1, None),
}


def meaning_of(op: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Meaning:
    """What the result of an op means. It is true or false wherever NumPy's result would have the dtype bool."""
    if op in ("greater", "greater_equal"):
        return Meaning.BOOLEAN
    if op in _CHOOSES_FROM and attrs.get("fill", 0) in (0, 1):
        sources = inputs[_CHOOSES_FROM[op]]
    elif op in ("add", "multiply") or (op == "pool" and attrs["largest"]):
        sources = inputs
    else:
        return Meaning.NUMBER
    meanings = [source.meaning for source in sources]
    if Meaning.NUMBER in meanings:
        return Meaning.NUMBER
    return Meaning.COUNT if op == "add" or Meaning.COUNT in meanings else Meaning.BOOLEAN
