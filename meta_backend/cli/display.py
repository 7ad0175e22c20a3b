"""Shared formatting."""

from collections.abc import Iterable, Sequence

from rich import box, filesize
from rich.console import Console
from rich.table import Table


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
