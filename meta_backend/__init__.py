"""Run one model across several devices, with the same answer as on one.

The names in `__all__`, the three functions for pipelines and `__version__` are the whole public interface. They
load on first use, so that planning and the client import neither Ray nor ggml.
"""

import importlib
from typing import TYPE_CHECKING, Any

from meta_backend.errors import DeviceError, InputError, MetaBackendError, ModelFileError, PolicyError

if TYPE_CHECKING:
    from meta_backend import ops
    from meta_backend.api.mesh import Mesh
    from meta_backend.client.models import RemoteCodec, RemoteEncoder, RemoteModel, RemoteVoice, connect
    from meta_backend.integrations.pipelines import shard_pipeline as shard_pipeline
    from meta_backend.integrations.pipelines import sharded_parts as sharded_parts
    from meta_backend.integrations.pipelines import unshard_pipeline as unshard_pipeline
    from meta_backend.io.outputs.encoding import Encoding
    from meta_backend.io.tensors.quant_tensor import QuantTensor
    from meta_backend.sharding.placement import MIRRORED
    from meta_backend.sharding.policy.split_state import SplitState, TensorInfo, split
    from meta_backend.tasks.codec import Codec
    from meta_backend.tasks.loading import Model, load
    from meta_backend.tasks.text_encoder import TextEncoder
    from meta_backend.tasks.voice import Voice

    __version__: str

_HOMES = {
    "Mesh": "api.mesh",
    "QuantTensor": "io.tensors.quant_tensor",
    "MIRRORED": "sharding.placement",
    "SplitState": "sharding.policy.split_state",
    "TensorInfo": "sharding.policy.split_state",
    "split": "sharding.policy.split_state",
    "Encoding": "io.outputs.encoding",
    "connect": "client.models",
    "RemoteModel": "client.models",
    "RemoteEncoder": "client.models",
    "RemoteVoice": "client.models",
    "RemoteCodec": "client.models",
    "load": "tasks.loading",
    "Model": "tasks.loading",
    "TextEncoder": "tasks.text_encoder",
    "Voice": "tasks.voice",
    "Codec": "tasks.codec",
    # These are not in __all__, or `import *` would need diffusers.
    "shard_pipeline": "integrations.pipelines",
    "sharded_parts": "integrations.pipelines",
    "unshard_pipeline": "integrations.pipelines",
}

__all__ = [
    "MIRRORED",
    "Codec",
    "DeviceError",
    "Encoding",
    "InputError",
    "Mesh",
    "MetaBackendError",
    "Model",
    "ModelFileError",
    "PolicyError",
    "QuantTensor",
    "RemoteCodec",
    "RemoteEncoder",
    "RemoteModel",
    "RemoteVoice",
    "SplitState",
    "TensorInfo",
    "TextEncoder",
    "Voice",
    "connect",
    "load",
    "ops",
    "split",
]


def _find(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("meta-backend")
    if name == "ops":
        return importlib.import_module(f"{__name__}.ops")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


if not TYPE_CHECKING:  # or type checkers would accept any name, such as mb.laod
    __getattr__ = _find


def __dir__() -> list[str]:
    return __all__
