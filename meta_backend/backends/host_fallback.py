"""Runs an op that a GPU lacks on the CPU.

ggml's scheduler would hand it to ggml's CPU kernels, which round activations to F16 and overflow on T5.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from meta_backend.backends.builder import Builder
from meta_backend.compat.ggml import gg
from meta_backend.ir.graph import Node, Role
from meta_backend.sharding.program import Compute, Program


def on_host(b: Builder, node: Node, make_executable: Callable[..., Any]) -> Callable[[], None]:
    """The op as a CPU program of its own. What the GPU's graph has of it only reserves its result."""
    gpu = b.backend
    held = {value: w for value in node.inputs if (w := b.weights.get(value)) and w.backend is gpu.host}
    copied = {str(index): value for index, value in enumerate(dict.fromkeys(node.inputs)) if value not in held}
    keys = {(value.name, Role.MATMUL): value for value in held}
    program = Program(copied, keys, [Compute([node])], {0: node.output})
    executable = make_executable(gpu.host, program, {key: held[value] for key, value in keys.items()}, None)

    def run() -> None:
        gpu.synchronize()
        operands = {
            name: gpu.transfers.read(b.tensors[value], np.empty(value.nbytes, np.uint8))
            for name, value in copied.items()
        }
        executable.run(operands, outbox=(result := gpu.host.transfers.host_buffer(node.output.nbytes)))
        gg.backend_tensor_set(b.tensors[node.output], result.ctypes.data, 0, result.nbytes)

    return run
