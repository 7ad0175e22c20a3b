"""Keeps the filters of images in panels, although to the planner they are dense weights.

Any program may read a dense weight as it is, so its pages are given back only while none has asked for that.
"""

import ctypes
import mmap
from collections.abc import Mapping

import numpy as np

from meta_backend.backends.cpu import kernels
from meta_backend.backends.cpu.filters import arrange_for_images, image_panels_shape, restore_from_panels
from meta_backend.backends.cpu.pages import advise, zeroed_pages
from meta_backend.backends.weights import Stored
from meta_backend.compat.ggml import gg
from meta_backend.ir.dtypes import F32, Shape
from meta_backend.ir.graph import Role, Value
from meta_backend.ir.primitives.fused import ImageConv
from meta_backend.sharding.program import Collective, Program

DENSE, PANELS = "dense", "panels"


def lay_out_filters(program: Program, weights: Mapping[Value, Stored]) -> None:
    """Give each dense weight the layouts in which `program` reads it. Those that it had stay valid."""
    read_as_filters = set[Value]()
    read_as_is = {*program.outputs.values(), *(step.source for step in program.steps if isinstance(step, Collective))}
    for node in program.nodes:
        for position, value in enumerate(node.inputs):
            readers = read_as_filters if isinstance(node.op, ImageConv) and position == 1 else read_as_is
            readers.add(value)
    for value in read_as_is & weights.keys():
        if value.role is Role.DENSE and DENSE not in weights[value].layouts:
            _keep_dense(weights[value], value.shape)
    for value in read_as_filters:
        if PANELS not in weights[value].layouts:
            _make_panels(weights[value], value.shape)


def _dense_memory(stored: Stored, shape: Shape) -> np.ndarray:
    return np.ctypeslib.as_array(ctypes.cast(gg.get_data(stored.address), ctypes.POINTER(ctypes.c_float)), shape)


def _planes(dense: np.ndarray) -> np.ndarray:
    """A view of filters as [frames, out, in, height, width]. Those of an image have one frame."""
    return dense[None] if dense.ndim == 4 else np.moveaxis(dense, 2, 0)


def _keep_dense(stored: Stored, shape: Shape) -> None:
    dense = _dense_memory(stored, shape)
    if PANELS in stored.layouts:
        for panels, plane in zip(stored.layouts[PANELS], _planes(dense), strict=True):
            restore_from_panels(panels, plane)
    stored.layouts[DENSE] = dense


def _make_panels(stored: Stored, shape: Shape) -> None:
    dense = _dense_memory(stored, shape)
    planes = _planes(dense)
    layout = (len(planes), *image_panels_shape(kernels.library(), planes.shape[1:]))
    panels = zeroed_pages(F32.nbytes(layout)).view(np.float32).reshape(layout)
    for plane, target in zip(planes, panels, strict=True):
        arrange_for_images(plane, target)
    stored.layouts[PANELS] = panels
    if DENSE not in stored.layouts:
        advise(dense.ctypes.data, dense.nbytes, mmap.MADV_DONTNEED)  # each weight has pages of its own
