"""Text files with one prompt on each line."""

import codecs
import io
import sys
from pathlib import Path

from meta_backend.errors import InputError


def read_prompts(path: str) -> list[str]:
    """The lines of `path` (- for standard input) that are not blank."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the prompts in {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    return [prompt for line in io.StringIO(text, newline=None) if (prompt := line.strip())]
