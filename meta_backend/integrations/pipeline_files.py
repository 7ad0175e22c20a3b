"""A pipeline as far as it is known without devices or weights: enough to check a request, to plan and to fetch."""

import dataclasses
import math
import numbers
import secrets
import threading
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from meta_backend.errors import InputError, ModelFileError

try:
    import accelerate  # noqa: F401
    import diffusers  # noqa: F401
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(f'a pipeline needs {error.name}; run `pip install "meta-backend[diffusers]"`') from error

from meta_backend.integrations.dry_run import BlankEncoder, DryRun, dry_run, vae_scale
from meta_backend.integrations.encoder_files import EncoderSources, find_encoders, named_sources
from meta_backend.integrations.image_request import EXAMPLE_PROMPT, ImageDefaults, ImageRequest, Lora
from meta_backend.integrations.lora_files import check_lora, lora_folder, lora_path
from meta_backend.integrations.part_files import PartFiles, open_part
from meta_backend.integrations.pipeline_building import build_pipeline, part_class, pipeline_class, weightless_module
from meta_backend.integrations.pipeline_call import PipelineCall
from meta_backend.integrations.pipeline_folder import PipelineFolder, pinned_name
from meta_backend.io.checkpoints.model_folder import CONFIG, PIPELINE_INDEX, read_folder
from meta_backend.io.checkpoints.model_source import Source, locate, open_checkpoint
from meta_backend.io.tensors.converted_tensor import Weight
from meta_backend.ir.dtypes import QUANT_TYPES
from meta_backend.models.text.recognition import check_declared

MOST_LORAS = 16
_DRAWN_SEEDS = 2**32  # short enough to type, and exact in any reader of JSON
_LARGEST_MULTIPLE = 64
_POSITION_TABLES = ("pos_embed_max_size", "rope_max_seq_len", "axes_lens")
_MARKERS = (PIPELINE_INDEX, CONFIG)


class PipelineFiles:
    """The files of a diffusers pipeline, and those that replace its parts. Any thread may use it.

    Of the pipeline's own files only the configs, the tokenizers and the headers are read or downloaded.

    Args:
        model: A diffusers folder, or its name on the hub.
        denoiser, vae: A file, a folder or a hub name, in place of that part.
        text_encoders: The same for text encoders, by name such as "text_encoder_2", or in a list.
        loras: They apply in this order.
        download: Whether to download a single file that is named on the hub, to read its header.

    Raises:
        InputError: A file belongs to another model.
        ModelFileError: A file is missing or damaged, or the pipeline is not supported.
    """

    def __init__(
        self,
        model: Source,
        denoiser: Source | None = None,
        text_encoders: EncoderSources = (),
        vae: Source | None = None,
        loras: Sequence[Lora] = (),
        download: bool = True,
    ) -> None:
        self.loras = _checked_loras(loras)
        self.folder = folder = PipelineFolder(model)
        self.class_name: str = pipeline_class(folder).__name__
        self.denoiser = str(folder.denoiser)
        """The name of that part, which is "transformer" or "unet"."""
        if vae is not None and "vae" not in folder.parts:
            raise InputError(f"{model} has no VAE for {vae} to replace")
        self.sources = {self.denoiser: denoiser} | ({"vae": vae} if "vae" in folder.parts else {})
        """What replaces the denoiser and the VAE. None stands for the pipeline's own."""
        if download:
            for source in self._replacements(text_encoders):
                locate(source, _MARKERS)

        self.parts = {name: self._open_part(name, headers_only=True) for name in self.sources}
        self._blank = self.weightless_pipeline()
        self.encoders = find_encoders(folder, self._blank, text_encoders)
        for name, files in self.encoders.items():
            setattr(self._blank, name, BlankEncoder(files.card, files.projects))
        self.lora_paths = [lora_path(lora.source, download) for lora in self.loras]
        for path in self.lora_paths:
            check_lora(self._blank, self.denoiser, path)
        self._lock = threading.Lock()
        self.defaults = self._find_defaults()

    def check(self, request: ImageRequest) -> ImageRequest:
        """The request with its defaults and its seed filled in. It warns of a prompt that will be cut.

        Raises:
            InputError: The pipeline would refuse, ignore or change something that the request gives.
        """
        if request.width and request.height:
            self._check_size(request.width, request.height, "the size is")
        call = PipelineCall(self._blank, self.denoiser, request)
        filled = call.request
        if filled.width and filled.height:
            self._check_size(filled.width, filled.height, "no size is given, and the image is")
        if filled.strength and filled.steps and filled.steps * filled.strength < 1:
            raise InputError(f"a strength of {filled.strength:g} leaves none of the {filled.steps} steps; raise either")
        run = self._dry_run(call)
        self._check_honoured(request, filled, run)
        for cut in dict.fromkeys(run.cuts):
            which = "negative prompt" if _is_negative(cut.text, request) else "prompt"
            encoder = cut.tokenizer.replace("tokenizer", "text_encoder")
            warnings.warn(
                f"the {which} has {cut.tokens} tokens, and {encoder} reads the first {cut.kept}", stacklevel=2
            )
        seed = secrets.randbelow(_DRAWN_SEEDS) if request.seed is None else request.seed
        # A default without effect stays out, or the result would be refused if it were checked again.
        guidance = filled.guidance if run.is_guided else request.guidance
        return dataclasses.replace(filled, width=run.width, height=run.height, seed=seed, guidance=guidance)

    def dry_run(self, request: ImageRequest) -> DryRun:
        """What the pipeline would give its models for one picture of `request`."""
        return self._dry_run(PipelineCall(self._blank, self.denoiser, request))

    def fetch(self) -> list[str]:
        """Download the weights that will be read. Returns the model and each other file, pinned to their commits."""
        self.parts = {name: self._open_part(name, headers_only=False) for name in self.sources}
        for name, files in self.encoders.items():
            if files.source is None:
                read_folder(self.folder.part(name), check_declared, headers_only=False)
            else:
                open_checkpoint(files.source, None, check_declared)
        given = [*self.sources.values(), *(files.source for files in self.encoders.values())]
        others = [pinned_name(source, locate(source, _MARKERS)[0]) for source in dict.fromkeys(given) if source]
        loras = [pinned_name(lora.source, lora_folder(lora.source)) for lora in self.loras]
        return [self.folder.pinned, *others, *loras]

    def least_bytes(self, quantize: str | None) -> dict[str, int]:
        """For each part, what its weights take on the devices at the least."""
        found = {name: _nbytes(files.spec(quantize).weights.values()) for name, files in self.encoders.items()}
        found[self.denoiser] = _nbytes(self.parts[self.denoiser].weights.values(), quantize)
        if "vae" in self.parts:
            found["vae"] = _nbytes(self.parts["vae"].weights.values())
        return found

    def weightless_pipeline(self) -> Any:
        """A new pipeline whose denoiser and VAE have shapes but no weights, and whose encoders are None."""
        kinds = {name: part_class(self.folder, name) for name in self.parts}
        models = {name: weightless_module(kinds[name], part.config) for name, part in self.parts.items()}
        return build_pipeline(self.folder, models)

    def names(self) -> dict[str, Any]:
        """The files for a picture's record. A local one has only its last name, since pictures get passed on."""
        replaced = self.sources | {name: files.source for name, files in self.encoders.items()}
        return {
            "model": _public_name(self.folder.pinned),
            "pipeline": self.class_name,
            "files": {name: _public_name(source) for name, source in replaced.items() if source is not None},
            "loras": [{"file": _public_name(lora.source), "scale": lora.scale} for lora in self.loras],
        }

    def _replacements(self, text_encoders: EncoderSources) -> list[Source]:
        sources = [source for source in self.sources.values() if source is not None]
        return sources + [source for _, source in named_sources(text_encoders)]

    def _open_part(self, name: str, headers_only: bool) -> PartFiles:
        source = self.sources[name] or self.folder.pinned
        return open_part(source, part_class(self.folder, name), self.folder.config(name), name, headers_only)

    def _dry_run(self, call: PipelineCall) -> DryRun:
        with self._lock:
            return dry_run(call, self.denoiser)

    def _find_defaults(self) -> ImageDefaults:
        prompt = EXAMPLE_PROMPT if self.encoders else None
        call = PipelineCall(self._blank, self.denoiser, ImageRequest(prompt))
        try:
            run = self._dry_run(call)
        except InputError as error:
            raise ModelFileError(f"{self.folder.source} cannot start from a prompt alone: {error}") from None
        return ImageDefaults(
            width=run.width,
            height=run.height,
            steps=call.request.steps or run.steps,
            guidance=call.request.guidance if run.is_guided else None,
            multiple=self._find_multiple(prompt) if "width" in call.parameters else None,
            takes_prompt=prompt is not None,
            frames=call.request.frames,
        )

    def _find_multiple(self, prompt: str | None) -> int:
        """A patch of latents is the least. Some pipelines ask for more, so larger ones are tried on them."""
        multiple = self._patch_pixels()
        if processor := getattr(self._blank, "image_processor", None):
            multiple = max(multiple, processor.config.vae_scale_factor)
        while multiple < _LARGEST_MULTIPLE and not self._makes_size(prompt, 3 * multiple):
            multiple *= 2
        return multiple

    def _patch_pixels(self) -> int:
        config = getattr(self._blank, self.denoiser).config
        patch = config.get("patch_size") or config.get("all_patch_size") or 1
        return vae_scale(self._blank) * (patch if isinstance(patch, int) else patch[-1])

    def _longest_side(self) -> float:
        """Some denoisers look their patches' positions up in a table, which a dry run does not reach."""
        config = getattr(self._blank, self.denoiser).config
        patches = next(filter(None, map(config.get, _POSITION_TABLES)), math.inf)
        return self._patch_pixels() * (patches[-1] if isinstance(patches, list | tuple) else patches)

    def _makes_size(self, prompt: str | None, side: int) -> bool:
        try:
            run = self.dry_run(ImageRequest(prompt, width=side, height=side))
        except (InputError, ModelFileError):
            return False
        return run.width == run.height == side

    def _check_size(self, width: int, height: int, subject: str) -> None:
        own, multiple = (self.defaults.width, self.defaults.height), self.defaults.multiple
        problem = f"{subject} {width}x{height}, but {self.class_name}"
        if multiple is None and (width, height) != own:
            raise InputError(f"{problem} makes only {own[0]}x{own[1]}")
        if max(width, height) > self._longest_side():
            raise InputError(f"{problem} has positions for at most {self._longest_side()} pixels on a side")
        if multiple and (width % multiple or height % multiple):
            near = "x".join(str(max(1, round(side / multiple)) * multiple) for side in (width, height))
            raise InputError(f"{problem} needs multiples of {multiple}; give a size such as {near}")

    def _check_honoured(self, request: ImageRequest, filled: ImageRequest, run: DryRun) -> None:
        name = self.class_name
        if filled.width and (filled.width, filled.height) != (run.width, run.height):
            raise InputError(f"{name} would change the size {filled.width}x{filled.height} to {run.width}x{run.height}")
        if request.frames not in (None, run.frames):
            raise InputError(f"{name} would make {run.frames} frames instead of {request.frames}; ask for that many")
        if request.negative_prompt is not None and not run.has_two_branches:
            advice = "give a guidance above 1, or leave it out"
            raise InputError(
                f"the negative prompt has no effect on {name} at a guidance of {filled.guidance}; {advice}"
            )
        # Both 0 and 1 are in common use for turning guidance off.
        if request.guidance not in (None, 0, 1) and not run.is_guided:
            raise InputError(f"a guidance of {request.guidance:g} has no effect on this {name}; leave it out")


def _checked_loras(loras: Sequence[Lora]) -> list[Lora]:
    if len(loras) > MOST_LORAS:
        raise InputError(f"there are {len(loras)} LoRAs; give at most {MOST_LORAS}")
    checked = [Lora(*each) if isinstance(each, tuple | list) else Lora(each) for each in loras]
    for source, scale in checked:
        if not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
            raise InputError(f"the scale of {source} is {scale!r}; give a number such as 0.8")
    return checked


def _is_negative(text: str, request: ImageRequest) -> bool:
    """`text` is one of the two prompts, perhaps within a template. Either prompt may contain the other."""
    negative, prompt = request.negative_prompt or "", request.prompt or ""
    return bool(negative) and negative in text and (prompt not in text or len(negative) > len(prompt))


def _nbytes(weights: Iterable[Weight], quantize: str | None = None) -> int:
    """With `quantize`, as if every weight could take that type."""
    total = 0
    for weight in weights:
        shape, stored = weight.type.shape, weight.type.dtype
        types = [stored, QUANT_TYPES[quantize.upper()]] if quantize else [stored]
        total += min(math.prod(shape) * each.block_bytes // each.block for each in types)
    return total


def _public_name(source: Source) -> str:
    path = Path(source).expanduser()
    return path.resolve().name if path.is_dir() else path.name if path.exists() else str(source)
