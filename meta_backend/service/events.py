"""Server-sent events, in which OpenAI's routes stream their answers."""

from typing import Any

import orjson

EVENTS = "text/event-stream"


def event(**fields: Any) -> bytes:
    return b"data: " + orjson.dumps(fields) + b"\n\n"
