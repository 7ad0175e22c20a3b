"""What everything that a user holds on a mesh has in common."""

from meta_backend.cluster.model import ShardedModel
from meta_backend.sharding.explanation import Explanation


class ModelHandle:
    _model: ShardedModel

    def explain(self) -> Explanation:
        """The plan of the last call: print it, show it in a notebook, or take its `svg()`."""
        return self._model.explanation()

    def sleep(self) -> None:
        """Give the devices' memory back. The next call loads the weights again."""
        self._model.sleep()

    def unload(self) -> None:
        """Free the weights on every device. Dropping the last reference does the same."""
        self._model.sleep(for_good=True)
