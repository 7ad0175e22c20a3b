"""Every patch of diffusers, and every use of its private names. Importing this imports diffusers and torch.

The patches are put on diffusers' classes, since `from_pipe` and `components` hand an encoder to pipelines that we never
see. Each takes a hook, which decides what happens to one pipeline.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from diffusers import DiffusionPipeline
from diffusers.loaders import lora_pipeline

from meta_backend.errors import InputError


class LoraCheck(NamedTuple):
    """Each is given a LoRA's tensors by name, and raises to refuse it."""

    as_stored: Callable[[Mapping[str, Any]], None]
    as_converted: Callable[[Mapping[str, Any]], dict[str, Any]]
    """Is asked once diffusers has renamed them for its own modules. It returns them under the names to load."""


_key_check: contextvars.ContextVar[LoraCheck | None] = contextvars.ContextVar("lora", default=None)
"""The check of the pipeline for which this thread is reading a LoRA."""

_MOST_QUOTED = 200
OUTER_FORWARD = frozenset({"forward", "_old_forward", "_hf_hook"})
"""The attributes by which we and accelerate's offloading take over a module's forward."""
NOT_CAPTURED = OUTER_FORWARD | {
    "_sharded",
    "save_pretrained",
    "_diffusers_hook",
    "peft_config",
    "_hf_peft_config_loaded",
}
"""The attributes that we, offloading and LoRA loading put on a module, and that its own forward does not read."""


def in_stable_order(module: Any) -> None:
    """diffusers lists a config's defaults from a set, which would give each process another capture."""
    if defaults := getattr(module, "_internal_dict", {}).get("_use_default_values"):
        defaults.sort()


def lora_parts(pipeline: Any) -> dict[str, Any]:
    """The parts into which a pipeline loads LoRAs, by name. Some may be None."""
    return {name: getattr(pipeline, name, None) for name in getattr(pipeline, "_lora_loadable_modules", ())}


def skip_remaining_steps(pipeline: Any) -> None:
    """For a callback. The pipeline goes on to decode what it has."""
    pipeline._interrupt = True


def hook_names(module: Any) -> list[str]:
    """Of the hooks by which diffusers changes this one module's forward, such as those of its step caches."""
    registry = vars(module).get("_diffusers_hook")
    return list(registry.hooks) if registry else []


def rebuild_around(pipeline: Any, parts: Mapping[str, Any]) -> None:
    """Put parts into a pipeline, and renew what its `__init__` has derived from the old ones, such as its scale."""
    taken = inspect.signature(type(pipeline).__init__).parameters
    options = {name: value for name, value in pipeline.config.items() if name in taken} | pipeline.components
    before, after = (vars(type(pipeline)(**each)) for each in (options, {**options, **parts}))
    pipeline.register_modules(**parts)
    for name, value in after.items():
        # One of another type was chosen by the user, as a watermark of None is.
        if name != "_internal_dict" and type(vars(pipeline).get(name)) is type(before.get(name)):
            vars(pipeline)[name] = value


@functools.cache
def patch_saving(to_save: Callable[[Any, Path], Any]) -> None:
    """Make `save_pretrained` save `to_save(pipeline, folder)` in the pipeline's place."""
    save = DiffusionPipeline.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
        return save(to_save(self, Path(save_directory)), save_directory, *arguments, **options)

    DiffusionPipeline.save_pretrained = save_pretrained


def patch_lora_loading(pipeline: Any, check_for: Callable[[Any], LoraCheck | None]) -> None:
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

    def __init__(self, method: Any, check_for: Callable[[Any], LoraCheck | None]) -> None:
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
                result = _checked(read(*arguments, **options))
            except (KeyError, ValueError, NotImplementedError) as error:
                if isinstance(error, InputError):
                    raise
                raise InputError(
                    f"{type(pipeline).__name__} cannot read this LoRA, which is probably for another model: "
                    f"{str(error)[:_MOST_QUOTED]}"
                ) from error
            finally:
                _key_check.reset(token)
            tensors = check.as_converted(_tensors_in(result))
            return (tensors, *result[1:]) if isinstance(result, tuple) else tensors

        return lora_state_dict


@functools.cache
def _patch_file_reading() -> None:
    """diffusers drops some text encoders' keys as it converts a LoRA, so they are looked for before that too."""
    for name in ("_fetch_state_dict", "_fetch_state_dict_and_metadata"):  # up to 0.43, and from 0.44 on
        if read := getattr(lora_pipeline, name, None):
            setattr(lora_pipeline, name, functools.partial(_read_and_check, read))


def _read_and_check(read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return _checked(read(*arguments, **options))


def _checked(result: Any) -> Any:
    if check := _key_check.get():
        check.as_stored(_tensors_in(result))
    return result


def _tensors_in(result: Any) -> Any:
    """`result` is a LoRA's tensors, or a tuple that starts with them."""
    return result[0] if isinstance(result, tuple) else result
