"""Writes ComfyUI's int8 and NVFP4 layouts. Nothing here uses the package."""

import json

import numpy as np
import torch

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_H4 = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2


def int8(weight, per_row=True, group=0):
    """The layer's tensors, its note, and the weight that they stand for."""
    rotation = np.ones((1, 1))
    while len(rotation) < group:
        rotation = np.kron(rotation, _H4)

    def rotated(matrix):
        return (matrix.reshape(-1, len(rotation)) @ rotation).reshape(matrix.shape)

    values = rotated(weight.double().numpy())
    scale = np.float32(np.abs(values).max(1, keepdims=True) if per_row else np.abs(values).max()) / np.float32(127)
    codes = np.rint(values / scale)
    tensors = {"weight": torch.tensor(codes, dtype=torch.int8), "weight_scale": torch.tensor(scale)}
    note = {"format": "int8_tensorwise"} | ({"convrot": True, "convrot_groupsize": group} if group else {})
    return tensors, note, torch.tensor(rotated(codes * scale)).float()


def nvfp4(weight):
    """The same as `int8` gives."""
    rows, columns = weight.shape
    blocks = weight.reshape(rows, -1, 16)
    overall = weight.abs().max() / (448 * 6)
    block_scales = (blocks.abs().amax(2) / 6 / overall).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    steps = (block_scales.float() * overall).numpy()[..., None]
    scaled = blocks.numpy() / steps
    nearest = np.abs(np.abs(scaled)[..., None] - _E2M1).argmin(-1)
    codes = (nearest + 8 * (scaled < 0)).reshape(rows, columns)

    # cuBLAS documents where each scale lies, in tiles of 128 rows and 4 columns.
    tiles_down, tiles_across = -(-rows // 128), -(-columns // 64)
    row, column = np.indices(block_scales.shape)
    place = (row // 128 * tiles_across + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    tiled = np.zeros((tiles_down * 128, tiles_across * 4), np.uint8)
    tiled.flat[place] = block_scales.view(torch.uint8).numpy()

    tensors = {
        "weight": torch.tensor(codes[:, ::2] * 16 + codes[:, 1::2], dtype=torch.uint8),
        "weight_scale": torch.tensor(tiled).view(torch.float8_e4m3fn),
        "weight_scale_2": overall,
        "input_scale": torch.tensor(0.1),
    }
    values = np.sign(scaled) * _E2M1[nearest] * steps
    return tensors, {"format": "nvfp4"}, torch.tensor(values).reshape(rows, columns).float()


def note_tensor(note):
    return torch.tensor(list(json.dumps(note).encode()), dtype=torch.uint8)


def with_layout(tensors, layout):
    """The file's tensors, and the values that they stand for. Each matrix whose rows fit 64 gets the layout."""
    stored, values = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.ndim == 2 and tensor.shape[1] % 64 == 0:
            parts, note, values[name] = layout(tensor)
            parts["comfy_quant"] = note_tensor(note)
            stored |= {name.removesuffix("weight") + kind: part for kind, part in parts.items()}
    return stored, values
