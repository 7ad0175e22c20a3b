"""Device lists such as "2xcpu", "cuda:0,cpu" and "cpu@each". Importing this does not import Ray."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from meta_backend.backends.gpus import KINDS, usable_gpus
from meta_backend.errors import InputError

EACH = "each"
_ITEM = re.compile(r"(?:(\d+)\s*x\s*)?([a-z]+)(?::(\d+))?(?:\s*@\s*(\S+))?")


class Wish(NamedTuple):
    name: str
    """Such as cpu or cuda:0."""
    host: str | None = None


def parse_wishes(spec: str) -> list[Wish]:
    advice = 'write "auto", or a list such as "2xcpu", "cuda:0,cpu", "cpu@each" or "2xcuda@10.0.0.7"'
    if not isinstance(spec, str):
        raise InputError(f"devices is {spec!r}; {advice}")
    if is_auto(spec):
        # On CPUs, one process with every core needs no collectives, and Ray's overhead only once.
        return next(filter(None, ([Wish(gpu.name) for gpu in usable_gpus(kind)] for kind in KINDS)), [Wish("cpu")])
    wishes: list[Wish] = []
    for item in map(str.strip, spec.lower().split(",")):
        match = _ITEM.fullmatch(item)
        if not match or not 1 <= (count := int(match[1] or 1)) <= 4096:
            raise InputError(f"cannot read {item!r} in the device list {spec!r}; {advice}")
        if match[2] in KINDS:
            wishes += [Wish(f"{match[2]}:{int(match[3] or ordinal)}", match[4]) for ordinal in range(count)]
        elif match[2] == "cpu" and not match[3]:
            wishes += [Wish("cpu", match[4])] * count
        else:
            raise InputError(f"{item!r} is not a supported device: the kinds are cpu, {', '.join(KINDS)}; {advice}")
    return wishes


def is_auto(spec: str) -> bool:
    return spec.strip().lower() == "auto"


def parse_devices(spec: str) -> list[str]:
    """One name for each device, where that is known without a cluster."""
    wishes = parse_wishes(spec)
    if any(wish.host == EACH for wish in wishes):
        raise InputError(f"how many devices {spec!r} means depends on the cluster; give its address")
    return [wish.name for wish in wishes]


def on_each(wishes: Sequence[Wish], hosts: Sequence[str]) -> list[Wish]:
    """Those for each host come first, host by host."""
    repeated = [Wish(wish.name, host) for host in hosts for wish in wishes if wish.host == EACH]
    return repeated + [wish for wish in wishes if wish.host != EACH]


def check_threads(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 512):
        raise InputError(f"threads is {threads!r}; give a whole number from 1 to 512, or leave it out")
