"""What the user allows each device: its place in the grid, its share of the work, and its memory."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import pydantic

from meta_backend.backends.kinds import kind_of
from meta_backend.errors import InputError
from meta_backend.sharding.search.capacity import Limit

MOST_AXES = 3
Memory = int | str | None
_BYTES = pydantic.TypeAdapter(pydantic.ByteSize)


@dataclass(frozen=True)
class MeshConfig:
    names: Sequence[str]
    ratios: tuple[float, ...] | None
    budgets: tuple[float, ...]
    grid: tuple[int, ...]

    @classmethod
    def of(
        cls, names: Sequence[str], ratios: Sequence[float] | None, memory: Memory | Sequence[Memory],
        grid: Sequence[int] | None = None,
    ) -> "MeshConfig":  # fmt: skip
        budgets = list(memory) if isinstance(memory, list | tuple) else [memory] * len(names)
        if len(budgets) != len(names):
            raise InputError(f"memory has {len(budgets)} entries for {len(names)} devices; give one, or one for each")
        if ratios is not None and not (
            hasattr(ratios, "__len__")
            and len(ratios) == len(names)
            and all(isinstance(ratio, numbers.Real) and 0 < float(ratio) < math.inf for ratio in ratios)
        ):
            raise InputError(f"ratios is {ratios!r}; give a number above zero for each of the {len(names)} devices")
        shares = None if ratios is None else tuple(map(float, ratios))
        return cls(names, shares, tuple(map(_bytes, budgets)), _checked_grid(grid, len(names)))

    def only(self, members: Sequence[int]) -> "MeshConfig":
        """For the devices that are left, in a row."""
        if len(members) == len(self.names):
            return self
        ratios, budgets = (
            self.ratios and tuple(self.ratios[m] for m in members),
            tuple(self.budgets[m] for m in members),
        )
        return MeshConfig([self.names[member] for member in members], ratios, budgets, (len(members),))

    def limits(self, held: Sequence[int]) -> list[Limit]:
        """What is left of each budget, beside the `held` bytes of other models."""
        return [
            Limit(f"device {rank} ({self.names[rank]})", [rank], budget - held[rank], kind_of(self.names[rank]))
            for rank, budget in enumerate(self.budgets)
            if budget < math.inf
        ]


def _checked_grid(grid: Sequence[int] | None, devices: int) -> tuple[int, ...]:
    if grid is None:
        return (devices,)
    if not (
        isinstance(grid, list | tuple)
        and 1 <= len(grid) <= MOST_AXES
        and all(isinstance(size, numbers.Integral) and int(size) > 0 for size in grid)
        and math.prod(grid) == devices
    ):
        raise InputError(
            f"grid is {grid!r}; give up to {MOST_AXES} whole numbers whose product is the {devices} devices"
        )
    return tuple(map(int, grid))


def _bytes(budget: object) -> float:
    try:
        return math.inf if budget is None else int(_BYTES.validate_python(budget))
    except pydantic.ValidationError:
        raise InputError(f'memory is {budget!r}; give a number of bytes, or a size such as "6GB"') from None
