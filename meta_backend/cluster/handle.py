"""What everything that a user holds on a mesh has in common."""

from meta_backend.cluster.model import ShardedModel


class ModelHandle:
    _model: ShardedModel

    def sleep(self) -> None:
        """Give the devices' memory back. The next call loads the weights again."""
        self._model.sleep()

    def unload(self) -> None:
        """Free the weights on every device. Dropping the last reference does the same."""
        self._model.unload()
