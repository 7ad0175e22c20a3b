"""Runs a pipeline with models that compute nothing, to learn what a request would have it do.

Pipelines differ in their defaults, in what they ignore, and in what they hand to their models. Their own code is the
one description of all that, and without the models it runs in milliseconds.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils import BaseOutput
from transformers.utils import ModelOutput

from meta_backend.compat.diffusers import skip_remaining_steps
from meta_backend.compat.torch_export import HOST
from meta_backend.errors import InputError, MetaBackendError, ModelFileError
from meta_backend.integrations.pipeline_call import PipelineCall
from meta_backend.io.outputs.model_card import EncoderCard

_STEPS = 2  # some schedulers call the denoiser more often in their first step
_GUIDANCE_INPUTS = ("guidance", "timestep_cond")


class Arguments(NamedTuple):
    """Those of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Cut(NamedTuple):
    """A text of which a tokenizer's encoder reads only the start."""

    tokenizer: str
    text: str
    tokens: int
    kept: int


@dataclass
class DryRun:
    """What a pipeline did for one picture."""

    steps: int = 0
    step: list[Arguments] = field(default_factory=list)
    """The calls of the denoiser in one step."""
    decode: Arguments | None = None
    encode: Arguments | None = None
    tokens: dict[str, list[int]] = field(default_factory=dict)
    """For each text encoder, the length of each sequence that it was given."""
    cuts: list[Cut] = field(default_factory=list)
    width: int = 0
    height: int = 0
    frames: int = 1
    has_two_branches: bool = False
    """Whether each step also denoises for the negative prompt."""
    branch_calls: int = 1
    """How many of a step's calls do not depend on each other."""
    is_guided: bool = False
    """Whether the guidance that was asked for has any effect."""


class _Finished(Exception):
    """Ends a dry run once there is nothing more to learn."""


class BlankEncoder(torch.nn.Module):
    """Gives zeros in the shapes of a text encoder's results."""

    dtype = torch.float32
    device = HOST

    def __init__(self, card: EncoderCard, projects: bool) -> None:
        super().__init__()
        self._card, self._projects = card, projects
        self.config = SimpleNamespace(hidden_size=card.width, d_model=card.width, projection_dim=card.projection)
        self.lengths: list[int] = []

    def forward(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        batch, length = input_ids.shape
        self.lengths += [length] * batch
        states = torch.zeros(batch, length, self._card.width)
        results = {"text_embeds": torch.zeros(batch, self._card.projection)} if self._projects else {}
        results["last_hidden_state"] = states
        results["pooler_output"] = states[:, 0]
        results["hidden_states"] = (states,) * (self._card.depth + 1)
        return ModelOutput(results)


def dry_run(call: PipelineCall, denoiser: str) -> DryRun:
    """`call` is of a pipeline with blank encoders and weightless models, which one thread may use at a time.

    Raises:
        InputError: The pipeline refuses the arguments.
        ModelFileError: It needs more than a request can give.
    """
    recorder = _Recorder(call, denoiser)
    try:
        with recorder.installed(), contextlib.suppress(_Finished):
            call.run(0, recorder.on_step)
    except MetaBackendError:
        raise
    except ValueError as error:
        raise InputError(f"{call.name} refuses these settings: {error}") from None
    except Exception as error:
        raise ModelFileError(
            f"{call.name} cannot be run from a prompt and an image alone ({type(error).__name__}: {error}); "
            "load it with diffusers, and call shard_pipeline"
        ) from error
    return recorder.result()


def vae_scale(pipeline: Any) -> int:
    """The pixels along each side of one latent."""
    return int(getattr(pipeline, "vae_scale_factor_spatial", None) or getattr(pipeline, "vae_scale_factor", 1))


class _Recorder:
    def __init__(self, call: PipelineCall, denoiser: str) -> None:
        self._call, self._pipeline = call, call.pipeline
        self._denoiser = getattr(call.pipeline, denoiser)
        self._vae = getattr(call.pipeline, "vae", None)
        self._frames_per_latent = getattr(call.pipeline, "vae_scale_factor_temporal", 1)
        self._order = getattr(call.pipeline.scheduler, "order", 1)
        self._run = DryRun()
        self._calls: list[Arguments] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        parts = vars(self._pipeline)  # assigning an attribute would change the pipeline's config too
        tokenizers = {name: part for name, part in self._pipeline.components.items() if name.startswith("tokenizer")}
        for name, part in parts.items():
            if isinstance(part, BlankEncoder):
                part.lengths = self._run.tokens[name] = []
        self._denoiser.forward = self._denoise
        if self._vae is not None:
            self._vae.decode, self._vae.encode = self._decode, self._encode
        parts.update({name: _WatchedTokenizer(name, part, self) for name, part in tokenizers.items() if part})
        try:
            yield
        finally:
            parts.update(tokenizers)

    def on_step(self, done: int, total: int) -> None:
        self._run.steps = total
        if self._calls:
            self._run.step, self._calls = self._calls, []
        if done >= min(_STEPS, total):
            if self._vae is None:
                raise _Finished
            skip_remaining_steps(self._pipeline)

    def tokenized(self, name: str, text: str, tokens: int, most: int | None) -> None:
        limits = [most or tokens]
        if most and (parameter := self._call.parameters.get("max_sequence_length")):
            # Qwen-Image drops its template's tokens, and then cuts the rest.
            limits.append(parameter.default + getattr(self._pipeline, "prompt_template_encode_start_idx", 0))
        if tokens > min(limits):
            self._run.cuts.append(Cut(name, text, tokens, min(limits)))

    def result(self) -> DryRun:
        run = self._run
        if not run.step:
            raise ModelFileError(f"{self._call.name} made no step with its denoiser, so it is not supported")
        sample = _first_tensor(run.decode or run.step[0])
        run.height, run.width = (side * vae_scale(self._pipeline) for side in sample.shape[-2:])
        if sample.ndim == 5:
            run.frames = (sample.shape[2] - 1) * self._frames_per_latent + 1
        run.branch_calls = max(len(run.step) // self._order, 1)
        run.has_two_branches = len(run.step) > self._order or len(_first(run.step[0])) > 1
        is_an_input = any(run.step[0].kwargs.get(name) is not None for name in _GUIDANCE_INPUTS)
        run.is_guided = run.has_two_branches or (is_an_input and "true_cfg_scale" not in self._call.arguments)
        return run

    def _denoise(self, *args: Any, **kwargs: Any) -> Any:
        self._calls.append(Arguments(args, kwargs))
        sample = _first(self._calls[-1])
        noise = [torch.zeros_like(each) for each in sample] if isinstance(sample, list) else self._noise_for(sample)
        return BaseOutput(sample=noise)

    def _noise_for(self, sample: torch.Tensor) -> torch.Tensor:
        """Packed latents have their channels last."""
        shape, config = list(sample.shape), self._denoiser.config
        axis = -1 if sample.ndim == 3 else 1
        patch = config.get("patch_size") if sample.ndim == 3 else 1
        if config.get("out_channels") and shape[axis] == config.get("in_channels"):
            shape[axis] = config.out_channels * (patch or 1) ** 2
        return torch.zeros(shape)

    def _encode(self, *args: Any, **kwargs: Any) -> Any:
        self._run.encode = Arguments(args, kwargs)
        pixels, config = _first_tensor(self._run.encode), self._vae.config  # type: ignore[union-attr]
        channels = config.get("latent_channels") or config.z_dim
        frames = [(count - 1) // self._frames_per_latent + 1 for count in pixels.shape[2:-2]]
        sides = [side // vae_scale(self._pipeline) for side in pixels.shape[-2:]]
        moments = torch.zeros(len(pixels), 2 * channels, *frames, *sides)
        return AutoencoderKLOutput(latent_dist=DiagonalGaussianDistribution(moments))

    def _decode(self, *args: Any, **kwargs: Any) -> Any:
        self._run.decode = Arguments(args, kwargs)
        raise _Finished


class _WatchedTokenizer:
    """Tells the recorder of each text, and of how many tokens it has before it is cut."""

    def __init__(self, name: str, tokenizer: Any, recorder: _Recorder) -> None:
        self._name, self._tokenizer, self._recorder = name, tokenizer, recorder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any, **options: Any) -> Mapping[str, Any]:
        most = options.get("max_length") if options.get("truncation") else None
        for each in [text] if isinstance(text, str) else text:
            tokens = len(self._tokenizer(each, verbose=False).input_ids)
            self._recorder.tokenized(self._name, each, tokens, most)
        return self._tokenizer(text, **options)


def _first(arguments: Arguments) -> Any:
    """The latents or the pixels, which every model takes first."""
    return (
        arguments.args[0] if arguments.args else arguments.kwargs.get("hidden_states", arguments.kwargs.get("sample"))
    )


def _first_tensor(arguments: Arguments) -> torch.Tensor:
    first = _first(arguments)
    return first[0] if isinstance(first, list) else first
