"""Shows the steps of denoising and the time left, on standard error."""

import statistics
import sys
import time
from collections import deque

from meta_backend.cli.display import duration

_SECONDS_BETWEEN_LINES = 10
_REMEMBERED_STEPS = 9


class StepProgress:
    """A line that is rewritten on a terminal, and otherwise a new line now and then."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._seconds: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._done = 0
        self._called_at = time.monotonic()
        self._printed_at = -float("inf")
        self._is_line_open = False

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        is_new_step = done > self._done
        if is_new_step and self._done:  # the first step also loads the weights
            self._seconds.append((now - self._called_at) / (done - self._done))
        self._done = done
        self._called_at = now
        if not is_new_step:
            return

        line = f"step {done} of {total}"
        if self._seconds:
            each = statistics.median(self._seconds)
            line += f", {duration(each)} each"
            if done < total:
                line += f", {duration(each * (total - done))} left"
        if self._is_terminal:
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_line_open = True
        elif len(self._seconds) == 1 or done == total or now > self._printed_at + _SECONDS_BETWEEN_LINES:
            print(line, file=sys.stderr, flush=True)
            self._printed_at = now
        if done == total:
            self.end_line()

    def end_line(self) -> None:
        """Call this before anything else is printed."""
        if self._is_line_open:
            print(file=sys.stderr)
            self._is_line_open = False
