"""Progress on standard error: a bar on a terminal, and otherwise a line now and then."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

import rich.progress
from rich.console import Console

from meta_backend.runtime.weight_store import Progress

_SECONDS_BETWEEN_LINES = 10
_SLOW_SECONDS = 900  # a CPU can take minutes for one batch


@contextlib.contextmanager
def show_progress(quiet_seconds: float = 0.0) -> Iterator[Progress]:
    """Nothing is shown of work that ends within `quiet_seconds`."""
    with contextlib.ExitStack() as stack:
        if not quiet_seconds:
            yield stack.enter_context(_shown())
            return
        lock, latest, shown = threading.Lock(), ("starting", 0, 0), list[Progress]()

        def start() -> None:
            with lock:
                shown.append(stack.enter_context(_shown(stream)))
                shown[0](*latest)

        def update(stage: str, done: int, total: int) -> None:
            nonlocal latest
            with lock:
                latest = stage, done, total
                for each in shown:
                    each(*latest)

        stream, timer = sys.stderr, threading.Timer(quiet_seconds, start)
        timer.start()
        try:
            yield update
        finally:
            timer.cancel()
            timer.join()


@contextlib.contextmanager
def _shown(stream: TextIO | None = None) -> Iterator[Progress]:
    console, current, printed_at = Console(stderr=True, file=stream), None, 0.0
    columns = (
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    with rich.progress.Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=_SLOW_SECONDS,
        # Another thread may be replacing these streams too.
        redirect_stdout=stream is None,
        redirect_stderr=stream is None,
    ) as bar:

        def update(stage: str, done: int, total: int) -> None:
            nonlocal current, printed_at
            if stage != current:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(stage, total=total or None, completed=done)
            if not console.is_terminal and (stage != current or time.monotonic() > printed_at + _SECONDS_BETWEEN_LINES):
                console.print(f"{stage}: {done / total:.0%}" if done else stage)
                printed_at = time.monotonic()
            current = stage
            bar.update(bar.task_ids[0], completed=done)

        yield update
