"""The versions of NVIDIA's driver and libraries, and whether they suit each other and the card."""

import contextlib
import ctypes
from collections.abc import Callable
from pathlib import Path

from meta_backend.backends.cuda.cuda import cublas, driver, make, nvrtc
from meta_backend.compat.cuda_libraries import how_to_install, linked_toolkit
from meta_backend.errors import DeviceError

Version = tuple[int, ...]
_TURING = 75
_KERNEL_MODULE = Path("/proc/driver/nvidia/version")


def _driver() -> Version:
    """The newest CUDA that it runs."""
    number = make(driver.DriverGetVersion)
    return number // 1000, number % 1000 // 10


def _nvrtc() -> Version:
    nvrtc.Version(ctypes.byref(major := ctypes.c_int()), ctypes.byref(minor := ctypes.c_int()))
    return major.value, minor.value


def _nvrtc_targets() -> list[int]:
    nvrtc.GetSupportedArchs(targets := (ctypes.c_int * make(nvrtc.GetNumSupportedArchs))())
    return list(targets)


def _cublas() -> Version:
    parts = [ctypes.c_int() for _ in ("major", "minor", "patch")]
    for index, part in enumerate(parts):
        cublas.GetProperty(index, ctypes.byref(part))
    return tuple(part.value for part in parts)


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _described(read: Callable[[], Version]) -> str:
    try:
        return _dotted(read())
    except DeviceError:
        return "absent"


def installed() -> dict[str, str]:
    """All that can change which kernels work, and how fast they are."""
    versions = {"cuda-driver": _described(_driver), "nvrtc": _described(_nvrtc), "cublas": _described(_cublas)}
    with contextlib.suppress(OSError):  # WSL lacks it
        versions["nvidia-module"] = _KERNEL_MODULE.read_text().partition("\n")[0]
    return versions


def driver_mismatch() -> str | None:
    """Why ggml's build cannot run on this driver, if that is so."""
    toolkit, newest = linked_toolkit(), _driver()
    if toolkit is None or toolkit <= newest[0]:
        return None
    return (
        f"ggml-python was built with CUDA {toolkit}, and the driver runs only up to CUDA {_dotted(newest)}; "
        f"update the driver, or build ggml-python with the CUDA {newest[0]} toolkit"
    )


def card_mismatch(capability: int) -> str | None:
    """Why ggml's build or NVRTC cannot make code for a card, if that is so. `capability` is 90 for 9.0."""
    card = f"this card has compute capability {_dotted(divmod(capability, 10))}"
    toolkit = linked_toolkit()
    if toolkit and toolkit >= 13 and capability < _TURING:
        return f"{card}, which CUDA {toolkit} dropped; build ggml-python with the CUDA 12 toolkit"

    compiler, newest = _nvrtc(), _driver()
    found = f"the NVRTC that was found is from CUDA {_dotted(compiler)}"
    if compiler[0] > newest[0]:
        return f"{found}, and the driver runs only up to CUDA {_dotted(newest)}; {how_to_install('nvrtc')}"
    targets = _nvrtc_targets()
    if capability < min(targets):
        return f"{card}, and {found}, which dropped it; {how_to_install('nvrtc')}"
    if capability not in targets:
        return f"{card}, and {found}, which does not know it; install a newer one"
    return None
