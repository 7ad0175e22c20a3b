"""Reads a picture's size from a request or a config, and holds it to the limits."""

import re

from meta_backend.errors import InputError

_SIZE = re.compile(r"([1-9][0-9]{0,8})x([1-9][0-9]{0,8})")


def parse_size(text: str) -> tuple[int, int]:
    """The width and the height."""
    found = _SIZE.fullmatch(text)
    if found is None:
        raise InputError(f"the size is {text!r}; give WIDTHxHEIGHT, such as 1024x768")
    return int(found[1]), int(found[2])


def check_size(width: int, height: int, most_pixels: int, longest_side: int) -> None:
    if width * height > most_pixels or max(width, height) > longest_side:
        raise InputError(
            f"{width}x{height} is over the limits of {most_pixels} pixels in all and {longest_side} on a side; "
            "give a smaller size"
        )
