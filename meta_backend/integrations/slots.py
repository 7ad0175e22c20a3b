"""The place of a text encoder in a pipeline, and whether another encoder fits there."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from meta_backend.errors import InputError, ModelFileError
from meta_backend.integrations.profiles import PipelineProfile, profile_of
from meta_backend.integrations.torch_encoder import sharded_encoders
from meta_backend.io.checkpoints.model_folder import CONFIG, PIPELINE_INDEX
from meta_backend.io.checkpoints.model_source import locate
from meta_backend.io.outputs.model_card import EncoderCard

# For each architecture that a card names, how transformers' classes of it start.
_CLASS_NAMES = {
    "CLIP": "CLIP",
    "T5": "U?M?T5",
    "Gemma 3": "Gemma3",
    "Llama": "Llama|Qwen|Mistral|Ministral",
    "BERT": "Bert|(XLM)?Roberta",
}


class Slot:
    """`name` is an attribute of `pipeline`, such as "text_encoder_2". It may hold None."""

    def __init__(self, pipeline: Any, name: str) -> None:
        self.pipeline, self.name = pipeline, name
        self.module = getattr(pipeline, name)
        self._profile = profile_of(pipeline)
        self._label = f"{name} of {type(pipeline).__name__}"

        parameter = inspect.signature(type(pipeline).__init__).parameters.get(name)
        declared = str(parameter.annotation) if parameter else ""
        is_loaded = self.module is not None and not self.is_sharded
        self._classes = type(self.module).__name__ if is_loaded else declared
        kinds = {kind for kind, start in _CLASS_NAMES.items() if re.search(rf"\b({start})", self._classes)}
        self._architectures = sorted(kinds)

    @property
    def is_sharded(self) -> bool:
        return self.name in sharded_encoders(self.pipeline)

    @property
    def projects(self) -> bool:
        return "WithProjection" in self._classes

    def check_takes_only_text(self) -> None:
        if self._profile.sends_images and self._architectures != ["CLIP"]:
            raise InputError(
                f"{self._label} is given an image with each prompt, but a sharded encoder takes only text; leave it "
                "unsharded"
            )

    def profile(self, depth: int, layers: Sequence[int] | None) -> PipelineProfile:
        """For an encoder of `depth` layers, of which the user may have chosen some."""
        usual = self._profile.layers
        if layers is None and usual and max(usual) <= depth:
            return self._profile
        return replace(self._profile, layers=layers)

    def check_fits(self, card: EncoderCard, vocabulary: int | None, replacement: str) -> None:
        """Refuse an encoder from elsewhere that would fail, or give nonsense, at the first prompt."""
        advice = "give this pipeline's own kind of encoder, or name the one that it should replace"
        if self._architectures and card.architecture not in self._architectures:
            expected = " or ".join(self._architectures)
            raise InputError(f"{self._label} must be {expected}, but {replacement} is {card.architecture}; {advice}")

        own = self._own_config()
        widths = self._widths(own)
        if widths and card.width not in widths:
            raise InputError(f"{self._label} is {widths[0]} wide, but {replacement} is {card.width}; {advice}")
        if self.projects and card.projection and card.projection != own.get("projection_dim", card.projection):
            raise InputError(
                f"{self._label} projects to {own['projection_dim']}, but {replacement} to {card.projection}; {advice}"
            )
        deepest = max(self._profile.layers or [0])
        if not card.layers and card.depth < deepest <= own.get("num_hidden_layers", deepest):
            raise InputError(f"{self._label} is read at layer {deepest}, but {replacement} has {card.depth}; {advice}")

        # T5-XXL and UMT5-XXL differ in little else. Spare rows and added tokens make only a small difference.
        sizes = [size for size in (own.get("vocab_size"), self._tokenizer_size()) if size]
        if vocabulary and sizes and not any(0.9 < vocabulary / size < 1.1 for size in sizes):
            raise InputError(
                f"{self._label} has a vocabulary of {sizes[0]:,} tokens, but {replacement} has {vocabulary:,}, "
                f"so it belongs to another tokenizer; {advice}"
            )

    def _own_config(self) -> dict[str, Any]:
        """Of the encoder that the pipeline came with, as far as it is known."""
        config = {}
        if hasattr(getattr(self.module, "config", None), "to_dict"):
            config = self.module.config.to_dict()
        elif self.pipeline.name_or_path:
            try:
                folder, _ = locate(self.pipeline.name_or_path, (PIPELINE_INDEX,), cached_only=True)
                config = folder.child(self.name).json(CONFIG) or {}
            except ModelFileError:  # it came from a single file, or its files are gone: the denoiser still tells
                pass
        return config | (config.get("text_config") or {})

    def _widths(self, own: dict[str, Any]) -> list[int]:
        """The denoiser may have been replaced to suit another encoder, so its width is as good as the old one's."""
        widths = [own.get("hidden_size", own.get("d_model"))]
        denoiser = getattr(getattr(self.pipeline, "transformer", None), "config", None)
        if self._profile.width_key and self._architectures != ["CLIP"]:
            widths.append(getattr(denoiser, self._profile.width_key, 0) // self._profile.joined_layers)
        return [width for width in widths if width]

    def _tokenizer_size(self) -> int | None:
        tokenizer = getattr(self.pipeline, self.name.replace("text_encoder", "tokenizer"), None)
        return len(tokenizer) if hasattr(tokenizer, "__len__") else None  # type: ignore[arg-type]
