"""Reads a description of hardware. It is apart from `hardware`, so that workers need not import pydantic."""

import itertools
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import pydantic
from pydantic_core import PydanticKnownError

from meta_backend.errors import InputError
from meta_backend.sharding.hardware import GIGABIT, Hardware, Kind, Link, joined
from meta_backend.sharding.policy.split_state import describe_invalid
from meta_backend.sharding.speeds import Pool, Speed, on_cores, usual_host_bandwidth

_Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
_Count = Annotated[int, pydantic.Field(ge=1, le=256)]
_Cores = Annotated[int, pydantic.Field(ge=1, le=4096)]


class _Device(pydantic.BaseModel, extra="forbid"):
    kind: str
    count: _Count = 1
    gflops: _Positive
    f32_gflops: _Positive | None = None
    memory: pydantic.ByteSize | None = None
    memory_gb_per_second: _Positive | None = None
    threads: _Cores = 1
    """How many cores a CPU device needs to reach its `gflops`."""
    actors: _Count = 1
    """How many devices of the mesh share each card."""

    @pydantic.field_validator("kind", mode="before")
    @classmethod
    def _is_known(cls, kind: object, info: pydantic.ValidationInfo) -> object:
        """The context of the validation has the kinds' names."""
        known = tuple(info.context or ())
        if kind not in known:
            *others, last = map(repr, known)
            raise PydanticKnownError("literal_error", {"expected": f"{', '.join(others)} or {last}"})
        return kind


class _Host(pydantic.BaseModel, extra="forbid"):
    count: _Count = 1
    cores: _Cores | None = None
    memory_gb_per_second: _Positive | None = None
    devices: list[_Device] = pydantic.Field(min_length=1)


class _Network(pydantic.BaseModel, extra="forbid"):
    gbit_per_second: _Positive = 1
    latency_ms: _Positive = 0.25


class _File(pydantic.BaseModel, extra="forbid"):
    version: Literal[1, 2]
    hosts: list[_Host] = pydantic.Field(min_length=1)
    network: _Network = _Network()


def read_hardware_file(path: str | os.PathLike[str], kinds: Mapping[str, Kind]) -> tuple[Hardware, list[int | None]]:
    """The hardware, and each device's memory. `kinds` has the kinds of device that the file may name."""
    try:
        file = _File.model_validate(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")), context=kinds)
    except pydantic.ValidationError as error:
        raise InputError(f"the hardware file {path} is invalid: {describe_invalid(error)}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the hardware file {path} as UTF-8 TOML: {error}") from None
    if file.version == 1 and (newer := _keys_of_version_2(file)):
        raise InputError(f"the hardware file {path} has {min(newer)!r}, which needs version = 2")

    names: list[str] = []
    device_kinds, hosts, speeds, pools = [], [], [], []
    memory: list[int | None] = []
    ordinals = {kind: itertools.count() for kind in kinds}
    for number, host in enumerate(each for each in file.hosts for _ in range(each.count)):
        cpus = {}
        for device in (each for each in host.devices for _ in range(each.count)):
            kind = kinds[device.kind]
            _check_sharing(path, device, kind)
            ranks = range(len(names), len(names) + device.actors)
            speed = _speed(device, kind)
            names += [kind.device_name(next(ordinals[device.kind]))] * device.actors
            device_kinds += [kind] * device.actors
            hosts += [number] * device.actors
            speeds += [speed] * device.actors
            memory += [device.memory and device.memory // device.actors] * device.actors
            if kind.is_accelerator:
                pools.append(Pool(ranks, speed))
            else:
                cpus[ranks[0]] = device
        if cpus:
            pools.append(_pool_of_cpus(host, cpus, speeds))

    # Headers take about a twentieth of the wire, and an all-reduce crosses it twice.
    between = Link(2e-3 * file.network.latency_ms, file.network.gbit_per_second * GIGABIT.bytes_per_second)
    return joined("described", names, device_kinds, hosts, speeds, pools, between), memory


def _keys_of_version_2(file: _File) -> set[str]:
    of_hosts = {key for host in file.hosts for key in host.model_fields_set}
    of_devices = {key for host in file.hosts for device in host.devices for key in device.model_fields_set}
    return (of_hosts & {"cores", "memory_gb_per_second"}) | (of_devices & {"threads", "actors"})


def _check_sharing(path: str | os.PathLike[str], device: _Device, kind: Kind) -> None:
    wrong, right = ("threads", "actors") if kind.is_accelerator else ("actors", "count and threads")
    if wrong in device.model_fields_set:
        raise InputError(f"the hardware file {path} gives {wrong} to a {device.kind} device, which takes {right}")


def _speed(device: _Device, kind: Kind) -> Speed:
    usual = kind.assumed_speed
    f32 = device.f32_gflops or device.gflops * usual.f32_flops / usual.flops
    bandwidth = (device.memory_gb_per_second or usual.bytes_per_second / 1e9 * device.threads) * 1e9
    return Speed(device.gflops * 1e9, f32 * 1e9, bandwidth, bandwidth)


def _pool_of_cpus(host: _Host, cpus: Mapping[int, _Device], speeds: Sequence[Speed]) -> Pool:
    """A host whose cores are not given has enough for its devices."""
    threads = sum(device.threads for device in cpus.values())
    cores = host.cores or threads
    of_devices = sum(device.memory_gb_per_second or 0 for device in cpus.values())
    gigabytes = host.memory_gb_per_second or max(of_devices, usual_host_bandwidth(cores) / 1e9)
    together = on_cores((speeds[rank] for rank in cpus), threads, cores)
    return Pool(list(cpus), together.with_bandwidth_within(gigabytes * 1e9), host.cores)
