"""Files of prompts: a prompt on each line, JSON Lines, or a table. They are read as a stream."""

import codecs
import contextlib
import io
import itertools
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from meta_backend.errors import InputError
from meta_backend.io.prompt_tables import Line, read_table

_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".docx")
_MOST_CHARACTERS = 1 << 22
_ENCODING_ADVICE = "name its encoding with --encoding (Excel on Windows often writes cp1252), or save it as UTF-8"


def read_prompts(path: str, column: str | None = None, encoding: str | None = None) -> Iterator[tuple[str, str]]:
    """Where each prompt of `path` (- for standard input) is, and its text without space around it."""
    name = _name_of(path)
    empty_count, first_empty = 0, 0
    for number, text in _numbered_prompts(path, column, encoding):
        if not text.strip():
            empty_count += 1
            first_empty = first_empty or number
        yield f"line {number} of {name}", text.strip()
    if empty_count:
        warnings.warn(
            f"{name} has empty prompts ({empty_count}, the first on line {first_empty}); each keeps its row in the "
            "output",
            stacklevel=1,
        )


def read_text(path: str) -> str:
    return "".join(line for _, line in _lines(path, None, "save it as UTF-8"))


def _name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def _numbered_prompts(path: str, column: str | None, encoding: str | None) -> Iterator[Line]:
    name, suffix = _name_of(path), Path(path).suffix.lower()
    advice = "it must be text, so export it as CSV" if suffix in _BINARY_SUFFIXES else _ENCODING_ADVICE
    rest = _lines(path, encoding, advice)
    start = next((line for line in rest if line[1].strip()), None)
    if start is None:
        return iter(())
    lines, first = itertools.chain([start], rest), start[1].strip()

    if suffix in _JSON_SUFFIXES or ((column is not None or suffix != ".txt") and _is_json_object(first)):
        return _from_json_lines(lines, name, column)
    if column is not None:
        return read_table(lines, name, column)
    if suffix in _TABLE_SUFFIXES:
        raise InputError(
            f"{name} is a table that starts {first[:60]!r}; name its prompts' column with --column, or if each "
            "line is a prompt, end the file's name in .txt"
        )
    return ((number, line) for number, line in lines if line.strip())


def _lines(path: str, encoding: str | None, advice: str) -> Iterator[Line]:
    name, number = _name_of(path), 0
    problem = f"{name} is not {encoding or 'UTF-8'} text"
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            # A byte order mark states the encoding. Excel's "Unicode Text" and PowerShell's > write one.
            is_utf16 = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, encoding or ("utf-16" if is_utf16 else "utf-8"))
            while line := text.readline(_MOST_CHARACTERS):
                number += 1
                if "\0" in line:
                    raise InputError(f"{problem} (line {number} has NUL bytes); {advice}")
                if len(line) == _MOST_CHARACTERS:
                    raise InputError(f"line {number} of {name} has millions of characters; put one prompt on each line")
                yield number, line.lstrip("\ufeff")  # files that were joined keep their marks
    except OSError as error:
        raise InputError(f"cannot read the prompts in {name}: {error.strerror}") from None
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is unknown; give a name such as cp1252 or utf-16") from None
    except UnicodeError:
        raise InputError(f"{problem} (on line {number + 1} or later); {advice}") from None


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
