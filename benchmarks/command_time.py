"""The whole time of a small `meta-backend encode` with warm caches: inline, and through Ray."""

import argparse
import statistics
import subprocess
import tempfile
import time

from benchmarks.machine import cpu_name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=["meta-backend"], help="installations to compare")
    parser.add_argument("--devices", nargs="+", default=["cpu", "2xcpu"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    samples = {(program, devices): [] for program in arguments.programs for devices in arguments.devices}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(1 + arguments.rounds):  # the first round warms the caches
            for (program, devices), seconds in samples.items():
                command = [program, "encode", "google/flan-t5-small", "a fox", "--devices", devices, "-o", "fox.npy"]
                start = time.perf_counter()
                subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=300)
                seconds.append(time.perf_counter() - start)
    print(cpu_name())
    for (program, devices), seconds in samples.items():
        print(f"{program} --devices {devices}: {statistics.median(seconds[1:]):.2f} s")


if __name__ == "__main__":
    main()
