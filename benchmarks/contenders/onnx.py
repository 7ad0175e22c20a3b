"""ONNX Runtime with all its graph optimisations. Run as a program, it exports a model."""

import contextlib
import sys

import onnxruntime


@contextlib.contextmanager
def load(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    yield lambda ids: session.run(None, {"input_ids": ids})[0]


def export(folder, path):
    import torch

    from benchmarks.contenders.pytorch import load_model

    sizes = {"input_ids": {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}}
    example = {"input_ids": torch.ones(2, 9, dtype=torch.int64)}
    model = load_model(folder, attn_implementation="eager")  # the exporter fails on T5's SDPA
    torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=sizes, external_data=True)


if __name__ == "__main__":
    export(*sys.argv[1:])
