"""Progress on standard error: a bar on a terminal, and otherwise a line now and then."""

import contextlib
import time
from collections.abc import Iterator

import rich.progress
from rich.console import Console

from meta_backend.runtime.weight_store import Progress

_SECONDS_BETWEEN_LINES = 10
_SLOW_SECONDS = 900  # a CPU can take minutes for one batch


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    console, current, printed_at = Console(stderr=True), None, 0.0
    columns = (
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=_SLOW_SECONDS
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
