"""The presets and devices that `auto` tries."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from meta_backend.sharding.explain.names import devices_called
from meta_backend.sharding.hardware import Hardware
from meta_backend.sharding.placement import Group
from meta_backend.sharding.search.laggards import promising_subsets


class Option(NamedTuple):
    name: str
    presets: tuple[str, ...]
    grid: tuple[int, ...]
    only: Group | None = None
    """The devices that get any work."""

    @property
    def members(self) -> Group | None:
        """Under `time` and `layers` a device with no share does nothing. Other presets must be planned without it."""
        return None if self.presets[0] in ("time", "layers") else self.only


def options_for(usual: str, has_attention: bool, hardware: Hardware, grid: tuple[int, ...]) -> Iterator[Option]:
    """The first is the `usual` preset on every device."""
    ranks = tuple(range(len(hardware.hosts)))
    row, alone = (len(ranks),), "time" if usual == "time" else "layers"
    first, *others = _in_a_row(usual, has_attention, hardware, ranks)
    yield Option(first, (first,), row)
    # Ties go to the first rank, which is on the driver's host if any is.
    nearest = min(ranks, key=lambda rank: -hardware.to_driver[hardware.hosts[rank]].bytes_per_second // 1e8)
    for rank in dict.fromkeys((nearest, max(ranks, key=lambda rank: hardware.speeds[rank].flops))):
        yield Option(f"device {rank} alone", (alone,), row, (rank,))
    for preset in others:
        yield Option(preset, (preset,), row)

    on_grids = list(_on_grids(usual, hardware, grid))
    yield from on_grids
    for subset in promising_subsets(hardware):
        if all(option.only != subset for option in on_grids):
            for preset in _in_a_row(usual, has_attention, hardware, subset):
                yield Option(f"{preset} on {devices_called(subset)}", (preset,), row, subset)


def options_within(usual: str, has_attention: bool, hardware: Hardware, ranks: Group) -> Iterator[Option]:
    """For a replica, which may use only those devices."""
    row = (len(hardware.hosts),)
    for preset in _in_a_row(usual, has_attention, hardware, ranks) if ranks[1:] else ():
        yield Option(f"{preset} on {devices_called(ranks)}", (preset,), row, ranks)
    fastest = max(ranks, key=lambda rank: hardware.speeds[rank].flops)
    yield Option(f"device {fastest} alone", ("time" if usual == "time" else "layers",), row, (fastest,))


def _inner_presets(usual: str) -> tuple[str, ...]:
    """Those that can be the second axis of a grid. Only `time` keeps a seed's audio, so it has no rivals."""
    if usual == "time":
        return ()
    return ("tensor", "batch") if usual in ("tensor", "batch") else (usual, "batch", "tensor")


def _in_a_row(usual: str, has_attention: bool, hardware: Hardware, ranks: Group) -> list[str]:
    if usual == "time":
        return [usual]
    presets = list(dict.fromkeys((usual, *_inner_presets(usual), "layers")))
    # Within a host, halving the exchanges is not worth every device reading most of the weights.
    if has_attention and len({hardware.hosts[rank] for rank in ranks}) > 1:
        presets.append("heads")
    if has_attention:
        presets.append("sequence")
    return presets


def _on_grids(usual: str, hardware: Hardware, grid: tuple[int, ...]) -> Iterator[Option]:
    within = _inner_presets(usual)
    for axes in _two_axes(hardware, grid):
        if len(set(hardware.hosts)) == axes[0]:
            first_host = tuple(range(axes[1]))
            for inner in within:
                yield Option(f"{inner} on the first host alone", ("layers", inner), axes, first_host)
            if not within:
                yield Option("time on the first host alone", ("time",), (len(hardware.hosts),), first_host)
        for outer, inner in itertools.product(("batch", "layers"), within):
            if outer != inner:
                yield Option(f"{outer} by {inner}, {axes[0]} x {axes[1]}", (outer, inner), axes)


def _two_axes(hardware: Hardware, grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Hosts by devices if the hosts are alike; otherwise the mesh's grid; otherwise the flattest and the squarest."""
    devices, runs = len(hardware.hosts), [len(list(run)) for _, run in itertools.groupby(hardware.hosts)]
    if 1 < len(runs) < devices and len(set(runs)) == 1:
        return [(len(runs), runs[0])]
    firsts = [first for first in range(2, devices) if devices % first == 0 and first**2 <= devices]
    return [grid] if len(grid) == 2 else [(first, devices // first) for first in sorted({*firsts[:1], *firsts[-1:]})]
