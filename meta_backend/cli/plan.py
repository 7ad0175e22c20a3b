"""meta-backend plan"""

import argparse
import itertools
import json
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meta_backend.cli.display import duration, print_table, size
from meta_backend.cli.pipeline import means_pipeline
from meta_backend.cli.pipeline_report import pipeline_report
from meta_backend.cli.plan_report import make_report
from meta_backend.errors import DeviceError
from meta_backend.io.outputs.output_file import check_writable, write_atomically
from meta_backend.runtime.devices import parse_device_specs
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.sharding.explain.names import devices_called, folded, pattern
from meta_backend.sharding.search.laggards import Laggards

_SOURCES = {
    "measured": "from the devices and links as measured just now",
    "assumed": "for assumed hardware; --measure times yours",
    "described": "for the hardware described; nothing was measured",
}


def run(arguments: argparse.Namespace) -> None:
    if arguments.svg:
        check_writable(Path(arguments.svg), (".svg",))
    parse_device_specs(arguments.devices)  # refused before anything is downloaded
    is_pipeline = means_pipeline(arguments, arguments.model)
    report, plan = pipeline_report(arguments) if is_pipeline else make_report(arguments)
    for warning in report["warnings"]:
        warnings.warn(warning, stacklevel=1)
    if arguments.svg and plan:
        drawn = report["parts"][report["denoiser"]] if is_pipeline else report
        names = [device["name"] for device in drawn["devices"]]
        picture = Explanation(plan, names, drawn["policy"], drawn["reason"] or "").svg()
        write_atomically(Path(arguments.svg), lambda path: path.write_text(picture, "utf-8"))
    if arguments.json:
        print(json.dumps(report, indent=1))
    elif is_pipeline:
        _print_pipeline(report)
    else:
        _print(report)
        _print_prediction(report["prediction"])
    if is_pipeline and report["fits"] is False:
        problems = (f"{name}: {part['problem']}" for name, part in report["parts"].items() if "problem" in part)
        raise DeviceError(next(problems))


def _print_pipeline(report: dict[str, Any]) -> None:
    frames = f", {report['frames']} frames" if report["frames"] else ""
    work = f"{report['width']}x{report['height']}{frames}, {report['steps']} steps"
    print(f"{report['model']} ({report['pipeline']}) on {len(report['devices'])} devices, {work}\n")
    rows = []
    for name, part in report["parts"].items():
        if "problem" in part:
            rows.append((name, size(part["weight_bytes"]), "", "", "", part["calls"], "no"))
            continue
        needs = " + ".join(size(_device_bytes(each)) for each in part["devices"])
        fits = "yes" if report["memory_is_known"] else "?"
        if streamed := sum(each["streamed_bytes"] for each in part["devices"]):
            fits = f"with {size(streamed)} streamed from host memory"
        if part["bands"] > 1:
            fits = f"in {part['bands']} bands of rows, which is slower"
        policy = f"{len(part['replicas'])} replicas" if part["replicas"][1:] else part["policy"]
        rows.append((name, size(part["weight_bytes"]), policy, needs, duration(part["seconds"]), part["calls"], fits))
    print_table(("part", ">weights", "policy", "memory by device", ">one call", ">calls", "fits"), rows)
    for name, part in report["parts"].items():
        for each in part.get("laggards", ()):
            print(f"For the {name}, {Laggards(each['devices'], each['hold_weights'], each['why'])}.")
    if report["fits"] is False:
        return

    if report["take_turns"] is None:
        print("The devices' memory is not known; give --memory or --measure to see whether the parts fit.")
    elif report["take_turns"]:
        print("The parts take turns in memory, so each picture loads their weights again.")
    else:
        print("All the parts fit in memory together.")
    denoiser = report["parts"][report["denoiser"]]
    if denoiser["replicas"][1:]:
        print(f"The {report['denoiser']} is held more than once: {denoiser['reason']}.")
    if report["pictures_in_flight"] > 1:
        print(f"{report['pictures_in_flight']} pictures are in flight at once, and these times are for each.")
    step, picture = duration(report["step_seconds"]), duration(report["picture_seconds"])
    print(f"A step takes {step}, and a picture {picture} once the weights are loaded.")
    print(f"\nFor one call of the {report['denoiser']}:", end="")
    _print_prediction(denoiser["prediction"])


def _device_bytes(device: dict[str, Any]) -> int:
    resident = device["weight_bytes"] - device["streamed_bytes"]
    return resident + device["activation_bytes"] + device["scratch_bytes"]


def _print_prediction(prediction: dict[str, Any]) -> None:
    print(f"\nPredicted times in ms, {_SOURCES[prediction['hardware']]}:")
    if prediction["hardware"] != "assumed":
        print(f"GFLOPS by device: {', '.join(f'{speed:,.0f}' for speed in prediction['gflops'])}")
        for link in prediction["links"]:
            (a, b), milliseconds = link["hosts"], link["seconds"] * 1e3
            print(
                f"hosts {a} and {b}: {size(link['bytes_per_second'])}/s, {milliseconds:.2f} ms for a small all-reduce"
            )
    for pool in prediction["pools"]:
        _print_pool(pool)
    rows = []
    for each in prediction["candidates"]:
        times = [
            f"{each[key] * 1e3:,.1f}" if key in each else "" for key in ("seconds", "period", "compute", "transfer")
        ]
        rows.append((each["name"], *times, each.get("problem", "chosen" * each["chosen"]).partition(". Free")[0]))
    print()
    print_table(("candidate", ">one call", ">call after call", ">compute", ">transfers", ""), rows)


def _print_pool(pool: dict[str, Any]) -> None:
    devices, cores = devices_called(pool["devices"]), pool["cores"]
    rates = f"{pool['gflops']:,.0f} GFLOPS and {size(pool['bytes_per_second'])}/s of memory bandwidth"
    where = f", on {cores} core{'s' * (cores > 1)}" if cores else ""
    if len(pool["devices"]) > 1:
        print(f"{devices} share {rates}{where}")
    elif cores:
        print(f"{devices} has {rates}{where}")


def _runs(sizes: Sequence[int]) -> str:
    runs = [(share, len(list(equal))) for share, equal in itertools.groupby(sizes)]
    return " + ".join(f"{count} x {share}" if count > 1 else str(share) for share, count in runs)


def _print_devices(report: dict[str, Any]) -> None:
    devices = report["devices"]
    columns = {">activations": "activation_bytes"}
    if any(d["scratch_bytes"] for d in devices):
        columns[">buffers"] = "scratch_bytes"
    rows = [
        (
            f"{d['rank']} ({d['name']})",
            size(d["weight_bytes"]),
            f"{d['weight_bytes'] / report['weight_bytes']:.1%}",
            *(size(d[key]) for key in columns.values()),
        )
        for d in devices
    ]
    print_table(("device", ">weights", ">share", *columns), rows)

    for d in devices:
        label = f"device {d['rank']} ({d['name']})"
        if d["streamed"]:
            streamed = size(d["streamed_bytes"])
            print(f"{label} streams {streamed} of its weights from host memory, and needs {size(_device_bytes(d))}\n")
        if d["on_cpu"]:
            weights = ", ".join(dict.fromkeys(map(pattern, d["on_cpu"])))
            print(f"{label} lacks the ops for {weights}: they run on the CPU\n")


def _print(report: dict[str, Any]) -> None:
    why = f" (auto: {report['reason']})" if report["reason"] else ""
    work = f"{report['batch']} x {report['tokens']} tokens" if report["tokens"] else "one window of each stage"
    print(f"{report['model']} on {len(report['devices'])} devices, {work}")
    print(f"policy: {report['policy']}{why}\n")

    # Spare heads and blocks go to a different device in each layer, so fold by the set of sizes.
    tensors = defaultdict(list)
    for t in report["tensors"]:
        shares = _runs(sorted(t.get("sizes", ()), reverse=True))
        tensors[pattern(t["name"]), t["type"], t["shape"], t.get("dim"), shares, t.get("devices")].append(t)
    rows = []
    for (_, dtype, shape, dim, shares, holders), same in tensors.items():
        if holders is not None:
            placement = f"whole on {', '.join(map(str, holders)) or 'no device'}"
        elif dim is None:
            placement = "mirrored"
        elif len({t["sizes"] for t in same}) == 1:
            placement = f"{same[0]['placement']} dim {dim}: {_runs(same[0]['sizes'])}"
        else:
            placement = f"split dim {dim}: {shares}, in turn"
        for axis in same[0].get("further_axes", ()):
            placement += (
                f"; then split dim {axis['dim']}: {_runs(axis['sizes'])}" if "dim" in axis else "; then mirrored"
            )
        rows.append((folded([t["name"] for t in same]), dtype, " x ".join(map(str, shape)), placement))
    print_table(("tensor", "type", "shape", "placement"), rows)

    _print_devices(report)

    steps = defaultdict(list)
    for step in report["collectives"]:
        steps[step["kind"], pattern(step["after"]), step["bytes"]].append(step["after"])
    if steps:
        rows = [(kind, folded(after), str(len(after)), size(nbytes)) for (kind, _, nbytes), after in steps.items()]
        print_table(("collective", "after", ">count", ">each"), rows)
    print(f"{len(report['collectives'])} collectives, {size(sum(s['bytes'] for s in report['collectives']))} a call")
