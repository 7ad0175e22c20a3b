"""What planning a model needs to know of a mesh's devices, whether they were measured, described or assumed."""

from collections.abc import Sequence
from typing import NamedTuple

from meta_backend.ir.dtypes import DType
from meta_backend.sharding.hardware import Hardware
from meta_backend.sharding.search.capacity import Limit


class MeshProfile(NamedTuple):
    hardware: Hardware
    limits: Sequence[Limit]
    rounded_types: frozenset[DType]
    """The types of weight whose matmuls round their activations, which may then cross between hosts in BF16."""
