"""What `meta-backend plan` finds, as the data of its JSON."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from meta_backend.backends.autotune.probe import work_of
from meta_backend.backends.kinds import KINDS, are_batch_invariant, kind_of
from meta_backend.backends.matmul_kernels import USUALLY_ROUNDED, KernelOptions
from meta_backend.errors import InputError
from meta_backend.ir.dtypes import Shape, TensorType
from meta_backend.ir.graph import Graph, Role
from meta_backend.runtime.cores import allowed_cores, usable_cores
from meta_backend.runtime.devices import check_threads, is_auto, parse_device_specs, parse_devices
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.runtime.mesh_profile import MeshProfile
from meta_backend.sharding.cost import predict
from meta_backend.sharding.demand import ONE_CALL, Demand
from meta_backend.sharding.explain.plan_summary import disagreements
from meta_backend.sharding.footprint import Footprint, footprints_of
from meta_backend.sharding.hardware import Hardware, assumed
from meta_backend.sharding.hardware_file import read_hardware_file
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.placement import Overlapping, Placement, Split
from meta_backend.sharding.planning import partition
from meta_backend.sharding.program import Plan, Program
from meta_backend.sharding.search.auto import Candidate
from meta_backend.sharding.search.capacity import can_stream, fitted
from meta_backend.sharding.search.layout_choice import Resources, choose_layout
from meta_backend.sharding.speeds import Pool
from meta_backend.tasks.model_spec import SpecOptions, Workload
from meta_backend.tasks.registry import open_model

_MOST_PROMPTS = 4096


class Plannable(Protocol):
    """A model's spec, or a part of a pipeline."""

    @property
    def types(self) -> Mapping[str, TensorType]: ...

    @property
    def input_names(self) -> Collection[str]: ...


class Devices(NamedTuple):
    """Those that the flags describe, or that were started to be measured."""

    config: MeshConfig
    profile_for: Callable[[Graph, Mapping[str, TensorType]], MeshProfile]
    """Gives their memory, and their speed and rounding for a graph with these weights."""


@contextlib.contextmanager
def devices_for(arguments: argparse.Namespace) -> Iterator[Devices]:
    if arguments.measure or arguments.address:
        if arguments.hardware:
            raise InputError("--hardware describes devices instead of measuring them; leave out one or the other")
        from meta_backend.cli.mesh import start_mesh

        with start_mesh(arguments) as mesh:
            yield Devices(mesh._config, lambda graph, types: mesh._profile(work_of(graph, types), KernelOptions()))
        return
    if arguments.hardware:
        if not is_auto(arguments.devices):
            raise InputError("--hardware lists the devices itself; leave out --devices")
        hardware, memory = read_hardware_file(arguments.hardware, KINDS)
    else:
        hosts = [spec.host for spec in parse_device_specs(arguments.devices)]
        host_numbers = [list(dict.fromkeys(hosts)).index(host) for host in hosts]
        names = parse_devices(arguments.devices)
        check_threads(arguments.threads)
        kinds, cores = [kind_of(name) for name in names], usable_cores(allowed_cores())
        hardware = assumed(names, kinds, host_numbers, cores, arguments.threads)
        memory = None
    config = MeshConfig.of(hardware.names, arguments.ratios, arguments.memory or memory, arguments.grid)
    profile = MeshProfile(hardware, config.limits([0] * len(hardware.names)), USUALLY_ROUNDED)
    yield Devices(config, lambda graph, types: profile)


def make_report(arguments: argparse.Namespace) -> tuple[dict[str, Any], Plan]:
    if arguments.batch is not None and not 1 <= arguments.batch <= _MOST_PROMPTS:
        raise InputError(f"--batch is {arguments.batch}; it must be from 1 to {_MOST_PROMPTS}")
    options = SpecOptions(arguments.component, layers=arguments.layers, quantize=arguments.quantize)
    spec = open_model(arguments.model, options, headers_only=True)
    flags = {name: getattr(arguments, name) for name in ("layers", "quantize", "tokens", "batch")}
    spec.check_options(arguments.model, flags, "--{}")

    with devices_for(arguments) as (config, profile_for):
        work = spec.workload(config.names, arguments.tokens, arguments.batch, arguments.policy == "auto:throughput")
        profile = profile_for(work.typical, spec.types)
    report, plan = model_report(spec, work, arguments.policy, config, profile)
    return {"version": 1, "model": arguments.model, **report}, plan


def model_report(
    model: Plannable, work: Workload, policy: Any, config: MeshConfig, profile: MeshProfile,
    demand: Demand = ONE_CALL,
) -> tuple[dict[str, Any], Plan]:  # fmt: skip
    """Raises DeviceError if the model does not fit. Of several replicas, the tensors are those of the first."""
    hardware, limits, rounded_types = profile
    resources = Resources(hardware.hosts, limits, config.ratios, lambda: hardware, lambda: hardware.concurrent_speeds)
    layout = Layout.of(policy, model.types, model.input_names, config.grid)
    is_invariant = are_batch_invariant(hardware.names, hardware.hosts)
    layout = dataclasses.replace(layout, rounded_types=rounded_types, is_batch_invariant=is_invariant, demand=demand)
    layout, candidates, winner, laggards, other_replicas = choose_layout(layout, work.typical, resources, work.plan)
    plan, graph = work.plan(layout), work.graph
    kinds, replicas = [kind_of(name) for name in hardware.names], [layout, *other_replicas]
    footprints, programs = footprints_of(plan, kinds), list(plan.programs)
    for other in other_replicas:
        own = work.plan(other)
        for rank in other.working_ranks:
            footprints[rank], programs[rank] = footprints_of(own, kinds)[rank], own.programs[rank]
    if can_stream(limits):
        footprints = fitted(footprints, limits)
    if winner is None:
        prediction = predict(partition(work.typical, layout), hardware, [each.streamed_bytes for each in footprints])
        winner = Candidate(layout.preset or "the policy", prediction)
        candidates = [winner]
    predictions = [each for each in (winner.prediction, *(other.predicted for other in other_replicas)) if each]
    useful = demand.with_useful_callers(predictions)

    tensors = []
    for name, value in (graph.inputs | {value.name: value for value in graph.weights.values()}).items():
        first, *others = (_described(each.placements[name], value.shape) for each, _ in plan.along_axes(0))
        entry = {"name": name, "type": model.types.get(name, value).dtype.name, "shape": value.shape, **first}
        tensors.append(entry | {"further_axes": others} if others else entry)
    given = policy if isinstance(policy, str) else ",".join(policy)
    report = {
        "policy": layout.preset or given,
        "grid": plan.grid,
        "warnings": [] if layout.preset else disagreements(plan),
        "reason": layout.reason or None,
        "laggards": [{"devices": each.ranks, "hold_weights": each.hold_weights, "why": each.why} for each in laggards],
        "replicas": [{"devices": each.working_ranks, "policy": each.preset or given} for each in replicas],
        "tokens": work.tokens,
        "batch": work.batch,
        "weight_bytes": sum(value.nbytes for value in graph.weights.values()),
        "tensors": tensors,
        "devices": [
            {"rank": rank, "name": name, "host": hardware.hosts[rank]}
            | _memory(footprints[rank])
            | {"on_cpu": _left_to_the_cpu(name, programs[rank])}
            for rank, name in enumerate(hardware.names)
        ],
        "collectives": [
            {"kind": step.kind, "after": step.label, "bytes": step.whole.nbytes, "group": step.group}
            for step in plan.collectives
        ],
        "prediction": {
            "hardware": hardware.source,
            "callers": useful.callers,
            "round_seconds": useful.seconds(predictions),
            "gflops": _stated_gflops(hardware),
            "pools": list(map(_pool, hardware.pools)),
            "links": [{"hosts": pair, **link._asdict()} for pair, link in hardware.links.items() if len(set(pair)) > 1],
            "candidates": [{"name": each.name, "chosen": each is winner} | _times(each) for each in candidates],
        },
    }
    return report, plan


def _stated_gflops(hardware: Hardware) -> list[float]:
    """Each device's own figure, whatever it shares. What is assumed of a CPU is the speed of one core."""
    if hardware.source == "assumed":
        return [kind_of(name).assumed_speed.flops / 1e9 for name in hardware.names]
    return [speed.flops / 1e9 for speed in hardware.speeds]


def _pool(pool: Pool) -> dict[str, Any]:
    return {
        "devices": list(pool.ranks),
        "cores": pool.cores,
        "gflops": pool.speed.flops / 1e9,
        "bytes_per_second": pool.speed.weight_bytes_per_second,
    }


def _memory(footprint: Footprint) -> dict[str, Any]:
    return {
        "weight_bytes": footprint.bytes_of(footprint.weights),
        "activation_bytes": footprint.activation_bytes,
        "scratch_bytes": footprint.scratch_bytes,
        "streamed_bytes": footprint.streamed_bytes,
        "streamed": [key[0] for key in footprint.streamable if key in footprint.streamed],
    }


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
