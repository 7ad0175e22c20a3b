"""What everything that a user holds on a mesh has in common."""

from meta_backend.runtime.model import ShardedModel
from meta_backend.sharding.explain.explanation import Explanation


class ModelHandle:
    """A model, function or tensor whose weights are on a mesh."""

    _model: ShardedModel

    def explain(self) -> Explanation:
        """Say which device holds what in the last call, and what moves between them.

        Returns:
            The plan. Print it, show it in a notebook, or take its `svg()`.

        Raises:
            InputError: Nothing has been planned yet.

        Example:
            >>> print(model.explain())
        """
        return self._model.explanation()

    def sleep(self) -> None:
        """Give the devices' memory back. The next call loads the weights again."""
        self._model.sleep()

    def unload(self) -> None:
        """Free the weights on every device, after which calls raise InputError. Dropping the model does the same."""
        self._model.sleep(for_good=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._model.summary()}>"
