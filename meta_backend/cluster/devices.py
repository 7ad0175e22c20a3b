"""Device lists such as "2xcpu" and "cuda:0,cpu". Importing this does not import Ray."""

import re

from meta_backend.errors import InputError
from meta_backend.native.gpus import KINDS, usable_gpus

_ITEM = re.compile(r"(?:(\d+)\s*x\s*)?([a-z]+)(?::(\d+))?")


def parse_devices(spec: str) -> list[str]:
    """One name for each device: "cpu", or a GPU's such as "cuda:0"."""
    advice = 'write "auto", or a list such as "2xcpu" or "cuda:0,cpu"'
    if not isinstance(spec, str):
        raise InputError(f"devices is {spec!r}; {advice}")
    if spec.strip().lower() == "auto":
        # On CPUs, one process with every core needs no collectives, and Ray's overhead only once.
        return next(filter(None, ([gpu.name for gpu in usable_gpus(kind)] for kind in KINDS)), ["cpu"])
    names: list[str] = []
    for item in map(str.strip, spec.lower().split(",")):
        match = _ITEM.fullmatch(item)
        if not match or not 1 <= (count := int(match[1] or 1)) <= 4096:
            raise InputError(f"cannot read {item!r} in the device list {spec!r}; {advice}")
        if match[2] in KINDS:
            names += [f"{match[2]}:{int(match[3] or ordinal)}" for ordinal in range(count)]
        elif match[2] == "cpu" and not match[3]:
            names += ["cpu"] * count
        else:
            raise InputError(f"{item!r} is not a supported device: the kinds are cpu, {', '.join(KINDS)}; {advice}")
    return names


def check_threads(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 512):
        raise InputError(f"threads is {threads!r}; give a whole number from 1 to 512, or leave it out")
