"""What `meta-backend plan` finds, as the data of its JSON."""

import argparse
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from meta_backend.backends.autotune.probe import work_of
from meta_backend.backends.kinds import KINDS, kind_of
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import InputError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.ir.dtypes import Shape, TensorType
from meta_backend.ir.graph import Graph, Role
from meta_backend.runtime.devices import is_auto, parse_device_specs, parse_devices
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.sharding.cost import predict
from meta_backend.sharding.explain.plan_summary import disagreements
from meta_backend.sharding.hardware import Hardware, assumed, read_hardware_file
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.placement import Overlapping, Placement, Split
from meta_backend.sharding.planning import partition
from meta_backend.sharding.program import Plan, Program
from meta_backend.sharding.search.auto import Candidate
from meta_backend.sharding.search.capacity import Limit
from meta_backend.sharding.search.layout_choice import Resources, choose_layout
from meta_backend.tasks.codec_spec import CodecSpec
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.opening import open_model
from meta_backend.tasks.stages import Stages
from meta_backend.tasks.token_batch import check_length
from meta_backend.tasks.voice_spec import VoiceSpec

_MOST_PROMPTS = 4096


class _Work(NamedTuple):
    """`graph` has all the tensors, and `typical` is what gets timed. Audio models have no `tokens`."""

    graph: Graph
    typical: Graph
    types: Mapping[str, TensorType]
    input_names: Collection[str]
    plan: Callable[[Layout], Plan]
    tokens: int | None = None
    batch: int = 1


def _encoding(checkpoint: Checkpoint, arguments: argparse.Namespace) -> _Work:
    choices = {name: getattr(arguments, name) for name in ("component", "layers", "quantize")}
    spec = EncoderSpec(checkpoint, **choices)
    tokens = spec.typical_tokens if arguments.tokens is None else arguments.tokens
    check_length(tokens, "--tokens", spec.architecture.max_tokens)
    batch = arguments.batch or (spec.typical_batch if arguments.policy == "auto:throughput" else 1)
    graph, _ = spec.trace([tokens] * batch)
    return _Work(graph, graph, spec.types, spec.input_names, functools.partial(partition, graph), tokens, batch)


def _making_audio(spec: VoiceSpec | CodecSpec, arguments: argparse.Namespace, names: Sequence[str]) -> _Work:
    for name in ("layers", "quantize", "tokens", "batch"):
        if getattr(arguments, name) is not None:
            raise InputError(f"--{name} is for text encoders, but {arguments.model} is an audio model; leave it out")
    types = {name: weight.type for name, weight in spec.weights.items()}
    stages = Stages(described := spec.stages(names), types)
    return _Work(stages.graph, described["sound"].graph(types), types, spec.input_names, stages.plan)


def _setting(
    arguments: argparse.Namespace, work_for: Callable[[Sequence[str]], _Work]
) -> tuple[_Work, MeshConfig, Hardware, list[Limit]]:
    if arguments.measure or arguments.address:
        if arguments.hardware:
            raise InputError("--hardware describes devices instead of measuring them; leave out one or the other")
        from meta_backend.cli.mesh import start_mesh

        with start_mesh(arguments) as mesh:
            work = work_for(mesh.devices)
            return work, mesh._config, *mesh._profile(work_of(work.typical, work.types), KernelOptions())
    if arguments.hardware:
        if not is_auto(arguments.devices):
            raise InputError("--hardware lists the devices itself; leave out --devices")
        hardware, memory = read_hardware_file(arguments.hardware, KINDS)
    else:
        hosts = [spec.host for spec in parse_device_specs(arguments.devices)]
        host_numbers = [list(dict.fromkeys(hosts)).index(host) for host in hosts]
        names = parse_devices(arguments.devices)
        hardware = assumed(names, [kind_of(name) for name in names], host_numbers)
        memory = None
    config = MeshConfig.of(hardware.names, arguments.ratios, arguments.memory or memory, arguments.grid)
    return work_for(hardware.names), config, hardware, config.limits([0] * len(hardware.names))


def make_report(arguments: argparse.Namespace) -> tuple[dict[str, Any], Plan]:
    if arguments.batch is not None and not 1 <= arguments.batch <= _MOST_PROMPTS:
        raise InputError(f"--batch is {arguments.batch}; it must be from 1 to {_MOST_PROMPTS}")
    parse_device_specs(arguments.devices)  # refused before anything is downloaded
    found = open_model(arguments.model, arguments.component, headers_only=True)

    def work_for(names: Sequence[str]) -> _Work:
        return _encoding(found, arguments) if isinstance(found, Checkpoint) else _making_audio(found, arguments, names)

    work, config, hardware, limits = _setting(arguments, work_for)
    resources = Resources(hardware.hosts, limits, config.ratios, lambda: hardware, lambda: hardware.speeds)
    layout = Layout.of(arguments.policy, work.types, work.input_names, config.grid)
    layout, candidates, winner = choose_layout(layout, work.typical, resources, work.plan)
    if winner is None:
        winner = Candidate(layout.preset or "the policy", predict(partition(work.typical, layout), hardware))
        candidates = [winner]
    plan, graph = work.plan(layout), work.graph

    tensors = []
    for name, value in (graph.inputs | {value.name: value for value in graph.weights.values()}).items():
        first, *others = (_described(each.placements[name], value.shape) for each, _ in plan.along_axes(0))
        entry = {"name": name, "type": work.types.get(name, value).dtype.name, "shape": value.shape, **first}
        tensors.append(entry | {"further_axes": others} if others else entry)
    given = arguments.policy if isinstance(arguments.policy, str) else ",".join(arguments.policy)
    report = {
        "version": 1,
        "model": arguments.model,
        "policy": layout.preset or given,
        "grid": plan.grid,
        "warnings": [] if layout.preset else disagreements(plan),
        "reason": layout.reason or None,
        "tokens": work.tokens,
        "batch": work.batch,
        "weight_bytes": sum(value.nbytes for value in graph.weights.values()),
        "tensors": tensors,
        "devices": [
            {"rank": rank, "name": name, "host": hardware.hosts[rank], "weight_bytes": weights}
            | {"activation_bytes": program.peak_activation_bytes(), "on_cpu": _left_to_the_cpu(name, program)}
            for rank, (name, weights, program) in enumerate(
                zip(hardware.names, plan.weight_bytes(), plan.programs, strict=True)
            )
        ],
        "collectives": [
            {"kind": step.kind, "after": step.label, "bytes": step.whole.nbytes, "group": step.group}
            for step in plan.collectives
        ],
        "prediction": {
            "hardware": hardware.source,
            "gflops": [speed.flops / 1e9 for speed in hardware.speeds],
            "links": [{"hosts": pair, **link._asdict()} for pair, link in hardware.links.items() if len(set(pair)) > 1],
            "candidates": [{"name": each.name, "chosen": each is winner} | _times(each) for each in candidates],
        },
    }
    return report, plan


def _times(candidate: Candidate) -> dict[str, Any]:
    if not candidate.prediction:
        return {"problem": candidate.problem}
    return {key: getattr(candidate.prediction, key) for key in ("seconds", "period", "compute", "transfer")}


def _described(placement: Placement, shape: Shape) -> dict[str, Any]:
    if not isinstance(placement, Split | Overlapping):
        return {"placement": "mirrored"}
    if isinstance(placement, Overlapping) and set(placement.sizes()) <= {0, shape[0]}:
        return {"placement": "whole", "devices": tuple(at for at, size in enumerate(placement.sizes()) if size)}
    return {"placement": type(placement).__name__.lower(), "dim": placement.dim, "sizes": placement.sizes()}


def _left_to_the_cpu(name: str, program: Program) -> list[str]:
    """The weights whose op the device is known to lack."""
    kind = kind_of(name)
    return [
        weight
        for (weight, role), part in program.weights.items()
        if part.nbytes
        and role is not Role.DENSE
        and kind.leaves_to_host(name, TensorType(part.shape, part.dtype), role)
    ]
