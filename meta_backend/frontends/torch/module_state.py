"""A module's parameters and buffers: which of them are weights for the devices, and where their data is."""

import ctypes
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from meta_backend.compat import torch as torch_compat
from meta_backend.compat.torch_export import version_of
from meta_backend.errors import InputError, ModelFileError
from meta_backend.frontends.torch.capture import Meta
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import named
from meta_backend.io.checkpoints.state_dict import match_names
from meta_backend.io.tensors.converted_tensor import Weight, read_floats
from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.ir.dtypes import BF16, F16, F32

_STORED_AS = {torch.float32: F32, torch.float16: F16, torch.bfloat16: BF16}
_SETTINGS = frozenset({bool, int, float, str})
_SAMPLES, _WORD = 8, 4
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def named_state(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A tied tensor comes under each of its names."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


class ModuleState:
    """The weights are the float parameters, and the float buffers that a checkpoint would hold.

    The other tensors, such as ids and cached tables, are constants of the graphs. No tensor is copied.
    """

    def __init__(self, module: torch.nn.Module, source: Checkpoint | Mapping[str, Weight] | None) -> None:
        """A mapping has weights that are known to fit, under the module's own names."""
        checkpoint = source if isinstance(source, Checkpoint) else None
        self._module, self._tensors = module, dict(named_state(module))
        if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
            raise InputError("TorchScript cannot be captured; give the module that it was made from")
        if any(map(torch.nn.parameter.is_lazy, self._tensors.values())):
            raise InputError("the module has lazy layers with no weights yet; call it once in PyTorch first")
        first_names: dict[int, str] = {}
        self.canonical = {name: first_names.setdefault(id(each), name) for name, each in self._tensors.items()}
        """For each name, the first one of the same tensor."""
        self.parameters = frozenset(name for name, _ in module.named_parameters())
        self.dtypes = frozenset(each.dtype for each in self._tensors.values())
        self.weights: dict[str, Weight] = dict(source) if isinstance(source, Mapping) else {}
        self._constants: dict[str, torch.Tensor] = {}

        saved = [name for name in self._tensors if torch_compat.is_saved(module, name)]
        from_file = self._read(checkpoint, saved) if checkpoint else set(self.weights)
        left = [name for name in dict.fromkeys(self.canonical.values()) if name not in from_file]
        absent = [name for name in left if self._tensors[name].is_meta]
        self._constants |= torch_compat.initial_buffers(module, [name for name in absent if name not in saved])
        _require_data([name for name in absent if name not in self._constants], saved, checkpoint)
        if checkpoint and (own := [name for name in left if name in self.parameters]):
            warnings.warn(f"{checkpoint.source} lacks {named(own)}, so the module's own values are used", stacklevel=4)
        for name in left:
            if name in saved and self._is_for_devices(name):
                self.weights[name] = view_of(name, self._tensors[name])
            elif name not in self._constants:
                self._constants[name] = self._tensors[name].detach().cpu()
        # An edit through `.data`, as when a LoRA is merged, leaves no other trace.
        flat = [each.data.reshape(-1) for each in self.weights.values() if isinstance(each, ArrayTensor)]
        self._samples = [_some_words(each) for each in flat if len(each) >= _WORD]

    def is_weight(self, name: str) -> bool:
        return self.canonical[name] in self.weights

    def meta(self, name: str) -> Meta:
        return Meta(tuple(self._tensors[name].shape), self._tensors[name].dtype)

    def value(self, name: str) -> torch.Tensor:
        """The tensor in the caller's process. A weight in a file is read now."""
        name = self.canonical[name]
        if name in self._constants:
            return self._constants[name]
        if isinstance(self.weights[name], ArrayTensor) and not self._tensors[name].is_meta:
            return self._tensors[name].detach().cpu()
        return torch.tensor(read_floats(self.weights[name]), dtype=self._tensors[name].dtype)

    def stamp(self) -> tuple[list[Any], list[Any]]:
        """Two summaries of the module as it is now. The first changes with what it does, the second with its data."""
        structure: list[Any] = []
        data: list[Any] = [each.tobytes() for each in self._samples]
        for part, tensors, hooks in torch_compat.walk(self._module):
            structure += [id(part), hooks, [each for each in vars(part).values() if type(each) in _SETTINGS]]
            structure += [(each.shape, each.dtype, each.device) for each in tensors]
            data += [(each.data_ptr(), version_of(each)) for each in tensors]
        return structure, data

    def _is_for_devices(self, name: str) -> bool:
        """A float64 buffer is a table that is meant to be exact."""
        tensor = self._tensors[name]
        is_exact = tensor.dtype is torch.float64 and name not in self.parameters
        return tensor.is_floating_point() and not is_exact and tensor.numel() > 0

    def _read(self, checkpoint: Checkpoint, saved: list[str]) -> set[str]:
        """Returns the names that the file has."""
        found: set[str] = set()
        renamed = torch_compat.current_names(self._module, checkpoint.names())
        for name, stored in match_names(checkpoint, renamed, saved, list(self._tensors)).items():
            name, tensor = self.canonical[name], self._tensors[name]
            if name in found:
                continue
            found.add(name)
            if self._is_for_devices(name):
                self.weights[name] = checkpoint.require(stored, tuple(tensor.shape), is_matrix=False)
            else:
                self._constants[name] = torch.tensor(checkpoint.array(stored, tuple(tensor.shape)), dtype=tensor.dtype)
        return found


def _some_words(data: np.ndarray) -> np.ndarray:
    """A view of a few places in some bytes."""
    words = data[: len(data) // _WORD * _WORD].view(np.uint32)
    return words[:: len(words) // _SAMPLES + 1]


def _require_data(absent: list[str], saved: list[str], checkpoint: Checkpoint | None) -> None:
    if (stored := [name for name in absent if name in saved]) and checkpoint:
        raise ModelFileError(
            f"{checkpoint.source} lacks {named(stored)}; its names, such as {checkpoint.names()[0]!r}, must be those "
            "of the module's state_dict()"
        )
    if stored:
        raise InputError(f"{named(stored)} is on the meta device; give weights= a file, a folder or a hub name")
    if absent:
        raise InputError(
            f"the buffer {named(absent)} is on the meta device, and no checkpoint holds it; build the module under "
            "accelerate's init_empty_weights(), which keeps buffers"
        )


def view_of(name: str, tensor: torch.Tensor) -> ArrayTensor:
    """A float tensor as a weight for the devices. It shares the tensor's memory where it can."""
    if tensor.layout is not torch.strided or type(tensor.data) is not torch.Tensor:
        raise InputError(
            f"{name!r} is a {type(tensor.data).__name__} with the layout {tensor.layout}, not a plain tensor; give the "
            "module in floats, and quantize= to shrink it"
        )
    tensor = tensor.detach().cpu()
    if tensor.dtype not in _STORED_AS:  # bfloat16 holds every FP8 number
        tensor = tensor.to(torch.bfloat16 if tensor.dtype.itemsize == 1 else torch.float32)
    return ArrayTensor.from_bytes(bytes_of(tensor), tuple(tensor.shape), _STORED_AS[tensor.dtype])


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """They share the tensor's memory if that is on the CPU and in order."""
    return _as_bytes(tensor.detach().cpu()).numpy()


def have_same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Of two tensors of one shape, type and device. Unlike `==`, it holds for NaNs, and stops at a difference."""
    first, second = _as_bytes(first), _as_bytes(second)
    if not first.is_cpu:
        return torch.equal(first, second)
    return not first.numel() or not _memcmp(first.data_ptr(), second.data_ptr(), first.numel())


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    in_order = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return in_order.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
