"""Refuses a LoRA that is aimed at a sharded encoder."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from meta_backend.compat.diffusers import KeyCheck
from meta_backend.errors import InputError
from meta_backend.integrations.torch_encoder import ADAPTER_ADVICE, ShardedEncoder, sharded_encoders

# As diffusers, kohya-ss and ComfyUI name them.
_ENCODER_KEY = re.compile(r"(?:text_encoder(?:_(\d))?\.|(?:lora_)?te(\d)?[_.]|text_encoders\.)")


def lora_check_for(pipeline: Any) -> KeyCheck | None:
    """A pipeline without a sharded encoder needs none."""
    sharded = sharded_encoders(pipeline)
    return functools.partial(_check_keys, sharded) if sharded else None


def _check_keys(sharded: Mapping[str, ShardedEncoder], keys: Iterable[str]) -> None:
    t5 = next((name for name, part in sharded.items() if part.card.architecture == "T5"), None)
    for key in keys:
        if match := _ENCODER_KEY.match(key):
            number = match[1] or match[2] or ("2" if "clip_g" in key else "1")
            numbered = "text_encoder" if number == "1" else f"text_encoder_{number}"
            # T5's number depends on the tool.
            target = t5 if re.search(r"encoder[._]block[._]", key) else numbered
            if target in sharded:
                raise InputError(f"this LoRA changes {target} ({key!r}), which is sharded; {ADAPTER_ADVICE}")
