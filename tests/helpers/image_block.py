"""A small network with what lies between the convolutions of ResNets and UNets."""

import numpy as np
import torch

import meta_backend as mb


def block(w, x, embedding, f=mb.ops):
    """`f` may also be `torch.nn.functional`."""
    h = f.silu(f.group_norm(f.conv2d(x, w["first"], w["bias"], padding=1) + embedding[:, :, None, None], 2))
    h = f.conv2d(h, w["mix"]) * w["scale"] + w["shift"]
    h = f.relu((h + f.conv2d(x, w["shortcut"], padding=1)) / 1)
    halves = [f.max_pool2d(h, 2), f.conv2d(h, w["mix"], stride=2)]
    if f is mb.ops:
        return f.conv2d(f.upsample(f.concatenate(halves, 1), 2), w["last"])
    return f.conv2d(f.interpolate(torch.cat(halves, 1), scale_factor=2), w["last"])


def seeded(channels, height, width):
    """The weights, the inputs, and PyTorch's result in float64."""
    rng = np.random.default_rng(0)
    shapes = {"mix": (channels, channels, 1, 1), "last": (channels + 1, 2 * channels, 3, 3), "bias": channels}
    shapes |= dict.fromkeys(("first", "shortcut"), (channels, 3, 3, 3))
    shapes |= dict.fromkeys(("scale", "shift"), (channels, 1, 1))
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    x, embedding = (rng.standard_normal(shape, np.float32) for shape in ((2, 3, height, width), (2, channels)))
    wide = {name: torch.tensor(array).double() for name, array in (weights | {"x": x, "embedding": embedding}).items()}
    expected = block(wide, wide["x"], wide["embedding"], torch.nn.functional)
    return weights, {"x": x, "embedding": embedding}, expected.numpy()
