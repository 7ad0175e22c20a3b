"""Draws a plan, as text and as SVG."""

import colorsys
import io
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from rich import box, filesize
from rich.console import Console
from rich.table import Table

from meta_backend.sharding.explain.names import rank_runs
from meta_backend.sharding.explain.plan_summary import Blocks, blocks_of, disagreements, moves_of, unruled_ops
from meta_backend.sharding.program import Plan

_MOST_CELLS = 8
_TEXT_WIDTH = 120
_PAGE, _MARGIN, _LINE, _LETTER = 960, 16, 17, 7.3
_COLUMNS, _TILE_WIDTH, _TILE_HEIGHT, _STRIPE = 3, 256, 120, 5


def _caption(blocks: Blocks) -> str:
    down, across = blocks.dims
    return " x ".join(map(str, blocks.shape)) + ("" if down is None else f"; dim {down} down, dim {across} across")


def _colour(rank: int) -> str:
    """Neighbours' hues are a golden angle apart."""
    return "#" + "".join(
        f"{round(255 * part):02x}" for part in colorsys.hls_to_rgb((0.58 + rank * 0.382) % 1, 0.78, 0.65)
    )


class Explanation:
    """Which device holds which block, and where tensors move and why. Print it, or show it in a notebook."""

    def __init__(
        self, plan: Plan, names: Sequence[str], policy: str | None = None, reason: str = "", notes: Sequence[str] = ()
    ) -> None:
        self._split, whole = blocks_of(plan)
        self._moves = moves_of(plan)
        grid = f" in a {' x '.join(map(str, plan.grid))} grid" if plan.inner else ""
        self._title = f"{len(names)} device{'s' * (len(names) > 1)}{grid}" + (f", policy {policy}" if policy else "")
        self._devices = [
            f"{rank} ({name}): {filesize.decimal(held)}"
            for rank, (name, held) in enumerate(zip(names, plan.weight_bytes(), strict=True))
        ]
        self._notes = [f"Chosen by auto: {reason}."] if reason else []
        self._notes += [f"Mirrored: {', '.join(whole)}."] if whole else []
        if unruled := unruled_ops(plan):
            self._notes.append(f"With no rule, and so run mirrored: {', '.join(unruled)}.")
        self._notes += [f"Warning: {warning}." for warning in disagreements(plan)]
        self._notes += notes
        total = filesize.decimal(sum(move.times * move.nbytes for move in self._moves))
        count = sum(move.times for move in self._moves)
        self._traffic = f"Moves: {count}, of {total} in each call." if count else "Nothing moves between devices."

    def __str__(self) -> str:
        console = Console(file=(text := io.StringIO()), width=_TEXT_WIDTH, markup=False, highlight=False, emoji=False)
        console.print(f"{self._title}\nWeights on {', '.join(self._devices)}\n")
        for blocks in self._split:
            console.print(f"{blocks.label}: {_caption(blocks)}", self._table(blocks), sep="\n")
        console.print(*self._notes, self._traffic, sep="\n")
        if self._moves:
            table = Table("move", "after", "times", "each", "why", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for column in table.columns:
                column.overflow = "fold"
            for move in self._moves:
                table.add_row(move.kind, move.after, str(move.times), filesize.decimal(move.nbytes), move.why)
            console.print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    __repr__ = __str__

    @staticmethod
    def _table(blocks: Blocks) -> Table:
        def shown(edges: list[int]) -> list[tuple[int | None, str]]:
            spans: list[tuple[int | None, str]] = [
                (at, f"{a}:{b}") for at, (a, b) in enumerate(itertools.pairwise(edges))
            ]
            return spans if len(spans) <= _MOST_CELLS else [*spans[: _MOST_CELLS - 2], (None, "..."), spans[-1]]

        rows, columns = map(shown, blocks.edges)
        table = Table("", *(label for _, label in columns), box=box.SQUARE, show_lines=True)
        for row, label in rows:
            cells = ["..." if row is None or at is None else rank_runs(blocks.holders[row][at]) for at, _ in columns]
            table.add_row("" if blocks.dims[0] is None else label, *(f"on {c}" if c.strip(".") else c for c in cells))
        return table

    def svg(self) -> str:
        """The picture, as an SVG document that needs nothing else."""
        parts, y = [_text(_MARGIN, 26, self._title, bold=True)], 40.0
        for rank, label in enumerate(self._devices):
            x, top = _MARGIN + rank % 4 * (_PAGE // 4), y + rank // 4 * _LINE
            parts += [_box(x, top, 12, 12, _colour(rank)), _text(x + 17, top + 11, label)]
        y += (len(self._devices) + 3) // 4 * _LINE + _LINE
        pitch = (_PAGE - _MARGIN) // _COLUMNS
        for first in range(0, len(self._split), _COLUMNS):
            row = self._split[first : first + _COLUMNS]
            labels = [textwrap.wrap(blocks.label, int(pitch / _LETTER) - 2) for blocks in row]
            y += max(map(len, labels)) * _LINE
            for column, (blocks, lines) in enumerate(zip(row, labels, strict=True)):
                x = _MARGIN + column * pitch
                parts += [_text(x, y - up * _LINE, line, bold=True) for up, line in enumerate(reversed(lines))]
                parts += [_text(x, y + _LINE - 2, _caption(blocks), size=10), *_tile(blocks, x + 40, y + 2 * _LINE + 2)]
            y += _TILE_HEIGHT + 3 * _LINE
        lines = [*self._notes, self._traffic]
        lines += [f"{m.times} x {m.kind} of {filesize.decimal(m.nbytes)} after {m.after}: {m.why}" for m in self._moves]
        for line in lines:
            for piece in textwrap.wrap(line, int((_PAGE - 2 * _MARGIN) / _LETTER), subsequent_indent="\u00a0" * 4):
                y += _LINE
                parts.append(_text(_MARGIN, y, piece, bold=line is self._traffic))
        size = f'width="{_PAGE}" height="{y + _MARGIN:.0f}" viewBox="0 0 {_PAGE} {y + _MARGIN:.0f}"'
        opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" role="img">'
        return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>"])

    _repr_svg_ = svg


def _tile(blocks: Blocks, left: float, top: float) -> Iterator[str]:
    height = _TILE_HEIGHT if blocks.dims[0] is not None else 2 * _LINE
    ys, xs = (
        [start + extent * edge / max(edges[-1], 1) for edge in edges]
        for edges, start, extent in zip(blocks.edges, (top, left), (height, _TILE_WIDTH), strict=True)
    )
    for (y0, y1), row in zip(itertools.pairwise(ys), blocks.holders, strict=True):
        for (x0, x1), holders in zip(itertools.pairwise(xs), row, strict=True):
            # A block that several devices hold is striped in their colours.
            striped = holders * max(round((x1 - x0) / _STRIPE / len(holders)), 1) if holders[1:] else holders
            stripe, label = (x1 - x0) / max(len(striped), 1), rank_runs(holders)
            yield from (_box(x0 + at * stripe, y0, stripe, y1 - y0, _colour(rank)) for at, rank in enumerate(striped))
            yield _box(x0, y0, x1 - x0, y1 - y0, "", tip=f"on {label or 'no device'}")
            if y1 - y0 > 11 and x1 - x0 > len(label) * _LETTER:
                yield _text((x0 + x1) / 2, (y0 + y1) / 2 + 4, label, anchor="middle")
    for at, edge in _spaced(xs, blocks.edges[1], 34):
        yield _text(at, top - 3, str(edge), size=9, anchor="middle")
    for at, edge in _spaced(ys, blocks.edges[0], 10) if blocks.dims[0] is not None else ():
        yield _text(left - 4, at + 5, str(edge), size=9, anchor="end")


def _spaced(places: list[float], edges: list[int], gap: float) -> list[tuple[float, int]]:
    kept: list[tuple[float, int]] = []
    for place, edge in zip(places[:-1], edges, strict=False):
        if not kept or min(place - kept[-1][0], places[-1] - place) >= gap:
            kept.append((place, edge))
    return [*kept, (places[-1], edges[-1])]


def _text(x: float, y: float, text: str, bold: bool = False, size: int = 12, anchor: str = "start") -> str:
    printable = "".join(c if c.isprintable() or c == "\u00a0" else "?" for c in text)
    style = f'font-size="{size}" text-anchor="{anchor}"' + ' font-weight="bold"' * bold
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(printable)}</text>'


def _box(x: float, y: float, width: float, height: float, fill: str, tip: str = "") -> str:
    opening = f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    if not tip:
        return f'{opening} fill="{fill}"/>'
    return f'{opening} fill-opacity="0" stroke="#333" stroke-width="0.6"><title>{tip}</title></rect>'
