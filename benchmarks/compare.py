"""Runs meta-backend and its peers in turn, on the same cores and inputs. Writes a table, JSON and a plot."""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import machine, report
from benchmarks.files import DEFAULT_FOLDER, FLOAT_TYPES, QUANT_TYPES, ModelFiles
from benchmarks.trial import run_trial

PEERS = ("transformers", "onnxruntime", "llama.cpp", "dtensor", "ggml-meta")


class Entry(NamedTuple):
    engine: str
    type: str
    contender: str
    options: dict

    @property
    def cores(self):
        return self.options.get("devices", 1) * self.options["threads"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", default=["flan-t5-base", "xxl-2"], help="or N seeded layers: xxl-N, qwen3-N, clip-N")
    add("--types", nargs="+", default=["F32", "Q8_0", "Q4_K_M"], choices=FLOAT_TYPES + QUANT_TYPES, help="of weights")
    add("--tokens", nargs="+", type=int, default=[77, 256, 512], help="in each prompt, at most 512")
    add("--batch", nargs="+", type=int, default=[1, 8], help="prompts in each call")
    add("--cores", type=int, default=len(os.sched_getaffinity(0)), help="for every contender")
    add("--layouts", nargs="+", metavar="DxT", help="our devices x threads; by default one and two devices")
    add("--kernel", help="pin ours, such as tile-int8 to leave AMX out")
    add("--peers", nargs="*", default=PEERS, choices=PEERS, help="the last two and onnxruntime run in F32 only")
    add("--rounds", type=int, default=2, help="times that every contender takes its turn")
    add("--repeats", type=int, default=2, help="the fewest timed calls in each turn")
    add("--work", type=Path, default=DEFAULT_FOLDER, help="where model files are made and kept")
    add("--out", type=Path, default=Path("benchmark-results"), help="the folder for the results")
    return parser.parse_args()


def entries(files, arguments):
    cores, folder, peers = arguments.cores, str(files.folder), arguments.peers
    pair = {"devices": 2, "threads": cores // 2}
    if "transformers" in peers:
        yield Entry("transformers", "F32", "pytorch", {"path": folder, "threads": cores, "dtype": "float32"})
        # Without hardware for it, PyTorch's BF16 is several times slower than its F32.
        if machine.has_bf16():
            yield Entry("transformers", "BF16", "pytorch", {"path": folder, "threads": cores, "dtype": "bfloat16"})
    if files.family in ("qwen3", "clip"):  # the others are set up for T5, and llama.cpp lacks CLIP's text model
        peers = [peer for peer in peers if (peer, files.family) == ("llama.cpp", "qwen3")]
    for name in ["F32"] if files.family == "clip" else arguments.types:
        path = folder if files.family == "clip" else str(files.gguf(name))
        for layout in arguments.layouts or [f"1x{cores}", f"2x{max(1, cores // 2)}"]:
            devices, threads = map(int, layout.split("x"))
            options = {"path": path, "devices": devices, "threads": threads, "kernel": arguments.kernel}
            yield Entry(report.OURS, name, "ours", options)
        if "llama.cpp" in peers:
            yield Entry("llama.cpp", name, "llama", {"path": path, "threads": cores})
        # Its repacked kernels are not always its fastest.
        if "llama.cpp" in peers and name not in FLOAT_TYPES:
            yield Entry("llama.cpp --no-repack", name, "llama", {"path": path, "threads": cores, "repack": False})
        if name == "F32" and "onnxruntime" in peers:
            yield Entry("onnxruntime", name, "onnx", {"path": str(files.onnx()), "threads": cores})
        if name == "F32" and "dtensor" in peers and cores > 1:
            yield Entry("dtensor", name, "dtensor", {"path": folder, "dtype": "float32", **pair})
        if name == "F32" and "ggml-meta" in peers and cores > 1:
            for engine, package in (("ggml-meta", "ggml"), ("ggml-meta of llama.cpp", "llama_cpp")):
                yield Entry(engine, name, "ggml_meta", {"path": path, "package": package, **pair})


def peak_for(type_name, peaks):
    """The fastest arithmetic that weights of this type permit."""
    kinds = ["f32"] + ["bf16"] * (type_name != "F32") + ["int8"] * (type_name not in FLOAT_TYPES)
    return max(peaks.get(kind, 0) for kind in kinds)


def measure(files, arguments, cores, peaks, failures):
    """Yields the model's rows so far, after each turn."""
    lengths = {min(tokens, files.config.get("max_position_embeddings", tokens)) for tokens in arguments.tokens}
    shapes = [(batch, tokens) for batch in sorted(arguments.batch) for tokens in sorted(lengths)]
    inputs = [
        np.random.default_rng(shape).integers(3, min(32000, files.config["vocab_size"]), shape) for shape in shapes
    ]
    field = [(entry, []) for entry in entries(files, arguments)]
    for turn in range(arguments.rounds):
        for entry, outcomes in field:
            print(
                f"{files.name}, round {turn + 1}: {entry.engine} {entry.type} on {entry.cores} cores", file=sys.stderr
            )
            try:
                outcomes.append(
                    run_trial(entry.contender, entry.options, inputs, cores[: entry.cores], arguments.repeats)
                )
            except RuntimeError as error:
                failures.append(f"{files.name} {entry.type}: {error}")
            yield list(summarise(files, field, shapes, peaks))


def summarise(files, field, shapes, peaks):
    reference = next((found[0] for entry, found in field if found and entry[:2] == ("transformers", "F32")), None)
    for entry, outcomes in field:
        for index, (batch, tokens) in enumerate(shapes if outcomes else ()):
            samples = [seconds * 1e3 for outcome in outcomes for seconds in outcome.samples[index]]
            gflops, peak = files.flops(batch, tokens) / statistics.median(samples) / 1e6, peak_for(entry.type, peaks)
            expected = reference and reference.states[index]
            total, actors = max(outcome.peak_bytes[index] for outcome in outcomes)
            yield {
                "model": files.name,
                "batch": batch,
                "tokens": tokens,
                "engine": entry.engine,
                "type": entry.type,
                "layout": f"{entry.options.get('devices', 1)}x{entry.options['threads']}",
                "cores": entry.cores,
                "median_ms": statistics.median(samples),
                "samples_ms": samples,
                "share_of_peak": gflops / entry.cores / peak if peak else None,
                "error": reference
                and float(np.linalg.norm(outcomes[0].states[index] - expected) / np.linalg.norm(expected)),
                "peak_bytes": total,
                "actor_bytes": actors,
                "load_seconds": min(outcome.load_seconds for outcome in outcomes),
            }


def main():
    arguments = parse_arguments()
    cores = sorted(os.sched_getaffinity(0))[: arguments.cores]
    found = {"version": 1, "command": sys.argv[1:], "machine": machine.describe(cores), "rows": [], "failures": []}
    arguments.out.mkdir(parents=True, exist_ok=True)
    peaks = found["machine"]["core_peak_gflops"]
    for name in arguments.models:
        earlier = found["rows"]
        for rows in measure(ModelFiles(name, arguments.work), arguments, cores, peaks, found["failures"]):
            # Saved as it goes, so that an interrupted run keeps what it has measured.
            found["rows"] = earlier + rows
            report.add_ratios(found["rows"])
            (arguments.out / "results.json").write_text(json.dumps(found, indent=1))
            (arguments.out / "results.md").write_text(report.table(found))
    print(report.table(found))
    if found["rows"]:
        report.plot(found, arguments.out / "results.png")
    return bool(found["failures"])


if __name__ == "__main__":
    sys.exit(main())
