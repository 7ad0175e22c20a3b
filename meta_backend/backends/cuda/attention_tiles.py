"""Chooses the tiles of cusrc/attention_bf16.cu for a head's width and a card's shared memory."""

from typing import NamedTuple

from meta_backend.ir.dtypes import BF16

HEAD_ALIGNMENT = 8
MOST_HEAD_WIDTH = 512
"""A thread keeps its part of the queries in registers."""
_MOST_COLUMNS, _ROW_PADDING, _STATIC_SHARED_BYTES = 128, 8, 2048


class Tiles(NamedTuple):
    """In capitals, these are the kernel's macros."""

    width: int
    value_width: int
    depth: int
    """The width, padded."""
    columns: int
    """How many columns of the result a block gives."""
    keys: int
    """How many keys it meets at a time."""
    stages: int
    """With 2, the next keys arrive meanwhile."""

    @property
    def shared_bytes(self) -> int:
        return BF16.nbytes((self.stages, self.keys, self.depth + self.columns + 2 * _ROW_PADDING))


def choose_tiles(width: int, value_width: int, shared_bytes: int) -> Tiles:
    blocks = -(-value_width // _MOST_COLUMNS)
    depth, columns = -(-width // 32) * 32, -(-value_width // (16 * blocks)) * 16
    candidates = (
        Tiles(width, value_width, depth, columns, keys, stages) for keys, stages in ((64, 2), (32, 2), (32, 1))
    )
    return next(tiles for tiles in candidates if tiles.shared_bytes + _STATIC_SHARED_BYTES <= shared_bytes)
