"""Refuses a LoRA that is aimed at a sharded encoder, before any of it is applied.

diffusers drops some text encoders' keys as it converts a LoRA, so they are looked for in the file as it was read.
"""

import functools
import re
from collections.abc import Iterable
from typing import Any
from unittest import mock

from diffusers.loaders import lora_pipeline

from meta_backend.errors import InputError
from meta_backend.integrations.torch_encoder import ADAPTER_ADVICE, ShardedEncoder

# As diffusers, kohya-ss and ComfyUI name them.
_ENCODER_KEY = re.compile(r"(?:text_encoder(?:_(\d))?\.|(?:lora_)?te(\d)?[_.]|text_encoders\.)")


def guard_lora_loading(pipeline: Any) -> None:
    if not hasattr(pipeline, "lora_state_dict") or "lora_state_dict" in vars(pipeline):
        return
    convert = pipeline.lora_state_dict

    def checked(result: Any) -> Any:
        _check(pipeline, result[0] if isinstance(result, tuple) else result)
        return result

    @functools.wraps(convert)
    def lora_state_dict(*arguments: Any, **options: Any) -> Any:
        read = getattr(lora_pipeline, "_fetch_state_dict", lambda: None)
        with mock.patch.object(lora_pipeline, "_fetch_state_dict", lambda *a, **k: checked(read(*a, **k)), create=True):
            return checked(convert(*arguments, **options))

    pipeline.lora_state_dict = lora_state_dict


def _check(pipeline: Any, keys: Iterable[str]) -> None:
    sharded = {name: part for name, part in pipeline.components.items() if isinstance(part, ShardedEncoder)}
    t5 = next((name for name, part in sharded.items() if part._card.architecture == "T5"), None)
    for key in keys:
        if match := _ENCODER_KEY.match(key):
            number = match[1] or match[2] or ("2" if "clip_g" in key else "1")
            numbered = "text_encoder" if number == "1" else f"text_encoder_{number}"
            # T5's number depends on the tool.
            if (target := t5 if re.search(r"encoder[._]block[._]", key) else numbered) in sharded:
                raise InputError(f"this LoRA changes {target} ({key!r}), which is sharded; {ADAPTER_ADVICE}")
