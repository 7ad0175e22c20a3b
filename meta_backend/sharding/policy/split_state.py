"""The ways to say how one tensor is split: ggml's split state, and the short form `split`."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pydantic
from gguf.constants import GGMLQuantizationType

from meta_backend.errors import PolicyError
from meta_backend.ir.dtypes import TensorType
from meta_backend.sharding.placement import MIRRORED, Mirrored, Split

MIRRORED_AXIS = 10
_GGML_DIMS = 4
_INPUT_FLAG = 1


@dataclass(frozen=True)
class TensorInfo:
    """What a split function is told of a weight or input, in ggml's terms.

    Example:
        >>> def split_fn(tensor_info, n_devs):
        ...     return mb.split(0) if tensor_info.name.endswith("up.weight") else mb.MIRRORED
    """

    name: str
    """A weight's name in its dict or file, or the name of an input."""
    type: GGMLQuantizationType
    """ggml's number for its element type."""
    ne: tuple[int, ...]
    """Four sizes, innermost first."""
    op: int = 0
    """GGML_OP_NONE: only tensors that no op computes are asked about."""
    flags: int = 0
    """GGML_TENSOR_FLAG_INPUT (1) for an input, 0 for a weight."""


def tensor_info(name: str, found: TensorType, is_input: bool) -> TensorInfo:
    ne = found.shape[::-1] + (1,) * (_GGML_DIMS - len(found.shape))
    return TensorInfo(name, found.dtype.ggml_type, ne, flags=_INPUT_FLAG if is_input else 0)


class SplitState(pydantic.BaseModel):
    """A split function's answer for one tensor, as in ggml's meta backend. `split` is the short form.

    It raises pydantic's ValidationError for an unknown axis or key. Sizes that do not fit the tensor raise
    PolicyError when the policy is applied.

    Example:
        >>> mb.SplitState(axis=1, ne=[40, 24])  # 40 rows of a matrix on the first device, and 24 on the second
        >>> mb.SplitState(axis=10)  # mirrored
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    axis: int
    """0 to 3, innermost first, or 10 for MIRRORED."""
    ne: list[pydantic.NonNegativeInt] = []
    """Segment by segment, one size for each device."""
    n_segments: pydantic.NonNegativeInt = 1
    """Parts that are each shared out, such as Q, K and V in one matrix."""
    nr: list[pydantic.NonNegativeInt] | None = None
    """How often each segment repeats; once by default."""

    @pydantic.field_validator("axis")
    @classmethod
    def _known_axis(cls, axis: int) -> int:
        if axis not in (*range(_GGML_DIMS), MIRRORED_AXIS):
            raise ValueError(f"must be 0 to 3, or {MIRRORED_AXIS} for MIRRORED")
        return axis


@dataclass(frozen=True)
class SplitRequest:
    """A split whose exact sizes may still depend on the graph."""

    dim: int
    sizes: tuple[int, ...] | None = None
    ratios: tuple[float, ...] | None = None

    def __repr__(self) -> str:
        sizes = "" if self.sizes is None else f", sizes={list(self.sizes)}"
        ratios = "" if self.ratios is None else f", ratios={list(self.ratios)}"
        return f"split({self.dim}{sizes}{ratios})"


Choice = Mirrored | Split | SplitRequest


def split(dim: int, sizes: Sequence[int] | None = None, ratios: Sequence[float] | None = None) -> SplitRequest:
    """Say in a policy that a tensor is split across the devices.

    With neither `sizes` nor `ratios`, it takes the mesh's shares, in whole heads and quantization blocks.

    Args:
        dim: The dimension to cut, in NumPy order.
        sizes: Each device's exact share. Zero is allowed.
        ratios: Each device's rough share.

    Returns:
        A value for a policy's dict, an answer for a split function, or a whole policy for every weight.

    Raises:
        PolicyError: Both `sizes` and `ratios` are given, or one has a negative number.

    Example:
        >>> policy = {"*.up": mb.split(0), "*.down": mb.split(1, ratios=[3, 1])}
    """
    if not isinstance(dim, numbers.Integral):
        raise PolicyError(f"split: dim must be an integer, not {dim!r}")
    if sizes is not None and ratios is not None:
        raise PolicyError("split: give sizes or ratios, not both")
    if sizes is not None and not _all_non_negative(sizes, numbers.Integral):
        raise PolicyError(f"split: sizes must be a list of whole numbers, zero or more, not {sizes!r}")
    if ratios is not None and not (_all_non_negative(ratios, numbers.Real) and any(ratios)):
        raise PolicyError(f"split: ratios must be a list of numbers, zero or more and not all zero, not {ratios!r}")
    return SplitRequest(
        int(dim),
        None if sizes is None else tuple(map(int, sizes)),
        None if ratios is None else tuple(map(float, ratios)),
    )


def _all_non_negative(values: Sequence[float], kind: type) -> bool:
    return hasattr(values, "__len__") and all(isinstance(v, kind) and 0 <= v < math.inf for v in values)


def check_choice(answer: object, name: str, found: TensorType, devices: int) -> Choice:
    """Validate what a policy says of one tensor."""
    if isinstance(answer, Mirrored | Split):
        return answer
    if isinstance(answer, SplitRequest):
        return _check_request(answer, name, found, devices)
    if not isinstance(answer, SplitState | Mapping):
        raise PolicyError(
            f"the policy gave {answer!r} for {name!r}; give a SplitState, a dict of its keys, MIRRORED or split(dim)"
        )
    try:
        state = SplitState.model_validate(answer)
    except pydantic.ValidationError as error:
        raise PolicyError(f"the split state of {name!r} is invalid: {describe_invalid(error)}") from None
    return _check_state(state, name, found, devices)


def describe_invalid(error: pydantic.ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())


def _check_request(request: SplitRequest, name: str, found: TensorType, devices: int) -> Choice:
    rank = len(found.shape)
    if not -rank <= request.dim < rank:
        nearest = f"split({rank - 1})" if rank else "MIRRORED"
        raise PolicyError(
            f"{name!r} has shape {found.shape}, with no dim {request.dim}; the nearest choice is {nearest}"
        )
    for label, shares in (("sizes", request.sizes), ("ratios", request.ratios)):
        if shares is not None and len(shares) != devices:
            raise PolicyError(f"{name!r}: {len(shares)} {label} for {devices} devices; give one for each device")
    if request.sizes is None:
        return SplitRequest(request.dim % rank, ratios=request.ratios)
    return _check_sizes(Split(request.dim % rank, (request.sizes,)), name, found)


def _check_state(state: SplitState, name: str, found: TensorType, devices: int) -> Choice:
    if state.axis == MIRRORED_AXIS:
        return MIRRORED
    # As in ggml's fixed-size arrays, unused entries may follow.
    count = state.n_segments * devices
    if not 0 < count <= len(state.ne) or any(state.ne[count:]):
        raise PolicyError(
            f"{name!r}: ne has {len(state.ne)} sizes, but n_segments={state.n_segments} on {devices} devices needs "
            f"{count or 'at least one segment'}"
        )
    repeats = [1] * state.n_segments if state.nr is None else state.nr[: state.n_segments]
    if len(repeats) < state.n_segments or not 0 < min(repeats) <= max(repeats) <= max((1, *found.shape)):
        raise PolicyError(f"{name!r}: nr is {state.nr}; give each of the {state.n_segments} segments its repeat count")
    segments = tuple(
        tuple(state.ne[index * devices : (index + 1) * devices])
        for index, times in enumerate(repeats)
        for _ in range(times)
    )
    rank = len(found.shape)
    if state.axis < rank:
        return _check_sizes(Split(rank - 1 - state.axis, segments), name, found)
    # An outer axis of size 1 puts the whole tensor on one device.
    owners = Split(0, segments).sizes()
    if sum(owners) != 1:
        raise PolicyError(
            f"{name!r} has size 1 along axis {state.axis}, but the sizes add up to {sum(owners)}; "
            f"the nearest axis that can be split is {max(rank - 1, 0)}"
        )
    return Split(0, (tuple(owned * found.shape[0] for owned in owners),)) if rank else MIRRORED


def block_along(found: TensorType, dim: int) -> int:
    return found.dtype.block if dim == len(found.shape) - 1 else 1


def _check_sizes(placement: Split, name: str, found: TensorType) -> Split:
    size, block, cuts = found.shape[placement.dim], block_along(found, placement.dim), placement.cuts()
    if cuts[-1] != size:
        problem = f"add up to {cuts[-1]}, not {size}"
    elif inside := [position for position in cuts if position % block]:
        problem = f"cut at {inside[0]}, inside a {found.dtype} block of {block}"
    else:
        return placement
    shares = cuts if cuts[-1] else range(len(cuts))
    valid = [math.floor(position * size / shares[-1] / block + 0.5) * block for position in shares]
    given = [size for sizes in placement.segments for size in sizes]
    nearest = [valid[i + 1] - valid[i] for i in range(len(given))]
    raise PolicyError(
        f"{name!r} of shape {found.shape}: sizes {given} along dim {placement.dim} "
        f"(ggml axis {len(found.shape) - 1 - placement.dim}) {problem}; the nearest valid sizes are {nearest}"
    )
