"""Changes an attribute of another library, or the variables that it reads, for a while."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Raises AttributeError if `owner` has no such attribute, so that a renamed one is noticed."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the duration. One that the user changes meanwhile keeps the user's value."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if os.environ.get(name) != values[name]:
                continue
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
