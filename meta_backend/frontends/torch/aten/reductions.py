"""The ops that combine elements along dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from meta_backend import ops
from meta_backend.frontends.torch.aten.layout import along
from meta_backend.frontends.torch.aten.pointwise import as_float, as_truth
from meta_backend.frontends.torch.aten.table import Site, translates
from meta_backend.ir.tensor import Tensor

Dims = int | Sequence[int] | None


def _dims(x: Tensor, dims: Dims) -> list[int]:
    """In ATen an empty list means all of them, and a scalar has a dimension 0."""
    given = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [dim % x.ndim for dim in given] if x.ndim else []


def _in_result_type(site: Site, x: Tensor) -> Tensor:
    return x.astype("float32" if site.dtype.is_floating_point else "bool" if site.dtype is torch.bool else "int32")


@translates("sum.dim_IntList")
def _sum(site: Site, x: Tensor, dims: Dims, *_: Any) -> Tensor:
    return ops.sum(_in_result_type(site, x), _dims(x, dims), keepdims=True).reshape(site.shape)


@translates("mean.dim")
def _mean(site: Site, x: Tensor, dims: Dims, *_: Any) -> Tensor:
    return ops.mean(x, _dims(x, dims), keepdims=True).reshape(site.shape)


@translates("prod.dim_int")
def _prod(site: Site, x: Tensor, dim: int, *_: Any) -> Tensor:
    """Each round multiplies one half by the other."""
    x = _in_result_type(site, x.reshape(x.shape or 1))
    if not x.shape[dim]:
        return ops.asarray(np.ones(site.shape), x)
    while (half := x.shape[dim] // 2) > 0:
        low, high, odd = ops.split(x, [half, 2 * half], dim)
        x = ops.concatenate([low * high, odd], dim)
    return along(x, dim, 0).reshape(site.shape)


translates("sum")(lambda site, x, dtype: _sum(site, x, None))
translates("mean")(lambda site, x, dtype: _mean(site, x, None))
translates("prod")(lambda site, x, dtype: _prod(site, x.flatten(), 0))


@translates("amax max")
def _amax(site: Site, x: Tensor, dims: Dims = None, *_: Any) -> Tensor:
    return ops.max(x, _dims(x, dims), keepdims=True).reshape(site.shape)


@translates("amin min")
def _amin(site: Site, x: Tensor, dims: Dims = None, *_: Any) -> Tensor:
    return ops.min(x, _dims(x, dims), keepdims=True).reshape(site.shape)


@translates("any any.dim any.dims")
def _any(site: Site, x: Tensor, dims: Dims = None, *_: Any) -> Tensor:
    chosen = [] if dims == [] else _dims(x, dims)
    return (ops.sum(as_truth(x), chosen, keepdims=True) > 0).reshape(site.shape)


@translates("argmax")
def _argmax(site: Site, x: Tensor, dim: int | None, *_: Any) -> Tensor:
    return ops.argmax(x, dim if x.ndim else None).reshape(site.shape)


@translates("argmin")
def _argmin(site: Site, x: Tensor, dim: int | None, *_: Any) -> Tensor:
    return _argmax(site, -1 - x if x.dtype == "int32" else -x, dim)


translates("max.dim")(lambda site, x, dim, keepdim: (_amax(site, x, dim), _argmax(site, x, dim)))
translates("min.dim")(lambda site, x, dim, keepdim: (_amin(site, x, dim), _argmin(site, x, dim)))


@translates("var.correction")
def _var(site: Site, x: Tensor, dims: Dims, correction: float | None, *_: Any) -> Tensor:
    chosen = _dims(x, dims)
    freedom = max(math.prod(x.shape[dim] for dim in chosen) - (1 if correction is None else correction), 0)
    squares = ops.square(x - ops.mean(x, chosen, keepdims=True))
    return (ops.sum(squares, chosen, keepdims=True) / freedom).reshape(site.shape)


translates("var.dim")(lambda site, x, dims, is_unbiased, keepdim: _var(site, x, dims, int(is_unbiased)))
translates("var_mean.correction")(lambda site, x, dims, *rest: (_var(site, x, dims, *rest), _mean(site, x, dims)))


@translates("linalg_vector_norm")
def _vector_norm(site: Site, x: Tensor, order: float, dims: Dims, *_: Any) -> Tensor:
    if math.isinf(order):
        return (_amax if order > 0 else _amin)(site, abs(x), dims)
    if order in (0, 1):
        return _sum(site, abs(x) if order else x != 0, dims)
    return _sum(site, x * x if order == 2 else abs(x) ** order, dims) ** (1 / order)


@translates("cumsum")
def _cumsum(site: Site, x: Tensor, dim: int, *_: Any) -> Tensor:
    return ops.cumsum(_in_result_type(site, x), dim if x.ndim else None).reshape(site.shape)


@translates("_softmax softmax.int")
def _softmax(site: Site, x: Tensor, dim: int, *_: Any) -> Tensor:
    return ops.softmax(as_float(x).reshape(x.shape or 1), dim).reshape(site.shape)


@translates("_log_softmax log_softmax.int")
def _log_softmax(site: Site, x: Tensor, dim: int, *_: Any) -> Tensor:
    return ops.log_softmax(as_float(x).reshape(x.shape or 1), dim).reshape(site.shape)
