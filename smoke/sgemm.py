"""alpha * A @ B + beta * C in uneven tiles on a grid of devices, against numpy."""

import argparse
import math
import sys

import numpy as np
import psutil
from report import compare, exit_status

import meta_backend as mb

ALPHA, BETA = 1.5, -0.75
BYTES_PER_DEVICE = 300e6


def sgemm(w, a, b, c):
    return ALPHA * (a @ b) + BETA * c


def tiles(grid):
    """Each device has a band of A's rows, a band of B's columns, and the tile of C where they cross."""
    rows, columns = (mb.split(dim, ratios=[3 + at % 3 for at in range(size)]) for dim, size in enumerate(grid))
    return {"a": (rows, mb.MIRRORED), "b": (mb.MIRRORED, columns), "c": (rows, columns)}


def check(run, rng, m, k, n):
    a, b, c = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n), (m, n)))
    return compare(f"{m} x {k} x {n}", 2 * m * k * n, lambda: run(a, b, c), lambda: sgemm(None, a, b, c))


def main():
    roomy = psutil.virtual_memory().available > 12 * BYTES_PER_DEVICE
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", type=int, nargs=2, default=(2, 6) if roomy else (2, 2))
    parser.add_argument("--seed", type=int, default=int(np.random.default_rng().integers(1 << 30)))
    arguments = parser.parse_args()
    grid, rng = tuple(arguments.grid), np.random.default_rng(arguments.seed)
    print(f"a {grid[0]} x {grid[1]} grid of CPU devices, seed {arguments.seed}")
    with mb.Mesh(f"{math.prod(grid)}xcpu", grid=grid) as mesh:
        run = mesh.compile(sgemm, {}, tiles(grid))
        sizes = [(96, 363, 3072), *rng.integers(1, 500, (4, 3)).tolist()]
        return exit_status([check(run, rng, *each) for each in sizes])


if __name__ == "__main__":
    sys.exit(main())
