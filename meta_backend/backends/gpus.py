"""The accelerators of every kind that this process can use, and why one that is present may be missing."""

from collections.abc import Iterable

from meta_backend.backends.device_kind import Gpu
from meta_backend.backends.kinds import KINDS, kind_of


def usable_gpus() -> list[Gpu]:
    return [gpu for kind in KINDS.values() for gpu in kind.usable_gpus()]


def require_gpu(name: str) -> Gpu:
    return kind_of(name).require_gpu(name)


def require_devices(names: Iterable[str]) -> None:
    """Raise DeviceError, with the fix, if this host lacks one of these devices."""
    for name in names:
        if kind_of(name).is_accelerator:
            require_gpu(name)


def advice_for_unusable_gpu() -> str | None:
    """What to do if this host has a card, but no accelerator can be used."""
    if usable_gpus():
        return None
    return next((kind.why_unusable() for kind in KINDS.values() if kind.has_hardware()), None)


def in_process_refusal(names: Iterable[str]) -> str | None:
    """Why one process cannot run these devices beside a user's program, if it cannot."""
    gpus = [name for name in names if kind_of(name).is_accelerator]
    if len(gpus) > 1:
        return "each GPU needs a process of its own"
    return kind_of(gpus[0]).in_process_refusal(gpus[0]) if gpus else None
