"""One name for the same tensor of several layers, or for several devices."""

import itertools
import re
from collections.abc import Sequence

_NUMBER = re.compile(r"(\d+)")


def rank_runs(ranks: Sequence[int]) -> str:
    """Such as 0,1,4-7."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda each: each[1] - each[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[2:] else ",".join(map(str, run)) for run in runs)


def devices_called(ranks: Sequence[int]) -> str:
    return f"device{'s' * (len(ranks) > 1)} {rank_runs(ranks)}"


def pattern(name: str) -> str:
    return _NUMBER.sub("*", name)


def folded(names: Sequence[str]) -> str:
    """For names of one pattern."""

    def one(pieces: Sequence[str]) -> str:
        if len(set(pieces)) == 1:
            return pieces[0]
        numbers = sorted(set(map(int, pieces)))
        is_range = numbers == list(range(numbers[0], numbers[-1] + 1))
        listed = numbers if len(numbers) < 6 else [*numbers[:2], "...", numbers[-1]]
        return f"{{{numbers[0]}..{numbers[-1]}}}" if is_range else f"{{{','.join(map(str, listed))}}}"

    return "".join(map(one, zip(*map(_NUMBER.split, names), strict=True)))
