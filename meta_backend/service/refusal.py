"""Answers other than 200, in the form that OpenAI's clients read."""

import contextlib
from collections.abc import Iterator

import pydantic
from starlette.responses import Response

from meta_backend.errors import InputError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
_MOST_CHARACTERS = 1000


class Problem(pydantic.BaseModel, use_attribute_docstrings=True):
    message: str
    type: str
    param: str | None
    """The field of the request that is at fault, if one is."""
    code: str | None
    """OpenAI's name for the cause, such as `model_not_found`, if there is one."""


class ErrorBody(pydantic.BaseModel):
    error: Problem


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        headers: dict[str, str] | None = None,
        *,
        param: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self._headers = status, headers
        self._param = param
        self._code = code or _CODES.get(status)

    def response(self) -> Response:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        param = self._param and _quotable(self._param)
        problem = Problem(message=_quotable(str(self)), type=kind, param=param, code=self._code)
        return Response(ErrorBody(error=problem).model_dump_json(), self.status, self._headers, "application/json")


def _quotable(text: str) -> str:
    """It may hold a caller's broken Unicode."""
    return text[:_MOST_CHARACTERS].encode(errors="replace").decode()


def unavailable(message: str) -> Refusal:
    return Refusal(503, message, {"Retry-After": "1"})


def invalid(param: str, message: str, code: str = "invalid_value") -> Refusal:
    return Refusal(422, message, param=param, code=code)


@contextlib.contextmanager
def checking(param: str) -> Iterator[None]:
    """Blames an InputError on this field of the request."""
    try:
        yield
    except InputError as error:
        raise invalid(param, str(error)) from None


class UnknownSpeaker(InputError):
    """Tells the gateway that a replica refused the `voice` of a request, rather than its text."""


class InvalidField(InputError):
    """Tells the gateway which field of a request a replica refused, if it is one alone."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class BrokenStream(Exception):
    """A failure after the status was sent."""
