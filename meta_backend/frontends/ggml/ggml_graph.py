"""Reads a graph that a program built with ggml-python into plain data."""

import ctypes
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import InputError

INPUT_FLAG, OUTPUT_FLAG = 1, 2


@dataclass(eq=False)
class GgmlTensor:
    address: Pointer
    name: str
    op: str
    """ggml's name for it, or for the kind of a UNARY or GLU. NONE for a leaf."""
    code: int
    type: int
    ne: tuple[int, ...]
    nb: tuple[int, ...]
    flags: int
    parameters: bytes
    offset: int
    """In bytes, within its root."""
    viewed: "GgmlTensor | None" = None
    sources: dict[int, "GgmlTensor"] = field(default_factory=dict)

    @property
    def root(self) -> "GgmlTensor":
        """The tensor whose memory this one lies in."""
        return self.viewed or self

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ne[::-1]

    @property
    def short_shape(self) -> tuple[int, ...]:
        """Without the outer dimensions of size 1."""
        return self.shape[next((dim for dim, size in enumerate(self.shape) if size != 1), -1) :]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        """The op's parameters, with `i` for an integer and `f` for a float."""
        return struct.unpack_from(layout, self.parameters)

    def __str__(self) -> str:
        return f"{self.name!r} (ne {list(self.short_shape[::-1])})"


def address_of(pointer: object, kind: str) -> Pointer:
    """Of what ggml-python returned, which is a ctypes pointer to a structure called `kind`."""
    target = getattr(type(pointer), "_type_", type(pointer))
    if getattr(target, "__name__", None) != kind or not pointer:
        raise InputError(f"expected a {kind} from ggml-python, not {pointer!r}")
    return ctypes.addressof(getattr(pointer, "contents", pointer))  # type: ignore[arg-type]


def read_graph(cgraph: object) -> tuple[list[GgmlTensor], list[GgmlTensor]]:
    """The leaves in order of first use, and the nodes in the order that they run."""
    graph, known = address_of(cgraph, "ggml_cgraph"), dict[Pointer, GgmlTensor]()

    def describe(address: Pointer) -> GgmlTensor:
        if address not in known:
            t = ggml.fields(address)
            name, op = t.name.decode(errors="replace"), gg.op_desc(address).decode()
            known[address] = tensor = GgmlTensor(
                address, name, op, t.op, t.type, tuple(t.ne), tuple(t.nb), t.flags, bytes(t.op_params), t.view_offs
            )
            tensor.viewed = describe(root) if (root := ggml.view_source(address)) else None
            sources = {slot: ctypes.addressof(source.contents) for slot, source in enumerate(t.src) if source}
            tensor.sources = {slot: describe(source) for slot, source in sources.items() if source != address}
        return known[address]

    nodes = [describe(gg.graph_node(graph, index)) for index in range(gg.graph_n_nodes(graph))]
    if not nodes:
        raise InputError("the ggml graph has no nodes; call ggml_build_forward_expand on its result first")
    return [tensor for tensor in known.values() if tensor.op == "NONE" and not tensor.viewed], nodes


def own_bytes(tensor: GgmlTensor) -> np.ndarray | None:
    """A copy of the data in a leaf's own memory, if it has any."""
    live = ggml.fields(tensor.address)
    if not live.data:
        return None
    data = np.empty(gg.nbytes(tensor.address), np.uint8)
    if live.buffer:
        gg.backend_tensor_get(tensor.address, data.ctypes.data, 0, data.nbytes)
    else:
        ctypes.memmove(data.ctypes.data, live.data, data.nbytes)
    return data


def overwrite(tensor: GgmlTensor, data: np.ndarray) -> None:
    """For a leaf that has memory, and that the graph itself writes to."""
    live = ggml.fields(tensor.address)
    if live.buffer:
        gg.backend_tensor_set(tensor.address, data.ctypes.data, 0, data.nbytes)
    else:
        ctypes.memmove(live.data, data.ctypes.data, data.nbytes)
