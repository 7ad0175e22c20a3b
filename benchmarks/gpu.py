"""T5-XXL's shape on GPUs, beside transformers in BF16 and the time of its matmuls alone."""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path

import numpy as np
import torch

import meta_backend as mb
from benchmarks.contenders.pytorch import load_model
from benchmarks.files import DEFAULT_FOLDER, ModelFiles


def median_ms(call, repeats=20):
    def once():
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    return statistics.median([once() for _ in range(repeats + 3)][3:])


def error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def matmul_floor(model, rows):
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    inputs = {m.in_features: torch.randn(rows, m.in_features, device="cuda", dtype=torch.bfloat16) for m in linears}
    linears[0](inputs[linears[0].in_features])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for module in linears:
            module(inputs[module.in_features])
    return median_ms(graph.replay)


@torch.inference_mode()
def transformers_rows(files, inputs, compiled_shapes):
    """Returns the rows, and for each input its hidden states in F32."""
    model = load_model(files.folder, "bfloat16").cuda().float()
    on_gpu = [torch.from_numpy(ids).cuda() for ids in inputs]
    references, rows = [model(input_ids=ids).last_hidden_state.cpu().numpy() for ids in on_gpu], []
    model = model.bfloat16()
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    for index, (ids, expected) in enumerate(zip(on_gpu, references, strict=True)):
        shape = tuple(ids.shape)
        rows.append({"shape": shape, "engine": "matmuls alone", "gpu_ms": matmul_floor(model, ids.numel())})
        for name, module in [("transformers eager", model), ("torch.compile", compiled)][
            : 1 + (index < compiled_shapes)
        ]:

            def to_numpy(module=module, ids=inputs[index]):
                return module(input_ids=torch.from_numpy(ids).cuda()).last_hidden_state.float().cpu().numpy()

            gpu_ms = median_ms(lambda module=module, ids=ids: module(input_ids=ids))
            times = {"gpu_ms": gpu_ms, "call_ms": median_ms(to_numpy)}
            rows.append({"shape": shape, "engine": name, **times, "error": error(to_numpy(), expected)})
    return rows, references


def our_rows(mesh, executor, files, case, inputs, references):
    def used():
        return sum(total - free for free, total in map(torch.cuda.mem_get_info, range(torch.cuda.device_count())))

    type_name, _, precision = case.partition(":")
    folder, quantize = files.in_f16() if type_name == "F16" else files.folder, None if "F16" in type_name else type_name
    before, encoder = used(), mb.load(folder, mesh, "tensor", quantize=quantize, precision=precision or "default")
    memory = {
        "weights_gb": (used() - before) / 1e9,
        "kernels": sorted({name for name, _ in encoder._model.weight_store.kernels}),
    }
    for ids, expected in zip(inputs, references, strict=True):
        on_device = []

        def call(ids=ids, on_device=on_device):
            states = encoder.encode(input_ids=ids, mask_padding=False).last_hidden_state
            on_device.append(encoder._model.device_seconds * 1e3)
            return states

        times = {"call_ms": median_ms(call), "gpu_ms": statistics.median(on_device[3:])}
        engine = f"meta-backend {case} on {','.join(mesh.devices)}, {executor}"
        yield {"shape": ids.shape, "engine": engine, **times, "error": error(call(), expected), **memory}
    encoder.unload()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="xxl-24", help="xxl-N is N seeded layers")
    add("--devices", nargs="+", default=["cuda:0"], help="our meshes, such as cuda:0 cuda:0,cuda:1")
    add("--types", nargs="+", default=["BF16", "F16", "BF16:fast"], help="of our weights, and a precision")
    add("--executors", nargs="+", choices=("ray", "inline"), default=["ray"])
    add("--shapes", nargs="+", default=["1x512", "1x77", "8x512"], help="batch x tokens")
    add("--compiled", type=int, default=1, help="how many of the shapes also run under torch.compile, which is slow")
    add("--work", type=Path, default=DEFAULT_FOLDER, help="where model files are made and kept")
    add("--out", type=Path, default=Path("benchmark-results"), help="the folder for the results")
    arguments = parser.parse_args()

    files = ModelFiles(arguments.model, arguments.work)
    inputs = [np.random.default_rng(0).integers(3, 32000, list(map(int, s.split("x")))) for s in arguments.shapes]
    rows, references = transformers_rows(files, inputs, arguments.compiled)
    for devices, executor in itertools.product(arguments.devices, arguments.executors):
        with mb.Mesh(devices, executor=executor) as mesh:
            for name in arguments.types:
                rows += our_rows(mesh, executor, files, name, inputs, references)

    print(f"{torch.cuda.get_device_name()}, {files.name}\n")
    print("| input | engine | on the GPU, ms | to numpy, ms | over eager | error | weights GB | kernels |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    eager = {row["shape"]: row["gpu_ms"] for row in rows if row["engine"] == "transformers eager"}
    for row in sorted(rows, key=lambda row: row["shape"]):
        row["over_eager"] = eager[row["shape"]] / row["gpu_ms"]
        formats = {"gpu_ms": ".2f", "call_ms": ".1f", "over_eager": ".2f", "error": ".2e", "weights_gb": ".2f"}
        cells = " | ".join(format(row[key], spec) if key in row else "" for key, spec in formats.items())
        print(f"| {row['shape']} | {row['engine']} | {cells} | {' '.join(row.get('kernels', ()))} |")
    arguments.out.mkdir(parents=True, exist_ok=True)
    report = {"version": 1, "gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": rows}
    (arguments.out / "gpu.json").write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
