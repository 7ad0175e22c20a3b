"""An input whose owner converts it straight into the memory from which a device reads it."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from meta_backend.ir.dtypes import Shape


@dataclasses.dataclass(frozen=True)
class DeferredArray:
    """A float32 array that is not made yet. That spares a large input a copy, and the fresh pages for it."""

    shape: Shape
    write_to: Callable[[np.ndarray], object]
    """Fills an array of that shape. Any thread may call it, and more than once."""
    dtype: ClassVar[np.dtype] = np.dtype(np.float32)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def made(self) -> np.ndarray:
        self.write_to(array := np.empty(self.shape, self.dtype))
        return array
