"""Files of prompts: a prompt on each line, JSON Lines, or a table. They are read as a stream."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from meta_backend.errors import InputError

_TABLE_SUFFIXES, _JSON_SUFFIXES = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
# The first never occurs, and stands for a table of one column, where nobody quotes a comma.
_DELIMITERS = ("\0", "\t", ",", ";", "|")
_LINES_BEFORE_HEADER = 20
_MOST_CHARACTERS = 1 << 22

Line = tuple[int, str]


def read_prompts(path: str, column: str | None = None, encoding: str | None = None) -> Iterator[tuple[str, str]]:
    """Where each prompt of `path` (- for standard input) is, and its text without space around it."""
    name, suffix = "standard input" if path == "-" else path, Path(path).suffix.lower()
    lines: Iterator[Line] = itertools.dropwhile(lambda line: not line[1].strip(), _lines(path, name, encoding))
    head = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    if not head:
        return
    lines, first = itertools.chain(head, lines), head[0][1].strip()

    if suffix in _JSON_SUFFIXES or ((column is not None or suffix != ".txt") and _is_json_object(first)):
        prompts = _from_json_lines(lines, name, column)
    elif column is not None:
        prompts = _from_table(head, lines, name, column)
    elif suffix in _TABLE_SUFFIXES:
        raise InputError(
            f"{name} is a table that starts {first[:60]!r}; name its prompts' column with --column, or if each "
            "line is a prompt, end the file's name in .txt"
        )
    else:
        prompts = ((number, line) for number, line in lines if line.strip())
    yield from ((f"line {number} of {name}", prompt.strip()) for number, prompt in prompts)


def read_text(path: str) -> str:
    return "".join(line for _, line in _lines(path, "standard input" if path == "-" else path))


def _lines(path: str, name: str, encoding: str | None = None) -> Iterator[Line]:
    number = 0
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, encoding or ("utf-16" if is_wide else "utf-8-sig"))
            while line := text.readline(_MOST_CHARACTERS):
                number += 1
                if "\0" in line:
                    raise InputError(f"{name} is not UTF-8 text (line {number} has NUL bytes); save it as UTF-8")
                if len(line) == _MOST_CHARACTERS:
                    raise InputError(f"line {number} of {name} has millions of characters; put one prompt on each line")
                yield number, line.removeprefix("\ufeff")  # files that were joined keep their marks
    except OSError as error:
        raise InputError(f"cannot read the prompts in {name}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 text (after line {number}); save it as UTF-8") from None


def _is_json_object(line: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict)
    return False


def _from_json_lines(lines: Iterator[Line], name: str, column: str | None) -> Iterator[Line]:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise InputError(f"line {number} of {name} is not JSON ({reason}); save one object on each line") from None
        if isinstance(record, dict) and column not in record:
            problem = "is a JSON object" if column is None else f"has no key {column!r}"
            raise InputError(f"line {number} of {name} {problem}; choose with --column among {list(record)[:10]}")
        prompt = record[column] if isinstance(record, dict) else record
        if not isinstance(prompt, str):
            raise InputError(
                f"line {number} of {name} has {json.dumps(prompt)[:40]} where a prompt should be; save one object "
                "on each line, with its prompt as a string"
            )
        yield number, prompt.replace("\r\n", "\n")


def _find_header(head: list[Line], name: str, column: str) -> tuple[int, str, int, int]:
    """Its line, delimiter and width, and the column's place in it. A title may come before it."""
    for (number, line), delimiter in itertools.product(head, _DELIMITERS):
        try:
            fields = [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        except csv.Error:
            continue
        places = [index for index, field in enumerate(fields) if field == column]
        places = places or [index for index, field in enumerate(fields) if field.casefold() == column.casefold()]
        if places[1:]:
            raise InputError(f"line {number} of {name} has {len(places)} columns called {column!r}; rename all but one")
        if places:
            return number, delimiter, len(fields), places[0]
    raise InputError(f"{name} has no header with a column {column!r}; it starts {head[0][1].strip()[:100]!r}")


def _from_table(head: list[Line], lines: Iterator[Line], name: str, column: str) -> Iterator[Line]:
    header, delimiter, width, place = _find_header(head, name, column)
    body = (line for number, line in lines if number > header)
    rows, number = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True), header + 1
    try:
        for row in rows:
            if any(map(str.strip, row)):
                if len(row) < width or any(map(str.strip, row[width:])):
                    raise InputError(
                        f"line {number} of {name} has {len(row)} fields, but the header has {width}; put a prompt "
                        f"that holds {delimiter!r} or a line break in double quotes"
                    )
                yield number, row[place]
            number = header + rows.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'line {number} of {name} is badly quoted ({error}); close each quote, and write one inside it as ""'
        ) from None
