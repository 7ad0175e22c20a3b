"""Shared formatting."""

import re
from collections.abc import Iterable, Sequence

from rich import box, filesize
from rich.console import Console
from rich.table import Table

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def size(nbytes: float) -> str:
    return filesize.decimal(round(nbytes))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with > is for a column aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 400
    console.print(table)
    console.print()


def layer_pattern(name: str) -> str:
    return _LAYER_NUMBER.sub("*", name, count=1)


def fold(names: Sequence[str]) -> str:
    """One name for the same tensor of several layers."""
    if len(set(names)) == 1:
        return names[0]
    layers = sorted({int(_LAYER_NUMBER.findall(name)[0]) for name in names})
    is_range = layers == list(range(layers[0], layers[-1] + 1))
    numbers = f"{layers[0]}..{layers[-1]}" if is_range else ",".join(map(str, layers))
    return _LAYER_NUMBER.sub(f"{{{numbers}}}", names[0], count=1)
