"""A program that ends the given processes as soon as its standard input closes or gets a byte.

When a driver is killed, Linux ends Ray's main processes with it, but Ray's agents then spend a minute
trying to report that. It imports nothing of the package, and runs as a script.
"""

import contextlib
import sys

import psutil

if __name__ == "__main__":
    # These objects know their process's start time, so a reused pid is never hit.
    processes = []
    for pid in sys.argv[1:]:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read(1)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
