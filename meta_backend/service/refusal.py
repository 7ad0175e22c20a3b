"""Answers other than 200, in the form that OpenAI's clients read."""

import pydantic
from starlette.responses import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Problem(pydantic.BaseModel):
    message: str
    type: str


class ErrorBody(pydantic.BaseModel):
    error: Problem


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self._headers = status, headers

    def response(self) -> Response:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = str(self)[:1000].encode(errors="replace").decode()  # it may quote a caller's broken Unicode
        body = ErrorBody(error=Problem(message=message, type=kind)).model_dump_json()
        return Response(body, self.status, self._headers, "application/json")


def unavailable(message: str) -> Refusal:
    return Refusal(503, message, {"Retry-After": "1"})


class BrokenStream(Exception):
    """A failure after the status was sent."""
