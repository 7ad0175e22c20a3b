"""safetensors files. The library checks sizes and offsets, but does not reveal the offsets."""

import json
from pathlib import Path

import safetensors

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints import signature
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.comfy_quant import add_quantized_layers
from meta_backend.io.tensors.lazy_tensor import file_stamp

# A whole diffusion pipeline has under 1 MB. The library's own limit takes gigabytes to parse.
_MOST_HEADER_BYTES = 4 << 20


def add_safetensors(checkpoint: Checkpoint, path: Path) -> None:
    if (kind := signature.identify(path)) != signature.SAFETENSORS:
        raise ModelFileError(f"{path} is mislabelled: it is {kind}, not {signature.SAFETENSORS}")
    stamp = file_stamp(path)
    try:
        with open(path, "rb") as file:
            if (header_bytes := int.from_bytes(file.read(8), "little")) > _MOST_HEADER_BYTES:
                raise ValueError(f"its header claims {header_bytes:,} bytes")
            with safetensors.safe_open(path, "numpy"):
                header = json.loads(file.read(header_bytes))
    except (safetensors.SafetensorError, ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is truncated or damaged ({error}); download it again") from None
    metadata = header.pop("__metadata__", None) or {}
    for name, entry in header.items():
        start = 8 + header_bytes + entry["data_offsets"][0]
        checkpoint.add(name, entry["dtype"], tuple(entry["shape"]), path, stamp, start)
    add_quantized_layers(checkpoint, metadata)
