"""meta-backend plan"""

import argparse
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from meta_backend.cli.display import fold, layer_pattern, print_table, size
from meta_backend.cluster.allowance import Allowance
from meta_backend.cluster.devices import parse_devices
from meta_backend.device.backend import ggml_supports
from meta_backend.errors import InputError
from meta_backend.graph.dtypes import TensorType, has_decoder
from meta_backend.graph.ir import Role
from meta_backend.native.gpus import usable_gpus
from meta_backend.sharding.capacity import fit
from meta_backend.sharding.placement import Split
from meta_backend.sharding.program import Program
from meta_backend.tasks.recipe import EncoderRecipe
from meta_backend.tasks.token_batch import check_length

_MOST_PROMPTS = 4096


def run(arguments: argparse.Namespace) -> None:
    report = _report(arguments)
    if arguments.json:
        print(json.dumps(report, indent=1))
    else:
        _print(report)


def _report(arguments: argparse.Namespace) -> dict[str, Any]:
    names = parse_devices(arguments.devices)
    if not 1 <= arguments.batch <= _MOST_PROMPTS:
        raise InputError(f"--batch is {arguments.batch}; it must be from 1 to {_MOST_PROMPTS}")
    choices = {name: getattr(arguments, name) for name in ("component", "layers", "quantize")}
    recipe = EncoderRecipe(arguments.model, headers_only=True, **choices)
    tokens = recipe.typical_tokens if arguments.tokens is None else arguments.tokens
    check_length(tokens, "--tokens", recipe.architecture.max_tokens)
    sharding = recipe.sharding(arguments.policy, len(names))
    graph, _ = recipe.trace([tokens] * arguments.batch)
    allowance = Allowance.of(names, arguments.ratios, arguments.memory)
    ratios, limits = allowance.ratios or sharding.ratios, allowance.limits([0] * len(names))
    if limits:
        ratios = fit(functools.partial(sharding.try_plan, graph), ratios, limits, adjustable=not allowance.ratios)
    plan = sharding.try_plan(graph, ratios)

    tensors = []
    for value in {value.name: value for value in (*graph.inputs.values(), *graph.weights.values())}.values():
        placement, stored = plan.placements[value.name], recipe.types.get(value.name, value)
        entry: dict[str, Any] = {
            "name": value.name,
            "type": stored.dtype.name,
            "shape": value.shape,
            "placement": "mirrored",
        }
        if isinstance(placement, Split):
            entry |= {"placement": "split", "dim": placement.dim, "sizes": placement.sizes()}
        tensors.append(entry)
    return {
        "version": 1,
        "model": arguments.model,
        "policy": sharding.preset or arguments.policy,
        "reason": sharding.reason or None,
        "tokens": tokens,
        "batch": arguments.batch,
        "weight_bytes": sum(value.nbytes for value in graph.weights.values()),
        "tensors": tensors,
        "devices": [
            {"rank": rank, "name": name, "weight_bytes": weights, "activation_bytes": program.peak_activation_bytes()}
            | {"on_cpu": _left_to_the_cpu(name, program)}
            for rank, (name, weights, program) in enumerate(zip(names, plan.weight_bytes(), plan.programs, strict=True))
        ],
        "collectives": [
            {"kind": step.kind, "after": step.label, "bytes": step.whole.nbytes, "group": step.group}
            for step in plan.collectives
        ],
    }


def _left_to_the_cpu(name: str, program: Program) -> list[str]:
    """The weights whose op a GPU lacks. Only for CUDA is that known without having the GPU."""
    held = [
        (weight, role, part)
        for (weight, role), part in program.weights.items()
        if part.nbytes and role is not Role.DENSE
    ]
    if name.startswith("cuda"):
        return [weight for weight, role, part in held if role is Role.TABLE and not has_decoder(part.dtype)]
    gpu = None if name == "cpu" else next((g for g in usable_gpus() if g.name == name), None)
    return [
        w for w, role, part in held if gpu and not ggml_supports(gpu.handle, TensorType(part.shape, part.dtype), role)
    ]


def _runs(sizes: Sequence[int]) -> str:
    runs = [(share, len(list(equal))) for share, equal in itertools.groupby(sizes)]
    return " + ".join(f"{count} x {share}" if count > 1 else str(share) for share, count in runs)


def _print(report: dict[str, Any]) -> None:
    why = f" (auto: {report['reason']})" if report["reason"] else ""
    print(f"{report['model']} on {len(report['devices'])} devices, {report['batch']} x {report['tokens']} tokens")
    print(f"policy: {report['policy']}{why}\n")

    # Spare heads and blocks go to a different device in each layer, so fold by the set of sizes.
    tensors = defaultdict(list)
    for t in report["tensors"]:
        shares = _runs(sorted(t.get("sizes", ()), reverse=True))
        tensors[layer_pattern(t["name"]), t["type"], t["shape"], t.get("dim"), shares].append(t)
    rows = []
    for (_, dtype, shape, dim, shares), same in tensors.items():
        if dim is None:
            placement = "mirrored"
        elif len({t["sizes"] for t in same}) == 1:
            placement = f"split dim {dim}: {_runs(same[0]['sizes'])}"
        else:
            placement = f"split dim {dim}: {shares}, in turn"
        rows.append((fold([t["name"] for t in same]), dtype, " x ".join(map(str, shape)), placement))
    print_table(("tensor", "type", "shape", "placement"), rows)

    print_table(
        ("device", ">weights", ">share", ">activations"),
        (
            (
                f"{d['rank']} ({d['name']})",
                size(d["weight_bytes"]),
                f"{d['weight_bytes'] / report['weight_bytes']:.1%}",
                size(d["activation_bytes"]),
            )
            for d in report["devices"]
        ),
    )

    for d in report["devices"]:
        if d["on_cpu"]:
            weights = ", ".join(dict.fromkeys(map(layer_pattern, d["on_cpu"])))
            print(f"device {d['rank']} ({d['name']}) lacks the ops for {weights}: they run on the CPU\n")

    steps = defaultdict(list)
    for step in report["collectives"]:
        steps[step["kind"], layer_pattern(step["after"]), step["bytes"]].append(step["after"])
    if steps:
        rows = [(kind, fold(after), str(len(after)), size(nbytes)) for (kind, _, nbytes), after in steps.items()]
        print_table(("collective", "after", ">count", ">each"), rows)
    print(f"{len(report['collectives'])} collectives, {size(sum(s['bytes'] for s in report['collectives']))} a call")
