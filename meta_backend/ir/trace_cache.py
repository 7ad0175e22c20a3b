"""Keeps every graph that a user's function has been traced to."""

import hashlib
import io
import pickle
import zlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np

from meta_backend.ir.graph import Graph

_UNPACKED_GRAPHS = 64
_LEAST_SHARED_BYTES = 1024
_FASTEST = 1


class TraceCache:
    """A function may read variables that change later, so tracing it again could give another graph.

    No graph is ever dropped. All but the most recently added are compressed, and those share their equal constants.
    """

    def __init__(self) -> None:
        self._recent: OrderedDict[Hashable, Graph] = OrderedDict()
        self._packed: dict[Hashable, bytes] = {}
        self._constants: dict[bytes, bytes] = {}
        """Compressed, by the digest of their bytes."""

    def get(self, key: Hashable) -> Graph | None:
        if key not in self._packed:
            return self._recent.get(key)
        unpickler = _Unpickler(io.BytesIO(zlib.decompress(self._packed[key])))
        unpickler.constants = self._constants
        return unpickler.load()

    def add(self, key: Hashable, graph: Graph) -> None:
        self._recent[key] = graph
        if len(self._recent) > _UNPACKED_GRAPHS:
            oldest = next(iter(self._recent))
            pickler = _Pickler(file := io.BytesIO())
            pickler.constants = self._constants
            pickler.dump(self._recent[oldest])
            self._packed[oldest] = zlib.compress(file.getvalue(), _FASTEST)
            del self._recent[oldest]


class _Pickler(pickle.Pickler):
    constants: dict[bytes, bytes]

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, np.ndarray) or item.nbytes < _LEAST_SHARED_BYTES:
            return None
        data = item.tobytes()
        digest = hashlib.sha256(data).digest()
        if digest not in self.constants:
            self.constants[digest] = zlib.compress(data, _FASTEST)
        return digest, item.dtype.str, item.shape


class _Unpickler(pickle.Unpickler):
    constants: dict[bytes, bytes]

    def persistent_load(self, reference: Any) -> np.ndarray:
        digest, dtype, shape = reference
        return np.frombuffer(zlib.decompress(self.constants[digest]), dtype).reshape(shape)
