"""An op's sharding rule, as data: which dimensions of its operands and result are the same thing.

Dimensions that share a *factor* are cut alike. A factor that the result lacks is summed over, so cutting it leaves a
partial sum. A dimension with no factor must be whole on every device, unless it has a window.
"""

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from meta_backend.ir.dtypes import Shape


class Factor(NamedTuple):
    name: str
    unit: int = 1
    """Elements of the dimension per step of the factor, such as the width of a head."""


Dims = tuple[Factor | None, ...]


class Window(NamedTuple):
    """Along `dim`, each row of the result reads several rows of the operands. `Op.part` says which."""

    dim: int
    stride: int = 1
    """The rows of the first operand for each row of the result."""


class Rule(NamedTuple):
    operands: tuple[Dims, ...]
    result: Dims
    additive: bool = False
    """Applied to partial sums, the op gives a partial sum."""
    windows: tuple[Window, ...] = ()
    seams: Mapping[str, tuple[int, ...]] = MappingProxyType({})
    """For a factor, the positions at which a cut needs no halo, such as the ends of packed sequences."""
    growing: str | None = None
    """A factor whose later steps take more work than its earlier ones, such as the queries of causal attention."""
    shared: tuple[int, ...] = ()
    """Operands that every part of the op needs, and that cost less to compute everywhere than to gather."""


@functools.cache
def free(rank: int) -> Dims:
    """A factor of its own for each dimension."""
    return tuple(Factor(f"d{dim}") for dim in range(rank))


@functools.cache
def free_but(rank: int, whole: int) -> Dims:
    return tuple(None if dim == whole else factor for dim, factor in enumerate(free(rank)))


@functools.lru_cache(1024)
def broadcast(operand: Shape, result: Shape) -> Dims:
    """The factors of an operand that is broadcast to a result with `free` factors."""
    factors = free(len(result))
    skipped = len(result) - len(operand)
    return tuple(factors[skipped + dim] if size == result[skipped + dim] else None for dim, size in enumerate(operand))
