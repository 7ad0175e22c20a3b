"""meta-backend plan"""

import argparse
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from meta_backend.cli.display import fold, layer_pattern, print_table, size
from meta_backend.cluster.allowance import Allowance
from meta_backend.cluster.devices import parse_devices
from meta_backend.device.backend import ggml_supports
from meta_backend.errors import InputError
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.graph.dtypes import TensorType, has_decoder
from meta_backend.graph.ir import Graph, Role
from meta_backend.native.gpus import usable_gpus
from meta_backend.sharding.capacity import fit
from meta_backend.sharding.placement import Overlapping, Split
from meta_backend.sharding.policy import Sharding
from meta_backend.sharding.program import Plan, Program
from meta_backend.tasks.codec_recipe import CodecRecipe
from meta_backend.tasks.opening import open_model
from meta_backend.tasks.recipe import EncoderRecipe
from meta_backend.tasks.stages import Stages
from meta_backend.tasks.token_batch import check_length
from meta_backend.tasks.voice_recipe import VoiceRecipe

_MOST_PROMPTS = 4096


def run(arguments: argparse.Namespace) -> None:
    report = _report(arguments)
    if arguments.json:
        print(json.dumps(report, indent=1))
    else:
        _print(report)


class _Work(NamedTuple):
    """What is to be planned. Audio models have no `tokens`."""

    graph: Graph
    types: Mapping[str, TensorType]
    sharding: Sharding
    plan_for: Callable[[Sequence[float]], Plan]
    tokens: int | None = None


def _encoding(checkpoint: Checkpoint, arguments: argparse.Namespace, devices: int) -> _Work:
    choices = {name: getattr(arguments, name) for name in ("component", "layers", "quantize")}
    recipe = EncoderRecipe(checkpoint, **choices)
    tokens = recipe.typical_tokens if arguments.tokens is None else arguments.tokens
    check_length(tokens, "--tokens", recipe.architecture.max_tokens)
    sharding = recipe.sharding(arguments.policy, devices)
    graph, _ = recipe.trace([tokens] * arguments.batch)
    return _Work(graph, recipe.types, sharding, functools.partial(sharding.try_plan, graph), tokens)


def _making_audio(recipe: VoiceRecipe | CodecRecipe, arguments: argparse.Namespace, devices: Sequence[str]) -> _Work:
    for name, default in {"layers": None, "quantize": None, "tokens": None, "batch": 1}.items():
        if getattr(arguments, name) != default:
            raise InputError(f"--{name} is for text encoders, but {arguments.model} is an audio model; leave it out")
    types = {name: weight.type for name, weight in recipe.weights.items()}
    sharding = Sharding(arguments.policy, types, recipe.input_names, len(devices))
    stages = Stages(recipe.stages(devices), types)
    return _Work(stages.graph, types, sharding, functools.partial(stages.try_plan, sharding))


def _report(arguments: argparse.Namespace) -> dict[str, Any]:
    names = parse_devices(arguments.devices)
    if not 1 <= arguments.batch <= _MOST_PROMPTS:
        raise InputError(f"--batch is {arguments.batch}; it must be from 1 to {_MOST_PROMPTS}")
    found = open_model(arguments.model, arguments.component, headers_only=True)
    graph, types, sharding, plan_for, tokens = (
        _encoding(found, arguments, len(names))
        if isinstance(found, Checkpoint)
        else _making_audio(found, arguments, names)
    )
    allowance = Allowance.of(names, arguments.ratios, arguments.memory)
    ratios, limits = allowance.ratios or sharding.ratios, allowance.limits([0] * len(names))
    if limits:
        ratios = fit(plan_for, ratios, limits, adjustable=not allowance.ratios)
    plan = plan_for(ratios)

    tensors = []
    for name, value in (graph.inputs | {value.name: value for value in graph.weights.values()}).items():
        placement, stored = plan.placements[name], types.get(name, value)
        entry: dict[str, Any] = {"name": name, "type": stored.dtype.name, "shape": value.shape, "placement": "mirrored"}
        if isinstance(placement, Split):
            entry |= {"placement": "split", "dim": placement.dim, "sizes": placement.sizes()}
        elif isinstance(placement, Overlapping):
            entry |= {"placement": "overlapping", "dim": 0, "sizes": tuple(b - a for a, b in placement.spans)}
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
    work = f"{report['batch']} x {report['tokens']} tokens" if report["tokens"] else "one window of each stage"
    print(f"{report['model']} on {len(report['devices'])} devices, {work}")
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
            placement = f"{same[0]['placement']} dim {dim}: {_runs(same[0]['sizes'])}"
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
