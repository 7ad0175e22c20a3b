"""A ggml graph as one of ours: which leaves are weights, which are inputs, and what comes back."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from meta_backend.errors import InputError, ModelFileError
from meta_backend.frontends.ggml.ggml_graph import INPUT_FLAG, OUTPUT_FLAG, GgmlTensor, read_graph
from meta_backend.frontends.ggml.ggml_memory import Memory, dtype_of
from meta_backend.frontends.ggml.ggml_ops import Translator
from meta_backend.frontends.ggml.ggml_trial import Trial, first_failure
from meta_backend.io.checkpoints.gguf_file import read_gguf
from meta_backend.io.hub.folder import Folder
from meta_backend.io.tensors.lazy_tensor import FileTensor, LazyTensor
from meta_backend.ir.dtypes import F32, I32, TensorType
from meta_backend.ir.graph import Node
from meta_backend.ir.primitives import GgmlOp
from meta_backend.ir.tracing import Tensor, trace

_TAKE_WEIGHTS_FIRST = ("MUL_MAT", "MUL_MAT_ID", "GET_ROWS", "IM2COL", "CONV_2D", "CONV_2D_DW", "CONV_TRANSPOSE_1D")


def type_of(tensor: GgmlTensor) -> TensorType:
    return TensorType(tensor.short_shape, dtype_of(tensor))


class GgmlProgram:
    def __init__(self, cgraph: object, gguf: str | os.PathLike[str] | None) -> None:
        leaves, self._nodes = read_graph(cgraph)
        if not leaves:
            raise InputError("the ggml graph has no weights and no inputs, so there is nothing to split")
        self.leaves: dict[str, GgmlTensor] = {}
        """By a name that is their own unless another has it."""
        for index, leaf in enumerate(leaves):
            self.leaves[leaf.name if leaf.name and leaf.name not in self.leaves else f"{leaf.name}#{index}"] = leaf
        self.in_file = {} if gguf is None else self._find_in(Path(gguf))

        written = {node.root for node in self._nodes if node.op not in ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")}
        matrices = {node.sources[0].root for node in self._nodes if node.op in _TAKE_WEIGHTS_FIRST}
        self.weights: dict[str, TensorType] = {}
        self.inputs: dict[str, TensorType] = {}
        for name, leaf in self.leaves.items():
            found = type_of(leaf)
            can_change = leaf.flags & INPUT_FLAG or leaf in written or found.dtype == I32
            if not can_change and (leaf in matrices or name in self.in_file or found.dtype.block > 1):
                self.weights[name] = found
            else:
                self.inputs[name] = TensorType(found.shape, I32 if found.dtype == I32 else F32)

        used = {source for node in self._nodes for source in node.sources.values()}
        self.results = [node for node in self._nodes if node.flags & OUTPUT_FLAG or node not in used]
        self.needed: set[GgmlTensor] = set()
        self.changed: list[str] = []
        """The leaves that the graph reads and also writes to. Their new values follow the results."""
        self.graph, _ = trace(self._translate, self.weights, self.inputs)
        self._try_ggmls_own(self.graph.nodes)

    def _find_in(self, path: Path) -> dict[str, LazyTensor]:
        if not path.is_file():
            raise ModelFileError(f"there is no file {path}")
        stored = read_gguf(Folder(path.parent), path.name).tensors
        found = {name: stored[leaf.name] for name, leaf in self.leaves.items() if leaf.name in stored}
        for name, tensor in found.items():
            leaf, there = self.leaves[name], tensor.type
            if there.dtype != dtype_of(leaf) or (1,) * (4 - len(there.shape)) + there.shape != leaf.shape:
                raise ModelFileError(
                    f"the graph has {leaf} as {dtype_of(leaf)}, but {path} has it as {there.dtype} with ne "
                    f"{list(there.shape[::-1])}"
                )
            assert isinstance(tensor, FileTensor)
            found[name] = dataclasses.replace(tensor, whole=type_of(leaf))
        return found

    def _translate(self, weights: Mapping[str, Tensor], /, **inputs: Tensor) -> list[Tensor]:
        memory = Memory({leaf: inputs[name] if name in inputs else weights[name] for name, leaf in self.leaves.items()})
        translator = Translator(memory)
        for node in self._nodes:
            translator.run(node)
        results = [memory.read(node).reshape(node.short_shape) for node in self.results]
        self.needed = set(memory.needed)
        self.changed = [n for n, leaf in self.leaves.items() if leaf in self.needed and not memory.is_untouched(leaf)]
        return results + [memory.read(self.leaves[name]).reshape(self.inputs[name].shape) for name in self.changed]

    @staticmethod
    def _try_ggmls_own(nodes: list[Node]) -> None:
        def trial(node: Node, op: GgmlOp) -> Trial:
            sources = zip(op.operand_types, (value.shape[::-1] for value in node.inputs), strict=True)
            described = tuple(zip(op.slots, sources, strict=True))
            return Trial(op.code, op.parameters, (op.result_type, node.output.shape[::-1]), described)

        trials = {trial(node, node.op): node.op for node in nodes if isinstance(node.op, GgmlOp)}
        if failure := first_failure(list(trials)):
            op = trials[failure[0]]
            raise InputError(
                f"cannot run {op.name}, which makes {op.description}: ggml itself stops on it ({failure[1]}); "
                "check its operands' types"
            )
