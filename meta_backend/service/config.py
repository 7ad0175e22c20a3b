"""The service's config format. Importing this does not import Ray."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, Literal, Self

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from meta_backend.errors import InputError
from meta_backend.integrations import image_request
from meta_backend.io.checkpoints.model_source import split_revision
from meta_backend.runtime.devices import is_all, is_auto, parse_devices
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.service.image_size import check_size, parse_size

FORMAT_VERSION = 1
_FILE_SUFFIXES = (".gguf", ".safetensors", ".sft", ".onnx")
_PIPELINE_KEYS = ("denoiser", "vae", "text_encoders", "loras", "size", "steps", "guidance")
_ENCODER_KEYS = ("component", "tokenizer", "layers", "kernel", "batch_tokens")


class _Section(pydantic.BaseModel, extra="forbid", strict=True):
    pass


class Limits(_Section):
    json_bytes: PositiveInt = 8 << 20
    audio_bytes: PositiveInt = 128 << 20
    result_bytes: PositiveInt = 1 << 30
    buffer_bytes: PositiveInt = Field(default_factory=lambda given: 4 * max(given.get("result_bytes", 0), 1 << 30))
    prompts: PositiveInt = 2048
    prompt_tokens: PositiveInt = 8192
    request_tokens: PositiveInt = 1 << 19
    speech_characters: PositiveInt = 10_000
    audio_seconds: PositiveFloat = 600
    image_pixels: PositiveInt = 2048 * 2048
    image_side: PositiveInt = Field(default=4096, le=image_request.MOST_SIDE)
    image_steps: PositiveInt = Field(default=100, le=image_request.MOST_STEPS)
    image_count: PositiveInt = Field(default=10, le=image_request.MOST_PICTURES)
    image_prompt_characters: PositiveInt = Field(default=32_000, le=image_request.MOST_PROMPT_CHARACTERS)
    queue: PositiveInt = 128
    request_seconds: PositiveFloat = 600
    start_seconds: PositiveFloat = 1800
    drain_seconds: PositiveFloat = 25


class _File(_Section):
    """In a config, a text stands for a table that has only `source`."""

    source: str = Field(min_length=1)


class EncoderFile(_File):
    component: str | None = None
    """The encoder that it replaces. By default it is the only one that it fits."""


class LoraFile(_File):
    scale: float = Field(1.0, allow_inf_nan=False)


class ModelConfig(_Section):
    source: str = Field(min_length=1)
    name: str = Field("", pattern=r"^[^\x00-\x1f?#%]*$")
    kind: Literal["pipeline"] | None = None
    """Without it, the files tell the kind, and a pipeline stands for its text encoder."""

    denoiser: str | None = Field(None, min_length=1)
    vae: str | None = Field(None, min_length=1)
    text_encoders: list[EncoderFile] = []
    loras: list[LoraFile] = []
    size: str | None = None
    steps: PositiveInt | None = None
    guidance: float | None = Field(None, ge=0, le=image_request.MOST_GUIDANCE)

    component: str | None = None
    tokenizer: str | None = None
    layers: list[int] | None = None
    quantize: str | None = None
    precision: Literal["default", "exact", "fast"] = "default"
    kernel: str | None = None
    policy: str | list[str] = "auto"

    devices: str = "auto"
    spread: bool = False
    threads: int | None = Field(None, ge=1, le=512)
    grid: list[int] | None = None
    ratios: list[float] | None = None
    memory: int | str | list[int | str] | None = None

    min_replicas: PositiveInt = 1
    max_replicas: PositiveInt = Field(default_factory=lambda given: given.get("min_replicas", 1))
    gpu_share: float = Field(1.0, ge=0.01, le=1)
    batch_tokens: PositiveInt = 2048

    @pydantic.field_validator("devices")
    @classmethod
    def _readable(cls, devices: str) -> str:
        if "@" in devices:
            raise ValueError("Serve chooses a replica's hosts; leave the @ out, and set `spread` for one on each")
        if not (is_auto(devices) or is_all(devices)):
            parse_devices(devices)
        return devices

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if self.max_replicas < self.min_replicas:
            raise ValueError(f"max_replicas is {self.max_replicas}, less than min_replicas")
        if not (is_auto(self.devices) or is_all(self.devices)):
            MeshConfig.of(parse_devices(self.devices), self.ratios, self.memory, self.grid)
        self.name = self.name or _default_name(self.source)
        return self

    @pydantic.model_validator(mode="after")
    def _of_one_kind(self) -> Self:
        given = self.model_dump(exclude_defaults=True)
        for key in _ENCODER_KEYS:
            if key in given and self.is_pipeline:
                raise ValueError(f"{key} does not apply to a whole pipeline; leave it out")
        for key in _PIPELINE_KEYS:
            if key in given and not self.is_pipeline:
                raise ValueError(f'{key} is for a whole pipeline; add kind = "pipeline"')
        return self

    @property
    def is_pipeline(self) -> bool:
        return self.kind == "pipeline"

    @property
    def spec_options(self) -> dict[str, Any]:
        return self.model_dump(include={"component", "tokenizer", "layers", "quantize", "precision"})


class ServiceConfig(_Section):
    version: Literal[1]
    models: list[ModelConfig] = Field(min_length=1)
    limits: Limits = Limits()
    allow_no_key: bool = False

    @pydantic.field_validator("models")
    @classmethod
    def _distinct(cls, models: list[ModelConfig]) -> list[ModelConfig]:
        names = [model.name for model in models]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two are called {twice!r}; give each a `name` of its own")
        return models

    @pydantic.model_validator(mode="after")
    def _within_limits(self) -> Self:
        limits = self.limits
        for index, model in enumerate(self.models):
            if model.steps and model.steps > limits.image_steps:
                raise ValueError(f"models[{index}].steps: {model.steps} is over limits.image_steps")
            try:
                if model.size is not None:
                    check_size(*parse_size(model.size), limits.image_pixels, limits.image_side)
            except InputError as error:
                raise ValueError(f"models[{index}].size: {error}") from None
        return self


def _default_name(source: str) -> str:
    """A hub name as it is. Of a path only the end, because callers should not learn the rest."""
    path = PurePath(source if os.path.isabs(source) else split_revision(source)[0])
    return path.stem if path.suffix in _FILE_SUFFIXES else path.name if path.is_absolute() else str(path)


def _anchored(model: Any, folder: Path) -> Any:
    """Replicas run in another folder, so paths that exist are made absolute."""
    if not isinstance(model, Mapping):
        return model
    named = {
        key: model[key]
        for key in ("source", "tokenizer", "policy", "denoiser", "vae")
        if isinstance(model.get(key), str)
    }
    paths = {key: os.path.abspath(folder / os.path.expanduser(text)) for key, text in named.items() if text}
    exists = {key: os.path.isfile(path) if key == "policy" else os.path.exists(path) for key, path in paths.items()}
    anchored = {**model, **{key: path for key, path in paths.items() if exists[key]}}
    for key in ("text_encoders", "loras"):
        if isinstance(files := model.get(key), list):
            anchored[key] = [_anchored({"source": each} if isinstance(each, str) else each, folder) for each in files]
    return anchored


def field_path(location: tuple[int | str, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")


def _described(fault: Mapping[str, Any]) -> str:
    """A fault of the whole config names its fields itself."""
    message = fault["msg"].removeprefix("Value error, ")
    return f"{field_path(fault['loc'])}: {message}" if fault["loc"] else message


def parse_config(document: Mapping[str, Any], origin: str, folder: Path = Path()) -> ServiceConfig:
    if (version := document.get("version")) is None:
        raise InputError(f"{origin} has no version; set `version` to {FORMAT_VERSION}")
    if version != FORMAT_VERSION:
        raise InputError(f"{origin} has version {version!r}, but this release reads version {FORMAT_VERSION}")
    if isinstance(models := document.get("models"), list):
        document = {**document, "models": [_anchored(model, folder) for model in models]}
    try:
        return ServiceConfig.model_validate(dict(document))
    except pydantic.ValidationError as error:
        faults = [_described(fault) for fault in error.errors() if fault["type"] != "default_factory_not_called"]
        raise InputError(f"{origin} is invalid: {'; '.join(faults)}") from None


def read_config(path: str) -> ServiceConfig:
    try:
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        hint = "; a Serve config is for Ray's `serve run`" if path.endswith((".yaml", ".yml")) else ""
        raise InputError(f"cannot read the config file {path} as UTF-8 TOML: {error}{hint}") from None
    return parse_config(document, path, Path(path).parent)
