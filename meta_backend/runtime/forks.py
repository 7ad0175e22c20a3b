"""The errors for a mesh that has reached another process, by a fork or a pickle."""

from meta_backend.errors import DeviceError

_ADVICE = (
    'use the mesh from the parent process or its threads, or start the child with multiprocessing\'s "spawn" method '
    '(for a DataLoader, multiprocessing_context="spawn") and open a mesh there'
)


def forked_error(what: str) -> DeviceError:
    return DeviceError(f"{what}, because a mesh's threads do not survive a fork; {_ADVICE}")


class UnpicklableError(DeviceError, TypeError):
    """Also a TypeError, which is what `pickle` and `copy` raise for such objects."""

    def __str__(self) -> str:
        return (
            "a mesh and its models cannot be pickled, copied or sent to another process; call them from this "
            "process's threads, or open a mesh in a child that was started with multiprocessing's \"spawn\" method"
        )
