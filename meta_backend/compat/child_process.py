"""Runs native code that may abort or hang in a Python of its own."""

import os
import subprocess
import sys
from collections.abc import Sequence


def run_child(command: Sequence[str], request: bytes, seconds: float) -> tuple[bytes, str]:
    """What it wrote before it ended or was ended, and its complaint."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    try:
        done = subprocess.run(command, input=request, capture_output=True, timeout=seconds, env=environment)
    except subprocess.TimeoutExpired as late:
        return late.stdout or b"", f"it took over {seconds:g} s"
    return done.stdout, done.stderr.decode(errors="replace").strip()
