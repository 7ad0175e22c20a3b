"""Says why a request to the Hugging Face hub failed, and what to do about it."""

import errno

from huggingface_hub import constants, errors

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.EFBIG)


def is_missing_file(error: BaseException) -> bool:
    """Whether the hub itself said that there is no such file. A mirror may say so with a bare 404."""
    cause = _cause(error)
    is_about_more = isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    return _status(cause) == 404 and not is_about_more


def describe_failure(error: BaseException, repository: str) -> str:
    cause = _cause(error)
    status = _status(cause)
    if isinstance(cause, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{repository}"
        return f"{repository} is gated; accept its terms at {page}, then {_LOG_IN}"
    if isinstance(cause, errors.RepositoryNotFoundError):
        return f"the hub has no public repository {repository}; check the name, or if it is private, {_LOG_IN}"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{repository} has no such revision; check what follows the @"
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set; run `meta-backend fetch` once without it"
    if status in (401, 403):
        return f"the hub refused access ({status}); {_LOG_IN}, with a token that may read {repository}"
    if status == 429:
        return f"the hub is limiting requests (429); try again in some minutes, or {_LOG_IN} for a higher limit"
    if status is not None:
        return f"the hub answered with error {status}; try again later"
    if isinstance(cause, OSError) and cause.errno in _DISK_ERRORS:
        return f"cannot write to {constants.HF_HUB_CACHE} ({cause.strerror}); fix that, or set HF_HUB_CACHE"
    detail = str(cause).strip().partition("\n")[0] or type(cause).__name__
    if isinstance(cause, errors.HFValidationError):
        return detail
    return f"the connection to {constants.ENDPOINT} failed ({detail}); check the network, and try again"


def _cause(error: BaseException) -> BaseException:
    """When it cannot ask the hub, the library looks in its cache, and reports only that the file is not there."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
