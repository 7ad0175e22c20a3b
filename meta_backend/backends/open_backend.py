"""The backend for a device's name."""

from meta_backend.backends.backend import Backend
from meta_backend.backends.kinds import kind_of


def open_backend(name: str, host: Backend) -> Backend:
    return kind_of(name).open(name, host)
