"""How many calls a model is given at a time, and how long its replicas take over them."""

from collections.abc import Sequence
from typing import NamedTuple

from meta_backend.sharding.cost import Prediction

_MARGIN = 1.05


class Demand(NamedTuple):
    """Calls come in rounds. In each, every caller makes some independent calls, and waits for them all.

    For a denoiser, a caller is a picture in flight, a round is a step, and the calls are its guidance branches.
    """

    callers: int = 1
    calls_each: int = 1

    @property
    def calls(self) -> int:
        return self.callers * self.calls_each

    def seconds(self, replicas: Sequence[Prediction]) -> float:
        """For one round. While one caller waits for its results, the calls of the others keep the devices busy."""
        one_caller = _last_end(self.calls_each, [each.seconds for each in replicas], replicas)
        all_callers = _last_end(self.calls, [each.period for each in replicas], replicas)
        return max(one_caller, all_callers) if self.callers > 1 else one_caller

    def with_useful_callers(self, replicas: Sequence[Prediction]) -> "Demand":
        """With the fewest callers that get about as much done as these. Each further one delays the first result."""
        demands = [self._replace(callers=callers) for callers in range(1, self.callers + 1)]
        each = {demand: demand.seconds(replicas) / demand.callers for demand in demands}
        return next(demand for demand in demands if each[demand] <= _MARGIN * min(each.values()))

    def on_one_of(self, replicas: int) -> "Demand":
        """What each of so many equal replicas gets."""
        calls, calls_each = -(-self.calls // replicas), -(-self.calls_each // replicas)
        return Demand(-(-calls // calls_each), calls_each)


ONE_CALL = Demand()


def _last_end(calls: int, first_ends: Sequence[float], replicas: Sequence[Prediction]) -> float:
    """Each call goes to the replica that would finish it first."""
    ends = (
        end + before * each.period for end, each in zip(first_ends, replicas, strict=True) for before in range(calls)
    )
    return sorted(ends)[calls - 1]
