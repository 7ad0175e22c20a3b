"""Device lists such as "2xcpu". Importing this does not import Ray."""

import re

from meta_backend.errors import InputError

_ITEM = re.compile(r"(?:(\d+)\s*x\s*)?([a-z]+)(?::(\d+))?")


def parse_devices(spec: str) -> list[str]:
    """One name for each device."""
    advice = 'write "auto", or a count and a kind such as "2xcpu"'
    if not isinstance(spec, str):
        raise InputError(f"devices is {spec!r}; {advice}")
    if spec.strip().lower() == "auto":
        # One process with every core needs no collectives, and Ray's overhead only once.
        return ["cpu"]
    names: list[str] = []
    for item in spec.lower().split(","):
        match = _ITEM.fullmatch(item.strip())
        if not match or not 1 <= int(match[1] or 1) <= 4096:
            raise InputError(f"cannot read {item.strip()!r} in the device list {spec!r}; {advice}")
        if match[2] != "cpu" or match[3]:
            raise InputError(f"{item.strip()!r} is not a supported device: only CPU devices are; {advice}")
        names += ["cpu"] * int(match[1] or 1)
    return names


def check_threads(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 512):
        raise InputError(f"threads is {threads!r}; give a whole number from 1 to 512, or leave it out")
