"""Turns a LoRA's two matrices into a term that the devices add beside a weight, which stays as its file has it."""

import math

import torch

from meta_backend.frontends.torch.module_state import view_of
from meta_backend.runtime.adapter_weights import LowRank

Window = tuple[int, int, int]
"""The part of a fused weight that a LoRA is for: a dimension, a start and a length."""


def takes_side_terms(layer: torch.nn.Module) -> bool:
    if isinstance(layer, torch.nn.Conv2d):
        return layer.groups == 1 and layer.padding_mode == "zeros" and layer.dilation == (1, 1)
    return isinstance(layer, torch.nn.Linear)


def side_term(
    shape: torch.Size, up: torch.Tensor, down: torch.Tensor, scale: float, window: Window | None
) -> LowRank | None:
    """The term that adds `scale * up @ down` to a weight of that shape. None if they do not fit it."""
    dim, start, length = window or (0, 0, shape[0])
    if dim > 1:
        return None
    rank, part = len(down), [length if at == dim else size for at, size in enumerate(shape)]
    if up.numel() != part[0] * rank or down.numel() != rank * math.prod(part[1:]) or len(up) != part[0]:
        return None
    whole_up, whole_down = torch.zeros(shape[0], rank, *[1] * len(shape[2:])), torch.zeros(rank, *shape[1:])
    rows = whole_up.narrow(0, start, length) if dim == 0 else whole_up
    columns = whole_down.narrow(1, start, length) if dim == 1 else whole_down
    rows.copy_(up.reshape(rows.shape))
    columns.copy_(down.reshape(columns.shape))
    return LowRank(view_of("down", whole_down), view_of("up", whole_up), scale)
