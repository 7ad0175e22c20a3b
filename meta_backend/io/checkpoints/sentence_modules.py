"""The files in which sentence-transformers says how to make one vector of a prompt's hidden states."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal

import numpy as np
import pydantic
from pydantic import AliasPath, Field, PositiveInt

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints import signature
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.safetensors_file import add_safetensors
from meta_backend.io.checkpoints.settings import S, Settings, bad_setting, keys, read_settings
from meta_backend.io.hub.folder import Folder
from meta_backend.io.tensors.lazy_tensor import file_stamp

MODULES = "modules.json"
_MODEL_CONFIG = "config_sentence_transformers.json"
# Early versions named this file after the architecture.
_TRANSFORMER_CONFIGS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["Identity", "Tanh", "ReLU", "Sigmoid", "SiLU", "GELU"]


@dataclass(frozen=True)
class Dense:
    weight: np.ndarray
    bias: np.ndarray
    activation: Activation
    residual: np.ndarray | None
    """Projects the input, which is then added to the result."""


@dataclass(frozen=True)
class LayerNorm:
    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Normalize:
    """Scales the vector to length 1."""


Step = Dense | LayerNorm | Normalize


@dataclass(frozen=True)
class SentenceModules:
    """The poolings' results are joined, go through the steps, and are cut to `width`."""

    width: int
    poolings: tuple[Pooling, ...]
    steps: tuple[Step, ...] = ()
    prompt: str = ""
    """Comes before every text."""
    pools_prompt: bool = True
    max_tokens: int | None = None
    lower_case: bool = False
    chat: bool = False
    """Each text is the user's turn in the chat template, and `prompt` is the system's."""
    files: dict[str, Any] = field(default_factory=dict, compare=False)
    """What was read, by file: the contents of a config, or the stamp of weights."""


class _Module(pydantic.BaseModel):
    path: str
    type: str


class _ModelSettings(Settings):
    HARMLESS = ("__version__", "similarity_fn_name", "requirements")

    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] = Field(default={})
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _TransformerSettings(Settings):
    # The lengths are for encode_query and encode_document, and the other modalities are not text.
    HARMLESS = ("unpad_inputs", "query_length", "document_length", "modality_config.*")

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    text_output: Literal["last_hidden_state"] = Field(
        "last_hidden_state", validation_alias=AliasPath("modality_config", "text", "method_output_name")
    )
    message_format: Literal["flat"] | None = Field(
        None, validation_alias=AliasPath("modality_config", "message", "format")
    )
    processing_kwargs: dict[str, Any] = Field(default={}, max_length=0)


class _PoolingSettings(Settings):
    # The model's own width counts.
    HARMLESS = ("embedding_dimension", "word_embedding_dimension")

    pooling_mode: Pooling | list[Pooling] | None = None
    include_prompt: bool = True
    # Older versions have a flag for each mode, and join the results in this order.
    cls: bool = keys("pooling_mode_cls_token", default=False)
    max: bool = keys("pooling_mode_max_tokens", default=False)
    mean: bool = keys("pooling_mode_mean_tokens", default=False)
    mean_sqrt_len_tokens: bool = keys("pooling_mode_mean_sqrt_len_tokens", default=False)
    weightedmean: bool = keys("pooling_mode_weightedmean_tokens", default=False)
    lasttoken: bool = keys("pooling_mode_lasttoken", default=False)

    def modes(self) -> tuple[Pooling, ...]:
        if isinstance(self.pooling_mode, str):
            return (self.pooling_mode,)
        flagged = [mode for mode in Pooling.__args__ if getattr(self, mode)]  # type: ignore[attr-defined]
        return tuple(self.pooling_mode or flagged or ["mean"])


class _StepSettings(Settings):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


class _DenseSettings(_StepSettings):
    HARMLESS = ("in_features",)

    out_features: PositiveInt
    bias: bool = True
    activation_function: Activation = "Tanh"
    use_residual: bool = False

    @pydantic.field_validator("activation_function", mode="before")
    @classmethod
    def _class_name(cls, path: object) -> object:
        return path.rpartition(".")[2] if isinstance(path, str) and path.startswith("torch.") else path


class _NormSettings(_StepSettings):
    HARMLESS = ("dimension",)


def read_sentence_modules(folder: Folder, width: int, most_tokens: int | None) -> SentenceModules | None:
    """The modules of a folder whose model is `width` wide and was trained on `most_tokens`. None if it has none."""
    path = folder.get(MODULES)
    if path is None:
        return None
    try:
        modules = pydantic.TypeAdapter(list[_Module]).validate_json(path.read_bytes())
    except (OSError, pydantic.ValidationError):
        raise ModelFileError(f"{path} is damaged: it must list each module's path and type") from None
    return _Reader(folder).read(modules, width, most_tokens)


class _Reader:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}

    def read(self, modules: list[_Module], width: int, most_tokens: int | None) -> SentenceModules:
        kinds = [self._kind(module) for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or modules[0].path not in ("", "."):
            raise self._unsupported(f"starts with {', '.join(kinds[:2]) or 'nothing'}")
        model = self._settings(_ModelSettings, _MODEL_CONFIG)
        transformer_config = next(filter(self._folder.get, _TRANSFORMER_CONFIGS), _TRANSFORMER_CONFIGS[0])
        transformer = self._settings(_TransformerSettings, transformer_config)
        pooling = self._settings(_PoolingSettings, self._inside(modules[1], "config.json"), is_required=True)

        steps: list[Step] = []
        width *= len(pooling.modes())
        for module, kind in zip(modules[2:], kinds[2:], strict=True):
            if kind != "Dropout":
                steps.append(step := self._step(module, kind, width))
                width = len(step.weight) if isinstance(step, Dense) else width

        if model.default_prompt_name is not None and model.default_prompt_name not in model.prompts:
            raise bad_setting(f"{self._folder}/{_MODEL_CONFIG}", "default_prompt_name", "it is not among 'prompts'")
        is_chat = transformer.message_format is not None
        if is_chat and not pooling.include_prompt:
            raise bad_setting(f"{self._folder}/{modules[1].path}", "include_prompt", "a chat template is pooled whole")
        return SentenceModules(
            width=min(width, model.truncate_dim or width),
            poolings=pooling.modes(),
            steps=tuple(steps),
            prompt=model.prompts.get(model.default_prompt_name or "") or "",
            pools_prompt=pooling.include_prompt,
            max_tokens=transformer.max_seq_length or self._tokenizer_limit(most_tokens),
            lower_case=transformer.do_lower_case,
            chat=is_chat,
            files=self._files | {MODULES: kinds},
        )

    def _kind(self, module: _Module) -> str:
        """A class from another package keeps its whole name, and so is not taken for one that we know."""
        return module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else module.type

    def _step(self, module: _Module, kind: str, width: int) -> Step:
        config = self._inside(module, "config.json")
        if kind == "Normalize":
            self._settings(_StepSettings, config)
            return Normalize()
        if kind not in ("Dense", "LayerNorm"):
            raise self._unsupported(f"has the module {kind!r}")

        weights = self._weights(module)
        step: Step
        if kind == "LayerNorm":
            self._settings(_NormSettings, config)
            step = LayerNorm(weights.floats("norm.weight", (width,)), weights.floats("norm.bias", (width,)))
        else:
            step = _dense(self._settings(_DenseSettings, config, is_required=True), weights, width)
        weights.refuse_unused()
        return step

    def _settings(self, kind: type[S], name: str, is_required: bool = False) -> S:
        document = self._folder.json(name)
        if document is None and is_required:
            raise ModelFileError(f"{self._folder} lacks {name}, which its {MODULES} calls for; download it too")
        self._files[name] = document
        return read_settings(kind, document or {}, f"{self._folder}/{name}", strict=True)

    def _weights(self, module: _Module) -> Checkpoint:
        name = self._inside(module, "model.safetensors")
        path = self._folder.get(name)
        if path is None:
            raise ModelFileError(f"{self._folder} lacks {name}. If it has pytorch_model.bin: {signature.PICKLE_ADVICE}")
        checkpoint = Checkpoint(str(path))
        add_safetensors(checkpoint, path)
        self._files[name] = list(file_stamp(path))
        return checkpoint

    def _inside(self, module: _Module, name: str) -> str:
        path = PurePosixPath(module.path, name)
        if path.is_absolute() or ".." in path.parts:
            raise ModelFileError(f"{self._folder}/{MODULES} is damaged: {module.path!r} is outside its folder")
        return str(path)

    def _tokenizer_limit(self, most_tokens: int | None) -> int | None:
        limit = (self._folder.json("tokenizer_config.json") or {}).get("model_max_length")
        limits = [int(each) for each in (limit, most_tokens) if isinstance(each, int | float) and each >= 1]
        return min(limits, default=None)

    def _unsupported(self, what: str) -> ModelFileError:
        return ModelFileError(
            f"{self._folder}/{MODULES} {what}. Supported: a Transformer in the folder itself, Pooling, and then any "
            "of Dense, LayerNorm, Normalize and Dropout. Its hidden states are still available from encode"
        )


def _dense(settings: _DenseSettings, weights: Checkpoint, width: int) -> Dense:
    shape = (settings.out_features, width)
    bias = weights.floats("linear.bias", shape[:1]) if settings.bias else np.zeros(shape[:1], np.float32)
    residual = None
    if settings.use_residual:
        residual = np.eye(width, dtype=np.float32) if shape[0] == width else weights.floats("residual.weight", shape)
    return Dense(weights.floats("linear.weight", shape), bias, settings.activation_function, residual)
