"""Rotary positions: how fast each pair of a head turns."""

from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from meta_backend import ops
from meta_backend.io.checkpoints.settings import Settings, keys
from meta_backend.ir.tracing import Tensor


class Rotation(Settings):
    """The `rope_parameters` of transformers."""

    # Text has the same position on every axis of M-RoPE, which makes it the default kind.
    HARMLESS = ("mrope_*", "interleaved")

    kind: Literal["default", "none", "mrope", "linear", "llama3"] = keys("rope_type", "type", default="default")
    rope_theta: PositiveFloat
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveFloat = 8192

    def frequencies(self, head_dim: int) -> np.ndarray:
        plain = self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
        if self.kind != "llama3":
            return plain / (self.factor if self.kind == "linear" else 1)
        # Pairs that turn little within the original context are slowed down, and the quick ones are not.
        revolutions = self.original_max_position_embeddings * plain / (2 * np.pi)
        kept = np.interp(revolutions, (self.low_freq_factor, self.high_freq_factor), (0, 1))
        return np.asarray(plain * (kept + (1 - kept) / self.factor))


def tables(positions: np.ndarray, frequencies: np.ndarray, like: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines for states of [positions, heads, width]. The angles are rounded to F32, as in training."""
    angles = np.outer(positions.astype(np.float32), frequencies.astype(np.float32))[:, None]
    return ops.asarray(np.cos(angles), like), ops.asarray(np.sin(angles), like)
