"""A program that does nothing until its parent ends. It stands in for the dashboard agent, which a raylet must have."""

import os
import time

if __name__ == "__main__":
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(1)
