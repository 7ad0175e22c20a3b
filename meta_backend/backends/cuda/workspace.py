"""The memory that a CUDA device needs beside weights and activations. Importing this loads no native code."""

from collections.abc import Collection

from meta_backend.ir.dtypes import F32, TensorType

STAGING_SLOTS = 3
"""For how many streamed weights there is room on the device at once."""
DECODING_SLOTS = 2
"""One weight is decoded while the one before it is multiplied by."""
MOST_DECODED_BYTES = 128 << 20
"""A larger weight is decoded in several pieces."""
MOST_PATCH_BYTES = 64 << 20
"""A convolution that runs as a matmul writes out this much of its patches at a time, among the activations."""


def scratch_bytes(matrices: Collection[TensorType], streamed: Collection[TensorType]) -> int:
    """For a device that multiplies by these `matrices`, of which some are `streamed` from host memory."""
    decoded = [F32.nbytes(matrix.shape) for matrix in matrices if matrix.dtype is not F32]
    staged = [matrix.dtype.nbytes(matrix.shape) for matrix in streamed]
    return DECODING_SLOTS * min(max(decoded, default=0), MOST_DECODED_BYTES) + STAGING_SLOTS * max(staged, default=0)
