"""The package's C library, in the best build for this CPU. The structures mirror csrc/kernels.h."""

import ctypes
import functools
import importlib.metadata
import os
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int32, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from meta_backend.errors import DeviceError
from meta_backend.ir.passes.fusion import MOST_CHAIN_OPERANDS, MOST_CHAIN_STEPS, MOST_PROJECTIONS

BUILDS = ("avx512", "avx2", "generic")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


def array_of(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


class Workspace(ctypes.Structure):
    _fields_ = (("base", c_void_p), ("stride", c_int64))


class PackJob(ctypes.Structure):
    _fields_ = _fields(c_void_p, "engine x out") + _fields(c_int64, "tokens depth")


class Epilogue(ctypes.Structure):
    _fields_ = _fields(c_void_p, "bias scale shift residual") + _fields(c_int64, "shift_rows activation")


class MatmulPart(ctypes.Structure):
    _fields_ = (("panels", c_void_p), ("type", c_int64), ("rows", c_int64), ("out", c_void_p))


class MatmulJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "engine packed"),
        *_fields(c_int64, "tokens depth n_parts"),
        *_fields(c_int32, "gate n_epilogues"),
        ("parts", MatmulPart * MOST_PROJECTIONS),
        ("scratch", c_void_p),
        ("next", c_int64),
        ("epilogues", Epilogue * MOST_PROJECTIONS),
        ("addend", c_void_p),
    )


class BlasJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "sgemm to_float weight x out"),
        *_fields(c_int64, "tokens depth rows row_bytes panel_rows"),
        ("scratch", c_void_p),
    )


class BatchedJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "sgemm a b out"),
        *_fields(c_int64, "rows columns depth transposed"),
        ("batches", c_int64 * 2),
        ("strides", c_int64 * 4),
    )


class Conv2dJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "sgemm x weight out"),
        *_fields(c_int64, "batch groups channels filters"),
        *_fields(c_int64 * 2, "image result taps stride dilation before"),
        ("scratch", c_void_p),
        ("next", c_int64),
    )


class ImageConvJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x panels out"),
        *_fields(c_int64, "batch channels filters"),
        *_fields(c_int64 * 2, "image result taps stride dilation before"),
        *_fields(c_int64, "unit blocks shares"),
        ("epilogue", Epilogue),
        ("scratch", c_void_p),
        ("next", c_int64),
    )


class ChainStep(ctypes.Structure):
    _fields_ = (("code", c_int64), ("operands", c_int64 * 3), ("parameter", c_double))


class ChainJob(ctypes.Structure):
    _fields_ = (
        ("operands", c_void_p * MOST_CHAIN_OPERANDS),
        ("out", c_void_p),
        ("sizes", c_int64 * 4),
        ("strides", c_int64 * 4 * MOST_CHAIN_OPERANDS),
        ("types", c_int64 * MOST_CHAIN_OPERANDS),
        *_fields(c_int64, "n_operands out_type n_steps"),
        ("steps", ChainStep * MOST_CHAIN_STEPS),
    )


class SliceRun(ctypes.Structure):
    _fields_ = _fields(c_int64, "offset start step")


class SliceJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "first second out"),
        ("runs", ctypes.POINTER(SliceRun)),
        *_fields(c_int64, "n_runs outer inner first_size second_size element_bytes fill_bits"),
    )


class TransposeJob(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "x out") + _fields(c_int64 * 4, "sizes reads writes") + _fields(c_int64, "element_bytes")
    )


class ScanJob(ctypes.Structure):
    _fields_ = _fields(c_void_p, "x out") + _fields(c_int64, "outer length inner largest integers")


class SumJob(ctypes.Structure):
    _fields_ = _fields(c_void_p, "x centre out") + _fields(c_int64, "outer length inner")


class PoolJob(ctypes.Structure):
    _fields_ = _fields(c_void_p, "x out") + _fields(c_int64, "outer length inner count size stride before largest")


class AttentionBlock(ctypes.Structure):
    _fields_ = _fields(c_int64, "first_query queries first_key keys position")


class AttentionJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "query key value mask relative_bias relative_keys relative_values out"),
        ("blocks", ctypes.POINTER(AttentionBlock)),
        *_fields(c_int64, "n_blocks most_queries batch queries keys heads group width value_width"),
        ("mask_strides", c_int64 * 3),
        *_fields(c_int64, "bias_reach embedding_reach before after"),
        *_fields(c_double, "scale blind"),
        ("scratch", c_void_p),
        ("next", c_int64),
    )


class ConvJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "panels x frequency gain bias first_term second_term out"),
        *_fields(c_int64, "length rows channels filters taps dilation padding activation"),
        ("slope", c_double),
        ("scratch", c_void_p),
        ("next", c_int64),
    )


class LookupJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "to_float ids table out"),
        ("held", ctypes.POINTER(c_int64)),
        *_fields(c_int64, "runs count width row_bytes"),
    )


class NormJob(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "x gain bias out"), *_fields(c_int64, "rows width"), ("eps", c_double))


class KeepNanJob(ctypes.Structure):
    _fields_ = _fields(c_void_p, "x out") + _fields(c_int64, "tokens depth rows")


class RopeJob(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x cos sin out"),
        *_fields(c_int64 * 3, "sizes strides"),
        *_fields(c_int64, "width entries interleaved"),
    )


class CombinePiece(ctypes.Structure):
    _fields_ = (
        ("out", c_void_p),
        ("sources", ctypes.POINTER(c_void_p)),
        *_fields(c_int64, "n_sources rows width out_stride source_stride"),
    )


class CombineJob(ctypes.Structure):
    _fields_ = (("pieces", ctypes.POINTER(CombinePiece)), ("n_pieces", c_int64))


_SIGNATURES: dict[str, tuple[type | None, ...]] = {
    "mb_runs_build": (c_int64, c_char_p),
    "mb_engine": (c_void_p, c_char_p),
    "mb_supports": (c_int64, c_void_p, c_int64),
    "mb_panel_rows": (c_int64,),
    "mb_panel_bytes": (c_int64, c_int64, c_int64),
    "mb_repack": (None, c_int64, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "mb_packed_bytes": (c_int64, c_void_p, c_int64, c_int64),
    "mb_matmul_scratch": (c_int64, c_void_p),
    "mb_attention_scratch": (c_int64, c_void_p),
    "mb_chain_code": (c_int64, c_char_p),
    "mb_conv_scratch": (c_int64, c_int64),
    "mb_conv_points": (c_int64, c_int64),
    "mb_conv2d_scratch": (c_int64,),
    "mb_conv_channel_step": (c_int64,),
    "mb_image_conv_scratch": (c_int64, c_void_p),
    "mb_post": (None, c_void_p, c_uint32),
    "mb_wait": (c_int64, c_void_p, c_int64, c_int64, c_uint32, c_double),
}


def build_path(build: str) -> Path:
    path = Path(__file__).with_name(f"kernels_{build}.so")
    if not path.exists():
        # These sources are a checkout's: an editable install, or a program or Ray worker started inside it.
        for installed in importlib.metadata.distributions(name="meta-backend"):
            if (built := Path(str(installed.locate_file(f"meta_backend/backends/cpu/{path.name}")))).exists():
                return built
    return path


@functools.cache
def open_library(path: Path) -> ctypes.CDLL:
    try:
        opened = ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(f"the package's C kernels cannot be loaded ({error}); run `pip install -e .`") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(opened, name)
        function.restype, function.argtypes = result, arguments
    return opened


def runnable_builds() -> list[str]:
    return [build for build in BUILDS if open_library(build_path("generic")).mb_runs_build(build.encode())]


@functools.cache
def chosen_build() -> str:
    runnable = runnable_builds()
    build = os.environ.get("META_BACKEND_ISA") or runnable[0]
    if build not in runnable:
        raise DeviceError(f"META_BACKEND_ISA is {build!r}, but this CPU runs only {', '.join(runnable)}")
    return build


@functools.cache
def library() -> ctypes.CDLL:
    return open_library(build_path(chosen_build()))


@functools.cache
def op_address(name: str) -> int | None:
    return ctypes.cast(getattr(library(), f"mb_{name}"), c_void_p).value


@functools.cache
def engine_address(name: str) -> int | None:
    """None if this CPU lacks the engine's instructions."""
    return library().mb_engine(name.encode())
