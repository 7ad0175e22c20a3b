"""One column of a CSV or TSV table, as spreadsheets export it and as people edit and join it."""

import csv
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from meta_backend.errors import InputError

Line = tuple[int, str]
"""A line's number, and its text."""

# The first never occurs, and stands for a table of one column, where nobody quotes a comma.
_DELIMITERS = ("\0", "\t", ",", ";", "|")
_LINES_BEFORE_HEADER = 20


class _Header(NamedTuple):
    """A line that has the column's name as a field."""

    number: int
    text: str
    delimiter: str
    fields: list[str]
    place: int

    @property
    def column(self) -> str:
        return self.fields[self.place]

    @property
    def is_lone_name(self) -> bool:
        """A spreadsheet pads a title with empty fields."""
        return sum(map(bool, self.fields)) == 1


class _Row(NamedTuple):
    number: int
    lines: list[str]
    fields: list[str]


def read_table(lines: Iterator[Line], name: str, column: str) -> Iterator[Line]:
    """The cells of `column`. Titles, blank rows, and the headers of tables that were joined on are left out."""
    head = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    header = _find_header(head, name, column)
    titles = {text.strip() for number, text in head if number < header.number and text.strip()}
    body = itertools.chain((line for line in head if line[0] > header.number), lines)
    width, place = len(header.fields), header.place
    header_names = sorted(map(str.casefold, header.fields))
    doubts: dict[str, str] = {}
    has_prompts, blank_line = False, None

    for row in _rows(body, header, name):
        where = f"line {row.number} of {name}"
        if not any(row.fields):
            blank_line = blank_line or row.number
        elif "".join(row.lines).strip() in titles:
            continue
        elif width > 1 and sorted(map(str.casefold, row.fields)) == header_names:
            place = _places(row.fields, header.column)[0]  # a joined table may have its columns in another order
        elif width == 1 and row.fields == header.fields:
            doubts.setdefault("header", f"{where} repeats the header, and is skipped")
        else:
            _check_width(row, header, where)
            if _has_stray_quotes(row, header, where):
                doubts.setdefault("quotes", f"{where} opens a quote around lines that may be rows; it is one prompt")
            if _places(row.fields, header.column):
                doubts.setdefault("name", f"{where} has a cell {header.column!r}, as a header has; it is read as a row")
            if width == 1 and has_prompts and blank_line:
                doubts.setdefault("blank", f"line {blank_line} of {name} is empty, and gets no row in the output")
            has_prompts, blank_line = True, None
            yield row.number, row.fields[place]
    for doubt in doubts.values():
        warnings.warn(doubt, stacklevel=1)


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ([field.strip() for field in row] for row in rows)


def _places(fields: list[str], column: str) -> list[int]:
    exact = [index for index, field in enumerate(fields) if field == column]
    return exact or [index for index, field in enumerate(fields) if field.casefold() == column.casefold()]


def _is_prose(text: str, delimiter: str) -> bool:
    """People put a space after a comma, and programs that write tables do not."""
    return delimiter != "\t" and f"{delimiter} " in text


def _possible_headers(head: list[Line], column: str) -> Iterator[_Header]:
    for number, text in head:
        for delimiter in _DELIMITERS:
            try:
                fields = next(_reader([text], delimiter), [])
            except csv.Error:
                continue
            if places := _places(fields, column):
                yield _Header(number, text.strip(), delimiter, fields, places[0])
                break


def _find_header(head: list[Line], name: str, column: str) -> _Header:
    """The first line with the column's name, unless that is a title which happens to have the name too."""
    candidates = _possible_headers(head, column)
    header = next(candidates, None)
    if header is None:
        raise InputError(f"{name} has no header with a column {column!r}; it starts {head[0][1].strip()[:100]!r}")
    for later in candidates:
        if _is_title(header, later, head, name, column):
            header = later
    if (count := len(_places(header.fields, column))) > 1:
        raise InputError(f"line {header.number} of {name} has {count} columns called {column!r}; rename all but one")
    return header


def _is_title(first: _Header, later: _Header, head: list[Line], name: str, column: str) -> bool:
    """Whether `first` is a title above the header `later`. If not, `later` is one of its rows."""
    is_closer_match = later.column == column != first.column
    if later.is_lone_name:
        lines_between = [text for number, text in head if first.number < number < later.number and text.strip()]
        return first.is_lone_name and is_closer_match and not lines_between
    widths = _widths_below(later, head)
    if not _is_prose(later.text, later.delimiter):
        could_be_title = first.is_lone_name or _is_prose(first.text, first.delimiter)
        return could_be_title and 2 * sum(width >= len(later.fields) for width in widths) >= len(widths)

    # A prompt such as "watermark, text" in a lone column called "text" looks just like a typed header.
    if not first.is_lone_name or set(widths) != {len(later.fields)}:
        return False
    if is_closer_match:
        return True
    raise InputError(
        f"the header of {name} may be line {first.number} or line {later.number} ({later.text[:60]!r}); delete the "
        "first if it is a title, or put the second in double quotes if it is a prompt"
    )


def _widths_below(header: _Header, head: list[Line]) -> list[int]:
    below = (text for number, text in head if number > header.number)
    try:
        return [len(fields) for fields in _reader(below, header.delimiter) if any(fields)]
    except csv.Error:
        return [0]


def _rows(body: Iterator[Line], header: _Header, name: str) -> Iterator[_Row]:
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for _, text in body:
            taken.append(text)
            yield text

    number = header.number + 1
    try:
        for fields in _reader(remembered(), header.delimiter, strict=True):
            yield _Row(number, taken.copy(), fields)
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise InputError(
            f'line {number} of {name} is badly quoted ({error}); close each quote, and write one inside it as ""'
        ) from None


def _check_width(row: _Row, header: _Header, where: str) -> None:
    width = len(header.fields)
    if len(row.fields) < width or any(row.fields[width:]):
        raise InputError(
            f"{where} has {len(row.fields)} fields, but the header has {width}; put a prompt that holds "
            f"{header.delimiter!r} or a line break in double quotes, and give joined tables the same columns"
        )


def _has_stray_quotes(row: _Row, header: _Header, where: str) -> bool:
    """Whether each line inside a quoted cell would be a whole row without the quotes.

    Raises InputError if the lines also have like values in a column, such as ids or file names.
    """
    if len(row.lines) == 1 or len(header.fields) == 1:
        return False
    lines = [text for text in row.lines if text.strip()]
    cells = [text.split(header.delimiter) for text in lines]
    if any(len(each) != len(header.fields) for each in cells) or _is_prose("".join(lines), header.delimiter):
        return False
    for column in zip(*cells, strict=True):
        patterns = set(map(_pattern, column))
        if len(patterns) == 1 and re.search(r"0|a\.a", patterns.pop()):
            raise InputError(
                f"{where} opens a quote that line {row.number + len(row.lines) - 1} closes, which would merge "
                f'{len(lines)} rows; put each of the two cells in double quotes, and write the one inside it as ""'
            )
    return True


def _pattern(cell: str) -> str:
    """Such as "a_0.a" for "image_17.png"."""
    return re.sub(r"[^\W_]+", lambda word: "a" if word[0].isalpha() else "0", cell.strip())
