"""The table from ATen's ops to ours. Each module adds the entries for one kind of op."""

from meta_backend.frontends.torch.aten import indexing, layers, layout, pointwise, reductions, resampling  # noqa: F401
from meta_backend.frontends.torch.aten.table import TABLE

__all__ = ["TABLE"]
