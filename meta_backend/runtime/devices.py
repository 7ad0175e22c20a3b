"""Device lists such as "2xcpu", "cuda:0,cpu" and "cpu@each". Importing this does not import Ray."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from meta_backend.backends.device_kind import DeviceKind
from meta_backend.backends.gpus import in_process_refusal
from meta_backend.backends.kinds import HOST_KIND, KINDS, kind_of
from meta_backend.errors import InputError

EACH = "each"
_ITEM = re.compile(r"(?:(\d+)\s*x\s*)?([a-z]+)(?::(\d+))?(?:\s*@\s*(\S+))?")


class DeviceSpec(NamedTuple):
    name: str
    """Such as cpu or cuda:0."""
    host: str | None = None

    @property
    def kind(self) -> DeviceKind:
        return kind_of(self.name)


def parse_device_specs(devices: str) -> list[DeviceSpec]:
    advice = 'write "auto", "all", or a list such as "2xcpu", "cuda:0,cpu", "cpu@each" or "2xcuda@10.0.0.7"'
    if not isinstance(devices, str):
        raise InputError(f"devices is {devices!r}; {advice}")
    if is_auto(devices):
        # On CPUs, one process with every core needs no collectives, and Ray's overhead only once.
        for each in KINDS.values():
            if gpus := each.usable_gpus():
                return [DeviceSpec(gpu.name) for gpu in gpus]
        return [DeviceSpec(HOST_KIND.name)]
    if is_all(devices):
        return [DeviceSpec(HOST_KIND.name, EACH)]  # until a cluster says which of its hosts have GPUs
    specs: list[DeviceSpec] = []
    for item in map(str.strip, devices.lower().split(",")):
        match = _ITEM.fullmatch(item)
        if not match or not 1 <= (count := int(match[1] or 1)) <= 4096:
            raise InputError(f"cannot read {item!r} in the device list {devices!r}; {advice}")
        kind, ordinal, host = KINDS.get(match[2]), match[3], match[4]
        if kind is None or (ordinal and not kind.is_accelerator):
            raise InputError(f"{item!r} is not a supported device: the kinds are {', '.join(KINDS)}; {advice}")
        specs += [DeviceSpec(kind.device_name(int(ordinal or index)), host) for index in range(count)]
    return specs


def is_auto(devices: str) -> bool:
    return devices.strip().lower() == "auto"


def is_all(devices: str) -> bool:
    """Whether it means every host of a cluster, each with its GPUs or else its CPU."""
    return devices.strip().lower() == "all"


def parse_devices(devices: str) -> list[str]:
    """One name for each device, where that is known without a cluster."""
    specs = parse_device_specs(devices)
    if any(spec.host == EACH for spec in specs):
        raise InputError(f"how many devices {devices!r} means depends on the cluster; give its address")
    return [spec.name for spec in specs]


def on_each(specs: Sequence[DeviceSpec], hosts: Sequence[str]) -> list[DeviceSpec]:
    """Those for each host come first, host by host."""
    repeated = [DeviceSpec(spec.name, host) for host in hosts for spec in specs if spec.host == EACH]
    return repeated + [spec for spec in specs if spec.host != EACH]


def inline_refusal(specs: Sequence[DeviceSpec]) -> str | None:
    """Why these devices cannot all be in this process, if they cannot."""
    if any(spec.host for spec in specs):
        return "a device names a host"
    return in_process_refusal(spec.name for spec in specs)


def check_threads(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 512):
        raise InputError(f"threads is {threads!r}; give a whole number from 1 to 512, or leave it out")
