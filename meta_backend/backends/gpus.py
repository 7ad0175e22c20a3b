"""The GPUs that ggml's registry offers, and why one that is present may be missing from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meta_backend.backends.cuda import cuda
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError


class Kind(NamedTuple):
    registry: bytes
    library: str
    toolkit: str


KINDS = {
    "cuda": Kind(b"CUDA", "cuda", "the CUDA toolkit"),
    "rocm": Kind(b"ROCm", "hip", "ROCm"),
    "metal": Kind(b"MTL", "metal", "Xcode's tools"),
    "vulkan": Kind(b"Vulkan", "vulkan", "the Vulkan SDK"),
}


@dataclass(frozen=True)
class Gpu:
    name: str
    description: str
    handle: Pointer


def usable_gpus(kind: str | None = None) -> list[Gpu]:
    """Loads ggml only if it was built for a GPU."""
    if kind is None:
        return [gpu for each in KINDS for gpu in usable_gpus(each)]
    if not ggml.was_built_with(KINDS[kind].library):
        return []
    ggml.quieten()
    registry = gg.backend_reg_by_name(KINDS[kind].registry)
    handles = [
        gg.backend_reg_dev_get(registry, i) for i in range(gg.backend_reg_dev_count(registry) if registry else 0)
    ]
    return [Gpu(f"{kind}:{index}", gg.backend_dev_description(h).decode(), h) for index, h in enumerate(handles)]


def why_unusable(kind: str) -> str:
    """For when there is no usable GPU of that kind."""
    cards, (_, library, toolkit) = cuda.card_names() if kind == "cuda" else [], KINDS[kind]
    if not ggml.was_built_with(library):
        return (
            f"{f'{cards[0]} is present, but ' if cards else ''}ggml-python was built without {kind}; install "
            f'{toolkit} and run: CMAKE_ARGS="-DGGML_{library.upper()}=ON" pip install --force-reinstall --no-deps '
            "--no-cache-dir --no-binary ggml-python ggml-python==0.0.45"
        )
    if cards:
        return f"ggml cannot use {cards[0]}; its driver may be older than the toolkit that ggml-python was built with"
    return f"no {kind} GPU is visible; check its driver, and any VISIBLE_DEVICES variable"


def in_process_refusal(names: Sequence[str]) -> str | None:
    """Why one process cannot run these GPUs beside a user's program, if it cannot."""
    if len(names) > 1:
        return "each GPU needs a process of its own"
    if names and names[0].startswith("cuda:") and names[0] != "cuda:0":
        return "a process runs only its first CUDA GPU, which CUDA_VISIBLE_DEVICES chooses"
    return None


def require_gpu(name: str) -> Gpu:
    kind, ordinal = name.split(":")
    gpus = usable_gpus(kind)
    if not gpus:
        raise DeviceError(f"{name} was asked for, but {why_unusable(kind).replace(', but', ' and')}")
    if int(ordinal) >= len(gpus):
        raise DeviceError(f"{name} needs {int(ordinal) + 1} visible GPUs, but there are {len(gpus)}")
    return gpus[int(ordinal)]
