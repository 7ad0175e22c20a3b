"""A convolution split by output rows, a max-pool, and a dense layer split on its inner axis, against numpy."""

import argparse
import sys

import numpy as np
from report import compare, exit_status

import meta_backend as mb

BATCH, SIDE, CHANNELS, FILTERS, TAPS, CLASSES = 8, 62, 3, 32, 5, 10
SHAPES = {
    "filters": (FILTERS, CHANNELS, TAPS, TAPS),
    "bias": (FILTERS,),
    "dense": (CLASSES, FILTERS * (SIDE // 2) ** 2),
}


def cnn(w, images):
    features = mb.ops.relu(mb.ops.conv2d(images, w["filters"], w["bias"], padding=TAPS // 2))
    return mb.ops.linear(mb.ops.max_pool2d(features, 2).reshape(BATCH, -1), w["dense"])


def in_numpy(w, images):
    padded = np.pad(images, [(0, 0)] * 2 + [(TAPS // 2, TAPS // 2)] * 2)
    patches = np.lib.stride_tricks.sliding_window_view(padded, (TAPS, TAPS), (2, 3))
    features = np.maximum(np.tensordot(patches, w["filters"], ((1, 4, 5), (1, 2, 3))) + w["bias"], 0)
    pooled = features.reshape(BATCH, SIDE // 2, 2, SIDE // 2, 2, FILTERS).max((2, 4))
    return pooled.transpose(0, 3, 1, 2).reshape(BATCH, -1) @ w["dense"].T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="?", default="2xcpu")
    rng = np.random.default_rng(0)
    w = {name: rng.standard_normal(shape, np.float32) / 10 for name, shape in SHAPES.items()}
    images = rng.standard_normal((BATCH, CHANNELS, SIDE, SIDE), np.float32)
    flops = 2 * BATCH * (SIDE**2 * w["filters"].size + w["dense"].size)
    with mb.Mesh(parser.parse_args().devices) as mesh:
        run = mesh.compile(cnn, w, {"images": mb.split(2), "dense": mb.split(1)})
        print(run.explain(images))
        return exit_status([compare("the CNN", flops, lambda: run(images), lambda: in_numpy(w, images))])


if __name__ == "__main__":
    sys.exit(main())
