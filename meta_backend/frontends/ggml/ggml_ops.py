"""Translates the nodes of a ggml graph into our ops. One with no translation stays ggml's own."""

import math
from collections.abc import Callable

import numpy as np

from meta_backend import ops
from meta_backend.errors import InputError
from meta_backend.frontends.ggml.ggml_graph import GgmlTensor
from meta_backend.frontends.ggml.ggml_memory import Memory, dtype_of, is_whole
from meta_backend.ir.dtypes import F32, I32, TensorType
from meta_backend.ir.ops.layout import tile_to
from meta_backend.ir.primitives import GgmlOp
from meta_backend.ir.tensor import Tensor, apply, graph_of

_VIEWS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_DUP_CODE = 1
_IN_THIS_PROCESS = "it calls a function of this process"
_REFUSED = dict.fromkeys(("MAP_CUSTOM1", "MAP_CUSTOM2", "MAP_CUSTOM3", "CUSTOM"), _IN_THIS_PROCESS)
_REFUSED |= dict.fromkeys(("SET_ROWS", "OPT_STEP_ADAMW", "OPT_STEP_SGD"), "it changes an operand at places set by data")
# Which parameter tells the op that its result already holds its first operand.
_IN_PLACE_PARAMETER = {"ACC": 4, "SET": 4, "ADD_REL_POS": 0}
# Dimensions, outermost first, along which ggml's own op treats each slice of its first operand alike.
_FREE_DIMS = {"ROPE": (0, 2), "L2_NORM": (0, 1, 2), "CUMSUM": (0, 1, 2), "ARGSORT": (0, 1, 2), "POOL_1D": (0, 1, 2)}
_FREE_DIMS |= dict.fromkeys(("SGN", "EXPM1", "FLOOR", "CEIL", "ROUND", "TRUNC", "XIELU"), (0, 1, 2, 3))

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name.upper(): getattr(ops, name) for name in "abs sqrt log sin cos exp tanh elu relu sigmoid silu".split()},  # noqa: SIM905
    "SQR": ops.square,
    "NEG": ops.negative,
    "STEP": lambda x: x > 0,
    "GELU": ops.gelu_tanh,
    "GELU_ERF": ops.gelu,
    "GELU_QUICK": ops.quick_gelu,
    "SOFTPLUS": ops.softplus,
    "HARDSIGMOID": lambda x: ops.clip(x * (1 / 6) + 0.5, 0, 1),
    "HARDSWISH": lambda x: x * ops.clip(x * (1 / 6) + 0.5, 0, 1),
    "SUM": ops.sum,
    "SUM_ROWS": lambda x: ops.sum(x, -1),
    "MEAN": lambda x: ops.mean(x, -1),
}
_BINARY = {"ADD": ops.add, "ADD1": ops.add, "SUB": ops.subtract, "MUL": ops.multiply, "DIV": ops.divide}
_GATES = {"REGLU": "RELU", "GEGLU": "GELU", "SWIGLU": "SILU", "GEGLU_ERF": "GELU_ERF", "GEGLU_QUICK": "GELU_QUICK"}


def _broadcastable(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """ggml also repeats a dimension that is longer than 1."""
    return tile_to(x, [1 if size == 1 else wanted for size, wanted in zip(x.shape, shape, strict=True)])


def _grouped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A matmul's first operand serves a run of the second's matrices."""
    for dim in (0, 1):
        x = ops.repeat(x, shape[dim] // x.shape[dim] if x.shape[dim] > 1 else 1, dim)
    return x


class Translator:
    """A method named after an op gives its result, in any shape, or None to leave it to ggml."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._unfolded: dict[GgmlTensor, tuple[Tensor, Tensor, Tensor]] = {}
        """For each IM2COL: its result, its filters and its images."""

    def run(self, node: GgmlTensor) -> None:
        if node.op in _VIEWS or 0 in node.ne:
            if not node.viewed:
                self._memory.write(node, self._memory.constant(np.zeros(node.shape)))
            return
        if node.op in _REFUSED or dtype_of(node).block > 1:
            why = _REFUSED.get(node.op, "its result is quantized")
            raise InputError(f"cannot run {node.op}, which makes {node}: {why}; compute it outside the graph")
        is_move = node.op in ("CPY", "DUP", "CONT", "GET_ROWS", "REPEAT", "CONCAT")
        has_integers = any(dtype_of(tensor) == I32 for tensor in (node, *node.sources.values()))
        result = self._translated(node) if is_move or not has_integers else None
        self._memory.write(node, self._as_it_is(node) if result is None else result)

    def _source(self, node: GgmlTensor, slot: int = 0) -> Tensor:
        return self._memory.read(node.sources[slot])

    def _translated(self, node: GgmlTensor) -> Tensor | None:
        if node.op in _UNARY:
            return _UNARY[node.op](self._source(node))
        if node.op in _BINARY:
            return _BINARY[node.op](self._source(node), _broadcastable(self._source(node, 1), node.shape))
        if node.op in _GATES:
            x = self._source(node)
            gate, up = (
                (x, self._source(node, 1)) if 1 in node.sources else ops.split(x, [node.ne[0], 2 * node.ne[0]], 3)[:2]
            )
            gate, up = (up, gate) if node.unpack("ii")[1] and 1 not in node.sources else (gate, up)
            return _UNARY[_GATES[node.op]](gate) * up
        method = getattr(self, f"_op_{node.op.lower()}", None)
        return method(node) if method else None

    def _as_it_is(self, node: GgmlTensor, code: int | None = None) -> Tensor:
        sources = {0: node.sources[0]} if code else node.sources
        operands, parameters = [self._memory.read(source) for source in sources.values()], bytearray(node.parameters)
        if (at := _IN_PLACE_PARAMETER.get(node.op)) is not None:
            parameters[4 * at : 4 * at + 4] = bytes(4)
        types = tuple((F32 if dtype_of(s).block > 1 else dtype_of(s)).ggml_type.value for s in sources.values())
        op = GgmlOp(
            name=node.op,
            code=code or node.code,
            parameters=bytes(parameters),
            slots=tuple(sources),
            operand_types=types,
            result_type=node.type,
            result=TensorType(node.shape, I32 if dtype_of(node) == I32 else F32),
            free_dims=_FREE_DIMS.get(node.op, ()),
            description=str(node),
        )
        return apply(op, *operands, graph=graph_of(self._memory.constant(np.zeros(()))))

    def _op_cpy(self, node: GgmlTensor) -> Tensor:
        if (dtype_of(node) == I32) != (dtype_of(node.sources[0]) == I32):
            return self._as_it_is(node, _DUP_CODE)
        return self._source(node)

    _op_dup = _op_cont = _op_cpy

    def _op_repeat(self, node: GgmlTensor) -> Tensor:
        return tile_to(self._source(node), node.shape)

    def _op_concat(self, node: GgmlTensor) -> Tensor:
        return ops.concatenate([self._source(node), self._source(node, 1)], 3 - node.unpack("i")[0])

    def _op_scale(self, node: GgmlTensor) -> Tensor:
        factor, offset = node.unpack("ff")
        return self._source(node) * factor + offset if offset else self._source(node) * factor

    def _op_clamp(self, node: GgmlTensor) -> Tensor:
        return ops.clip(self._source(node), *node.unpack("ff"))

    def _op_leaky_relu(self, node: GgmlTensor) -> Tensor:
        x, (slope,) = self._source(node), node.unpack("f")
        return ops.leaky_relu(x, slope) if 0 <= slope <= 1 else ops.where(x > 0, x, x * slope)

    def _op_norm(self, node: GgmlTensor) -> Tensor:
        return ops.layer_norm(self._source(node), eps=node.unpack("f")[0])

    def _op_rms_norm(self, node: GgmlTensor) -> Tensor:
        return ops.rms_norm(self._source(node), eps=node.unpack("f")[0])

    def _op_group_norm(self, node: GgmlTensor) -> Tensor:
        """The last group may be smaller. ggml's CUDA kernel then disagrees with its CPU's, which this follows."""
        (groups, eps), x = node.unpack("if"), self._source(node)
        size = -(-node.ne[2] // max(groups, 1))
        full, rest = ops.split(x, [node.ne[2] // size * size], 1)
        normed = ops.group_norm(full, full.shape[1] // size, eps=eps)
        return ops.concatenate([normed, ops.group_norm(rest, 1, eps=eps)], 1) if rest.size else normed

    def _op_get_rows(self, node: GgmlTensor) -> Tensor | None:
        table = node.sources[0]
        if table.ne[2:] != (1, 1) or dtype_of(table) == I32:
            return None
        return ops.embedding(self._memory.read(node.sources[1], 1), self._memory.read(table, 2))

    def _op_diag_mask_inf(self, node: GgmlTensor) -> Tensor:
        hidden = np.triu(np.ones(node.shape[2:]), 1 + node.unpack("i")[0])
        return ops.where(hidden, -np.inf, self._source(node))

    def _mask(self, node: GgmlTensor, slot: int, shape: tuple[int, ...]) -> Tensor | None:
        """ggml lets a mask have more rows than there are queries."""
        return _broadcastable(self._source(node, slot)[:, :, : shape[2]], shape) if slot in node.sources else None

    def _op_soft_max(self, node: GgmlTensor) -> Tensor | None:
        scale, alibi = node.unpack("ff")
        if alibi or 2 in node.sources:
            return None
        scores, mask = self._source(node) if scale == 1 else self._source(node) * scale, self._mask(node, 1, node.shape)
        return ops.softmax(scores if mask is None else scores + mask)

    def _op_flash_attn_ext(self, node: GgmlTensor) -> Tensor | None:
        scale, alibi, cap = node.unpack("fff")
        if alibi or cap or 4 in node.sources:
            return None
        query, key, value = (self._source(node, slot) for slot in range(3))
        mask = self._mask(node, 3, (*query.shape[:3], key.shape[2]))
        key, value = _grouped(key, query.shape), _grouped(value, query.shape)
        return ops.attention(query, key, value, mask, scale=scale).swapaxes(1, 2)

    def _op_mul_mat(self, node: GgmlTensor) -> Tensor:
        if (convolved := self._convolution(node)) is not None:
            return convolved
        matrix, x = node.sources[0], self._source(node, 1)
        if matrix.ne[2:] == (1, 1):
            return ops.linear(x, self._memory.read(matrix, 2))
        return x @ _grouped(self._source(node), x.shape).swapaxes(2, 3)

    def _op_im2col(self, node: GgmlTensor) -> Tensor:
        filters, images = self._source(node), self._source(node, 1)
        if not node.unpack("7i")[6]:
            filters, images = (x.reshape(*x.shape[1:3], 1, x.shape[3]) for x in (filters, images))
        self._unfolded[node] = self._as_it_is(node), filters, images
        return self._unfolded[node][0]

    def _convolution(self, product: GgmlTensor) -> Tensor | None:
        """ggml_conv_1d, ggml_conv_2d and ggml_conv_2d_dw are an IM2COL and a MUL_MAT, which would hide the rows."""
        for slot, patches in product.sources.items():
            unfold, matrix = patches.root, product.sources[1 - slot]
            if unfold not in self._unfolded or matrix.root is not unfold.sources[0].root:
                continue
            (result, filters, images), (s0, s1, p0, p1, d0, d1, is_2d) = self._unfolded[unfold], unfold.unpack("7i")
            if self._memory.whole(unfold) is not result or not all(map(is_whole, (patches, matrix, unfold.sources[0]))):
                continue
            stride, padding, dilation = ((s1, s0), (p1, p0), (d1, d0)) if is_2d else ((1, s0), (0, p0), (1, d0))
            out, depth = len(filters), math.prod(filters.shape[1:])
            if slot == 0 and patches.ne[2:] == (1, 1) and matrix.shape == (1, 1, out, depth):
                return ops.conv2d(images, filters, None, stride, padding, dilation).swapaxes(0, 1)
            if (
                slot == 1
                and filters.shape[1] == 1
                and matrix.shape == (1, out, 1, depth)
                and patches.shape[:2] == (len(images) / out, out)
            ):
                return ops.conv2d(
                    images.reshape(-1, out, *images.shape[2:]), filters, None, stride, padding, dilation, out
                )
        return None

    def _op_conv_2d(self, node: GgmlTensor) -> Tensor:
        (s0, s1, p0, p1, d0, d1), filters, images = node.unpack("6i"), self._source(node), self._source(node, 1)
        return ops.conv2d(images, filters, None, (s1, s0), (p1, p0), (d1, d0), images.shape[1] // filters.shape[1])

    _op_conv_2d_dw = _op_conv_2d

    def _op_pool_2d(self, node: GgmlTensor) -> Tensor | None:
        is_mean, k0, k1, s0, s1, p0, p1 = node.unpack("7i")
        sizes = tuple(
            (n + 2 * p - k) // s + 1
            for n, p, k, s in zip(node.sources[0].ne, (p0, p1), (k0, k1), (s0, s1), strict=False)
        )
        if sizes != node.ne[:2] or p0 >= k0 or p1 >= k1:  # the padding was a fraction, or hides the image
            return None
        return (ops.avg_pool2d if is_mean else ops.max_pool2d)(self._source(node), (k1, k0), (s1, s0), (p1, p0))

    def _op_upscale(self, node: GgmlTensor) -> Tensor | None:
        before, mode = node.sources[0].ne, {0: "nearest", 1: "bilinear"}.get(node.unpack("i")[0])
        if not mode or before[2:] != node.ne[2:] or node.ne[0] % before[0] or node.ne[1] % before[1]:
            return None
        return ops.upsample(self._source(node), size=node.shape[2:], mode=mode)

    def _op_pad(self, node: GgmlTensor) -> Tensor | None:
        *widths, is_circular = node.unpack("9i")
        if min(widths) < 0:
            return None
        return ops.pad(self._source(node), np.reshape(widths, (4, 2))[::-1], "wrap" if is_circular else "constant")

    def _op_pad_reflect_1d(self, node: GgmlTensor) -> Tensor:
        return ops.pad(self._source(node), [(0, 0)] * 3 + [node.unpack("ii")], "reflect")
