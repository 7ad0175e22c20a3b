"""Attention and convolutions by cuDNN, which is optional. Our own kernels do whatever it lacks or refuses."""

import functools
import importlib.util
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from meta_backend.compat import cuda_libraries
from meta_backend.compat.ggml import Pointer
from meta_backend.ir.dtypes import BF16, DType, Shape
from meta_backend.ir.primitives import Conv

_CACHED_PLANS = 256
MOST_WORKSPACE_BYTES = 64 << 20
# cuDNN names the heads before the positions, and the channels before the rows, however they lie in memory.
_HEADS_SECOND, _CHANNELS_SECOND = (0, 2, 1, 3), (0, 3, 1, 2)


class Plan(NamedTuple):
    """One op, compiled for its shapes."""

    graph: Any
    tensors: Sequence[Any]
    """The operands and then the result."""
    handle: int
    workspace_bytes: int

    def run(self, addresses: Sequence[Pointer], workspace: Pointer) -> None:
        self.graph.execute(dict(zip(self.tensors, addresses, strict=True)), workspace, handle=self.handle)


def _warn(reason: str) -> None:
    cost = "so long attention and convolutions of images are slower"
    warnings.warn(f'cuDNN cannot be used ({reason}), {cost}; run `pip install "meta-backend[cuda]"`', stacklevel=1)


class Cudnn:
    """Its methods give None for an op that cuDNN cannot do. It is loaded when the first of them is called."""

    def __init__(self, stream: int) -> None:
        self._stream, self._handle = stream, 0
        self._is_installed = importlib.util.find_spec("cudnn") is not None
        if not self._is_installed:
            _warn("it is not installed")
        self.attention = functools.lru_cache(_CACHED_PLANS)(self._attention)
        self.convolution = functools.lru_cache(_CACHED_PLANS)(self._convolution)

    def close(self) -> None:
        self.attention.cache_clear()
        self.convolution.cache_clear()
        if self._handle:
            self._library.destroy_handle(self._handle)
            self._handle = 0

    @functools.cached_property
    def _library(self) -> Any:
        if not self._is_installed:
            return None
        try:
            cuda_libraries.preload()
            import cudnn

            self._handle = cudnn.create_handle()
            cudnn.set_stream(handle=self._handle, stream=self._stream)
        except (ImportError, OSError, RuntimeError) as error:
            _warn(str(error))
            return None
        return cudnn

    def _attention(self, shapes: tuple[Shape, ...], scale: float) -> Plan | None:
        """`shapes` are those of the query, the key, the value and the result."""

        def attend(graph: Any, query: Any, key: Any, value: Any) -> Any:
            return graph.sdpa(q=query, k=key, v=value, attn_scale=scale, generate_stats=False)[0]

        return self._compile(attend, shapes, _HEADS_SECOND, BF16)

    def _convolution(self, shapes: tuple[Shape, ...], op: Conv, dtype: DType) -> Plan | None:
        """`shapes` are those of the image, the filters and the result, which have their channels last."""

        def convolve(graph: Any, image: Any, filters: Any) -> Any:
            before, after = zip(*op.padding, strict=True)
            sides = {"pre_padding": before, "post_padding": after, "stride": op.stride, "dilation": op.dilation}
            return graph.conv_fprop(image=image, weight=filters, **{name: list(x) for name, x in sides.items()})

        return self._compile(convolve, shapes, _CHANNELS_SECOND, dtype)

    def _compile(self, build: Callable[..., Any], shapes: Sequence[Shape], order: Shape, dtype: DType) -> Plan | None:
        if not (cudnn := self._library):
            return None
        types = cudnn.data_type
        stored = types.BFLOAT16 if dtype is BF16 else types.HALF
        *operands, (sizes, strides) = [
            ([shape[dim] for dim in order], [math.prod(shape[dim + 1 :]) for dim in order]) for shape in shapes
        ]
        graph = cudnn.pygraph(
            io_data_type=stored, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT, handle=self._handle
        )
        tensors = [graph.tensor(dim=dim, stride=stride, data_type=stored) for dim, stride in operands]
        result = build(graph, *tensors)
        result.set_output(True).set_dim(sizes).set_stride(strides).set_data_type(stored)
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes([cudnn.numerical_note.REDUCED_PRECISION_REDUCTION])
            graph.deselect_workspace_greater_than(MOST_WORKSPACE_BYTES)
            graph.check_support()
            graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError:
            return None
        except (RuntimeError, ValueError) as error:
            _warn(str(error))
            return None
        return Plan(graph, [*tensors, result], self._handle, graph.get_workspace_size())
