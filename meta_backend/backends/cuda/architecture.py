"""What the GPU's generation offers. Importing this loads no native code."""

import functools
import os
from typing import NamedTuple

from meta_backend.backends.cuda import cuda
from meta_backend.errors import DeviceError

TURING, AMPERE, ADA, HOPPER = 75, 80, 89, 90
VARIABLE = "META_BACKEND_CUDA_ARCH"
"""It makes a card take the paths of an older one, such as 75, so that those can be tested."""

# Cards for data centres have more. No kernel that they share with the others needs it.
_TURING_SHARED_BYTES, _SHARED_BYTES = 64 << 10, 99 << 10


class Architecture(NamedTuple):
    capability: int
    """90 stands for a compute capability of 9.0."""
    is_forced: bool = False
    """The card is a later one, whose driver translates the kernels."""

    @property
    def has_bf16(self) -> bool:
        return self.capability >= AMPERE

    @property
    def has_fp8(self) -> bool:
        return self.capability >= ADA

    @property
    def has_wgmma(self) -> bool:
        return self.capability == HOPPER and not self.is_forced

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one block may use."""
        return _SHARED_BYTES if self.capability >= AMPERE else _TURING_SHARED_BYTES


@functools.cache
def current() -> Architecture:
    """That of the first visible GPU."""
    own, forced = cuda.compute_capability(), os.environ.get(VARIABLE, "").removeprefix("sm_")
    if not forced or forced == str(own):
        return Architecture(own)
    if not forced.isdecimal() or not TURING <= int(forced) < own:
        raise DeviceError(f"{VARIABLE} is {forced!r}; unset it, or give a compute capability from {TURING} to {own}")
    return Architecture(int(forced), is_forced=True)
