"""Runs a function beside its caller, who may stop waiting for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(function: Callable[[], T]) -> Future[T]:
    """Unlike a pool's thread, this one does not keep the program from ending."""
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="meta-backend-call", daemon=True).start()
    return result
