"""What a replica tells the gateway about its model, once it has loaded."""

import contextlib
from typing import Any, NamedTuple

from meta_backend.errors import ModelFileError
from meta_backend.io.hub.hub_folder import HubFolder
from meta_backend.io.outputs.model_card import Card, CodecCard, VoiceCard
from meta_backend.service.config import ModelConfig
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.tasks.codec import Codec
from meta_backend.tasks.encoder_card import encoder_card
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.stages import Stages
from meta_backend.tasks.voice import Voice

_PROMPT, _TOKEN_IDS = "a red fox in snow", [3, 4, 5, 1]
_SENTENCE, _DIGITS = "A red fox in snow.", "1, 2, 3."
_GREETINGS = {"hebrew": "שלום", "japanese": "こんにちは", "thai": "สวัสดี"}
"""For the phoneme types that read one script."""
_EXAMPLE_FRAMES, _EXAMPLE_LETTERS = 2, 8


class Introduction(NamedTuple):
    card: Card
    plan: str
    """As an SVG picture."""
    example: Any
    """An input that the model takes: text, token ids or codes."""
    spec: EncoderSpec | None = None
    """With it the gateway tokenizes and checks requests, and needs no files."""
    no_tokenizer: bool = False
    no_embeddings: str | None = None
    """Why an encoder gives no embeddings, such as a module that is not supported."""
    encodes_audio: bool = False
    """Whether it is a codec that has its encoder."""


def introduce(model: Any, config: ModelConfig) -> Introduction:
    spec = model._spec
    if isinstance(model, Voice):
        voice = VoiceCard(sample_rate=model.sample_rate, speakers=model.speakers)
        return Introduction(voice, _plan_of_stages(model), _speakable_text(model))
    if isinstance(model, Codec):
        codec = CodecCard(sample_rate=model.sample_rate, samples_per_frame=spec.decoder.hop)
        codes = [[0] * spec.decoder.books] * _EXAMPLE_FRAMES
        return Introduction(codec, _plan_of_stages(model), codes, encodes_audio=spec.encoder is not None)
    no_tokenizer = True
    with contextlib.suppress(ModelFileError):
        no_tokenizer = spec.tokenizer is None
    example = _TOKEN_IDS if no_tokenizer else _PROMPT
    no_embeddings = None
    try:
        _ = spec.modules  # they are kept in the spec, so the gateway need not read them
    except ModelFileError as error:
        no_embeddings = str(error).replace(config.source, config.name)  # callers should not learn paths
    if isinstance(folder := spec.architecture.checkpoint.folder, HubFolder):
        folder.check_complete()  # a file that failed to arrive is not one that the model lacks
    return Introduction(encoder_card(spec), model.explain().svg(), example, spec, no_tokenizer, no_embeddings)


def _plan_of_stages(model: Voice | Codec) -> str:
    """All the stages, as `meta-backend plan` draws them. `explain` would show only the one that ran last."""
    sharded, devices = model._model, model._devices
    layout = sharded.layout
    plan = Stages(model._spec.stages(devices), sharded.types).plan(layout)
    return Explanation(plan, devices, layout.preset, layout.reason).svg()


def _speakable_text(voice: Voice) -> str:
    """espeak reads digits in every language. A voice that reads letters itself knows only its own alphabet."""
    settings = voice._spec.settings
    if settings.phoneme_type == "espeak":
        return _SENTENCE if settings.language.startswith("en") else _DIGITS
    if settings.phoneme_type in _GREETINGS:
        return _GREETINGS[settings.phoneme_type]
    letters = [symbol for symbol in settings.phoneme_id_map if symbol.isalpha() and not symbol.isupper()]
    return "".join(letters[:_EXAMPLE_LETTERS])
