"""What `infer` asks of its operands. The public ops give users better messages, so these catch faults of ours."""

from meta_backend.ir.dtypes import is_float32
from meta_backend.ir.graph import Value


def require(holds: object, what: str) -> None:
    if not holds:
        raise TypeError(f"it needs {what}")


def require_float32(*operands: Value) -> None:
    for operand in operands:
        require(is_float32(operand.dtype), "float32 operands")
