"""ggml's views and in-place ops, as ops on values.

A ggml tensor is a window on its root's memory. Each root has a current value, which a write replaces, and a
read works out the reshapes, slices and transposes that give that window. Those keep a tensor's split.
"""

import itertools
import math

import numpy as np

from meta_backend.errors import InputError
from meta_backend.frontends.ggml.ggml_graph import GgmlTensor
from meta_backend.ir.dtypes import I32, WEIGHT_TYPES, DType
from meta_backend.ir.ops.types import as_tensor
from meta_backend.ir.primitives.layout import pick
from meta_backend.ir.runs import Run, runs_of
from meta_backend.ir.tensor import Tensor, graph_of

_TYPES = {dtype.ggml_type.value: dtype for dtype in (*WEIGHT_TYPES.values(), I32)}
Window = tuple[int, tuple[tuple[int, int], ...]]
"""An offset, and the size and stride of each dimension longer than 1, outermost first, in elements."""


def dtype_of(tensor: GgmlTensor) -> DType:
    if tensor.type not in _TYPES:
        raise InputError(f"{tensor} has ggml type {tensor.type}, which cannot be used; make it F32, F16 or I32")
    return _TYPES[tensor.type]


def _window(tensor: GgmlTensor) -> Window:
    dtype = dtype_of(tensor)
    offset, *strides = (nbytes // dtype.block_bytes * dtype.block for nbytes in (tensor.offset, *tensor.nb))
    if any(n % dtype.block_bytes for n in (tensor.offset, *tensor.nb)) or (
        dtype.block > 1 and strides[0] > dtype.block
    ):
        raise InputError(f"the view {tensor} cuts through {dtype} elements or blocks")
    strides[0] //= dtype.block
    dims = tuple((size, stride) for size, stride in zip(tensor.shape, strides[::-1], strict=True) if size != 1)
    if offset + sum((size - 1) * stride for size, stride in dims) >= math.prod(tensor.root.ne) and 0 not in tensor.ne:
        raise InputError(f"the view {tensor} reaches past the end of {tensor.root}")
    return offset, dims


def is_whole(tensor: GgmlTensor) -> bool:
    """It is all of its root, in order."""
    (offset, dims), count = _window(tensor), math.prod(tensor.ne)
    in_order = all(stride == math.prod(size for size, _ in dims[at + 1 :]) for at, (_, stride) in enumerate(dims))
    return offset == 0 and count == math.prod(tensor.root.ne) and in_order


def _addresses(window: Window) -> np.ndarray:
    offset, dims = window
    return np.ravel(sum(np.ix_(*(np.arange(size) * stride for size, stride in dims)), np.array(offset)))


def _through(whole: Tensor, window: Window) -> Tensor:
    offset, dims = window
    order = sorted(range(len(dims)), key=lambda dim: -dims[dim][1])
    nested = [dims[dim] for dim in order]
    nested += [(1, 1)] * (not nested or nested[-1][1] != 1)
    spans = list(itertools.pairwise([whole.size, *(stride for _, stride in nested)]))
    fits = all(
        stride and span % stride == 0 and offset % span // stride + size <= span // stride
        for (span, stride), (size, _) in zip(spans, nested, strict=True)
    )
    if not fits:
        return pick([whole.reshape(-1)], 0, runs_of(_addresses(window)))
    x = whole.reshape([span // stride for span, stride in spans])
    for dim, ((span, stride), (size, _)) in enumerate(zip(spans, nested, strict=True)):
        x = pick([x], dim, (Run(offset % span // stride, size),))
    return x.transpose([*map(order.index, range(len(dims))), *range(len(dims), x.ndim)])


class Memory:
    def __init__(self, leaves: dict[GgmlTensor, Tensor]) -> None:
        self.leaves, self._current = leaves, dict(leaves)
        self._beside = next(iter(leaves.values()))
        self._read: dict[GgmlTensor, dict[object, Tensor]] = {}
        self.needed: set[GgmlTensor] = set()
        """The leaves whose data from before the graph is used."""

    def whole(self, root: GgmlTensor) -> Tensor:
        """In any shape."""
        if root not in self._current:
            raise InputError(f"{root} is used, but is not a node of the graph; build it with ggml_build_forward_expand")
        if self.is_untouched(root):
            self.needed.add(root)
        return self._current[root]

    def is_untouched(self, root: GgmlTensor) -> bool:
        return root in self.leaves and self._current[root] is self.leaves[root]

    def read(self, tensor: GgmlTensor, rank: int = 4) -> Tensor:
        """With the last `rank` of its four dimensions. The same Tensor each time, so that its users can be fused."""
        whole, shape, window = self.whole(tensor.root), tensor.shape[-rank:], _window(tensor)
        known = self._read.setdefault(tensor.root, {})
        if (shape, window) not in known:
            if 0 in shape:
                known[shape, window] = self.constant(np.zeros(shape))
            else:
                known[shape, window] = (whole if is_whole(tensor) else _through(whole, window)).reshape(shape)
        return known[shape, window]

    def write(self, tensor: GgmlTensor, value: Tensor) -> None:
        root = tensor.root
        if not is_whole(tensor):
            before = self.whole(root) if root in self._current else self.constant(np.zeros(root.shape))
            indices = np.arange(before.size)
            indices[_addresses(_window(tensor))] = before.size + np.arange(value.size)
            before = before.astype("int32") if value.dtype == "int32" else before
            value = pick([before.reshape(-1), value.reshape(-1)], 0, runs_of(indices))
        self._current[root] = value
        self._read.pop(root, None)

    def constant(self, data: np.ndarray) -> Tensor:
        return as_tensor(data, graph_of(self._beside))
