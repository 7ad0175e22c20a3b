"""Refuses a LoRA that is aimed at a sharded encoder, before any of it is applied.

The check is put on diffusers' classes, since `from_pipe` and `components` hand an encoder to pipelines that we never
see. It does nothing for a pipeline without a sharded encoder.
"""

import contextvars
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from diffusers.loaders import lora_pipeline

from meta_backend.errors import InputError
from meta_backend.integrations.torch_encoder import ADAPTER_ADVICE, ShardedEncoder, sharded_encoders

# As diffusers, kohya-ss and ComfyUI name them.
_ENCODER_KEY = re.compile(r"(?:text_encoder(?:_(\d))?\.|(?:lora_)?te(\d)?[_.]|text_encoders\.)")
_protected: contextvars.ContextVar[Mapping[str, ShardedEncoder] | None] = contextvars.ContextVar("lora", default=None)
"""The sharded encoders of the pipeline for which this thread is reading a LoRA."""


class _GuardedReader:
    """Stands in for the class method `lora_state_dict`, which unlike this is not told its pipeline."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, pipeline: Any, kind: type | None = None) -> Callable[..., Any]:
        read = self._method.__get__(pipeline, kind)
        sharded = {} if pipeline is None else sharded_encoders(pipeline)
        if not sharded:
            return read

        @functools.wraps(read)
        def lora_state_dict(*arguments: Any, **options: Any) -> Any:
            token = _protected.set(sharded)
            try:
                return _checked(read(*arguments, **options))
            finally:
                _protected.reset(token)

        return lora_state_dict


def patch_lora_loading(pipeline: Any) -> None:
    _patch_file_reading()
    mixins = [each for each in vars(lora_pipeline).values() if isinstance(each, type)]
    for kind in (*mixins, *type(pipeline).__mro__):
        method = vars(kind).get("lora_state_dict")
        if method is not None and not isinstance(method, _GuardedReader):
            kind.lora_state_dict = _GuardedReader(method)  # type: ignore[attr-defined]


@functools.cache
def _patch_file_reading() -> None:
    """diffusers drops some text encoders' keys as it converts a LoRA, so they are looked for before that too."""
    if read := getattr(lora_pipeline, "_fetch_state_dict", None):
        lora_pipeline._fetch_state_dict = lambda *arguments, **options: _checked(read(*arguments, **options))


def _checked(result: Any) -> Any:
    """`result` is a LoRA's tensors, or a tuple that starts with them."""
    if not (sharded := _protected.get()):
        return result
    t5 = next((name for name, part in sharded.items() if part.card.architecture == "T5"), None)
    for key in result[0] if isinstance(result, tuple) else result:
        if match := _ENCODER_KEY.match(key):
            number = match[1] or match[2] or ("2" if "clip_g" in key else "1")
            numbered = "text_encoder" if number == "1" else f"text_encoder_{number}"
            # T5's number depends on the tool.
            target = t5 if re.search(r"encoder[._]block[._]", key) else numbered
            if target in sharded:
                raise InputError(f"this LoRA changes {target} ({key!r}), which is sharded; {ADAPTER_ADVICE}")
    return result
