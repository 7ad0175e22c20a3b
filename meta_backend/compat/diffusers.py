"""Every patch of diffusers, and every use of its private names. Importing this imports diffusers and torch.

The patches are put on diffusers' classes, since `from_pipe` and `components` hand an encoder to pipelines that we never
see. Each takes a hook, which decides what happens to one pipeline.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline
from diffusers.loaders import lora_pipeline

KeyCheck = Callable[[Iterable[str]], None]
"""Is given the names of a LoRA's tensors, and raises to refuse it."""
_key_check: contextvars.ContextVar[KeyCheck | None] = contextvars.ContextVar("lora", default=None)
"""The check of the pipeline for which this thread is reading a LoRA."""


@functools.cache
def patch_saving(to_save: Callable[[Any, Path], Any]) -> None:
    """Make `save_pretrained` save `to_save(pipeline, folder)` in the pipeline's place."""
    save = DiffusionPipeline.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        return save(to_save(self, Path(save_directory)), save_directory, *arguments, **options)

    DiffusionPipeline.save_pretrained = save_pretrained


def patch_lora_loading(pipeline: Any, check_for: Callable[[Any], KeyCheck | None]) -> None:
    """Have every pipeline check a LoRA before any of it is applied, if `check_for` gives that pipeline a check.

    `pipeline` is needed because its class may have a loader that diffusers does not list.
    """
    _patch_file_reading()
    mixins = [each for each in vars(lora_pipeline).values() if isinstance(each, type)]
    for kind in (*mixins, *type(pipeline).__mro__):
        method = vars(kind).get("lora_state_dict")
        if method is not None and not isinstance(method, _GuardedReader):
            kind.lora_state_dict = _GuardedReader(method, check_for)  # type: ignore[attr-defined]


@contextlib.contextmanager
def offloading_renewed(pipeline: Any) -> Iterator[None]:
    """For replacing parts of a pipeline. If it offloads its models, the new parts get the hooks too."""
    offloads = bool(getattr(pipeline, "_all_hooks", None))
    if offloads:
        pipeline.remove_all_hooks()
    yield
    if offloads:
        pipeline.enable_model_cpu_offload(device=pipeline._offload_device)


class _GuardedReader:
    """Stands in for the class method `lora_state_dict`, which unlike this is not told its pipeline."""

    def __init__(self, method: Any, check_for: Callable[[Any], KeyCheck | None]) -> None:
        self._method, self._check_for = method, check_for

    def __get__(self, pipeline: Any, kind: type | None = None) -> Callable[..., Any]:
        read = self._method.__get__(pipeline, kind)
        check = None if pipeline is None else self._check_for(pipeline)
        if check is None:
            return read

        @functools.wraps(read)
        def lora_state_dict(*arguments: Any, **options: Any) -> Any:
            token = _key_check.set(check)
            try:
                return _checked(read(*arguments, **options))
            finally:
                _key_check.reset(token)

        return lora_state_dict


@functools.cache
def _patch_file_reading() -> None:
    """diffusers drops some text encoders' keys as it converts a LoRA, so they are looked for before that too."""
    if read := getattr(lora_pipeline, "_fetch_state_dict", None):
        lora_pipeline._fetch_state_dict = lambda *arguments, **options: _checked(read(*arguments, **options))


def _checked(result: Any) -> Any:
    """`result` is a LoRA's tensors, or a tuple that starts with them."""
    if check := _key_check.get():
        check(result[0] if isinstance(result, tuple) else result)
    return result
