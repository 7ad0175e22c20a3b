"""Requests are sorted into lanes by their size. One waits only for those in its own lane, and the lanes take turns."""

LANES = 4
SHORT_AUDIO_SECONDS = 10
"""The most audio that a request in the first lane has."""
_GROWTH = 8


def lane_of(size: float, short: float) -> int:
    """The first lane takes sizes up to `short`, and each later one takes eight times as much as the one before."""
    for lane in range(LANES):
        if size <= short * _GROWTH**lane:
            return lane
    return LANES - 1
