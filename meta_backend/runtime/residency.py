"""Decides which of a model's weights stay on the devices, and which are streamed from host memory."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from meta_backend.errors import DeviceError
from meta_backend.sharding.footprint import Footprint
from meta_backend.sharding.search.capacity import Limit, fitted


class Room(NamedTuple):
    """The memory that the devices have for one model."""

    budgets: list[Limit]
    free: list[Limit]

    @property
    def limits(self) -> list[Limit]:
        return self.budgets + self.free


def at_most(footprints: Sequence[Footprint], activations: Sequence[int]) -> list[Footprint]:
    """The footprints for a call with no more than these bytes of activations on each device."""
    pairs = zip(footprints, activations, strict=True)
    return [each.with_activations(min(each.activation_bytes, most)) for each, most in pairs]


def is_streaming(footprints: Sequence[Footprint]) -> bool:
    return any(each.streamed for each in footprints)


def with_room_for_call(footprints: Sequence[Footprint], typical: Sequence[int], room: Room) -> list[Footprint] | None:
    """The footprints with enough weights streamed for their activations, or None if the free memory is too little.

    A budget covers the `typical` activations. It does not make a model start to stream for a larger call, but a model
    that streams anyway keeps within it if it can.

    Raises:
        DeviceError: Not even the typical call fits.
    """
    for_typical = fitted(at_most(footprints, typical), room.limits)
    if is_streaming(for_typical):
        with contextlib.suppress(DeviceError):
            return fitted(footprints, room.limits)
    with contextlib.suppress(DeviceError):
        pairs = zip(footprints, for_typical, strict=True)
        return fitted([each.streaming(least.streamed) for each, least in pairs], room.free)
    return None
