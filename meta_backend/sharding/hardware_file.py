"""Reads a description of hardware. It is apart from `hardware`, so that workers need not import pydantic."""

import itertools
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import pydantic
from pydantic_core import PydanticKnownError

from meta_backend.errors import InputError
from meta_backend.sharding.hardware import GIGABIT, Hardware, Kind, Link, Speed, joined
from meta_backend.sharding.policy.split_state import describe_invalid

_Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
_Count = Annotated[int, pydantic.Field(ge=1, le=256)]


class _Device(pydantic.BaseModel, extra="forbid"):
    kind: str
    count: _Count = 1
    gflops: _Positive
    f32_gflops: _Positive | None = None
    memory: pydantic.ByteSize | None = None
    memory_gb_per_second: _Positive | None = None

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
    devices: list[_Device] = pydantic.Field(min_length=1)


class _Network(pydantic.BaseModel, extra="forbid"):
    gbit_per_second: _Positive = 1
    latency_ms: _Positive = 0.25


class _File(pydantic.BaseModel, extra="forbid"):
    version: Literal[1]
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
    each_host = (host for host in file.hosts for _ in range(host.count))
    found = [(at, d) for at, host in enumerate(each_host) for d in host.devices for _ in range(d.count)]

    def speed(device: _Device) -> Speed:
        usual = kinds[device.kind].assumed_speed
        f32 = device.f32_gflops or device.gflops * usual.f32_flops / usual.flops
        bandwidth = (device.memory_gb_per_second or usual.bytes_per_second / 1e9) * 1e9
        return Speed(device.gflops * 1e9, f32 * 1e9, bandwidth, bandwidth)

    # Headers take about a twentieth of the wire, and an all-reduce crosses it twice.
    between = Link(2e-3 * file.network.latency_ms, file.network.gbit_per_second * GIGABIT.bytes_per_second)
    hosts, devices = [at for at, _ in found], [device for _, device in found]
    ordinals = {kind: itertools.count() for kind in kinds}
    names = [kinds[device.kind].device_name(next(ordinals[device.kind])) for device in devices]
    device_kinds = [kinds[device.kind] for device in devices]
    hardware = joined("described", names, device_kinds, hosts, list(map(speed, devices)), between)
    return hardware, [device.memory for device in devices]
