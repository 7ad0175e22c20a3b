"""meta-backend fetch"""

import argparse
import warnings

from meta_backend.cli.service_config import service_config
from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.piper_voice import is_voice
from meta_backend.io.hub.hub_folder import HubFolder
from meta_backend.service.config import ModelConfig
from meta_backend.service.files import fetch_model
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.opening import open_model


def run(arguments: argparse.Namespace) -> None:
    for model in service_config(arguments, named=False).models:
        pinned = fetch_model(model)
        if not is_voice(pinned):
            _fetch_sentence_modules(model, pinned)
        print(pinned, flush=True)


def _fetch_sentence_modules(model: ModelConfig, pinned: str) -> None:
    """An encoder reads sentence-transformers' files only when it first embeds, which may be offline."""
    found = open_model(pinned, model.component)
    if not (isinstance(found, Checkpoint) and isinstance(found.folder, HubFolder)):
        return
    spec = EncoderSpec(found, **model.spec_options)
    try:
        _ = spec.modules
    except ModelFileError as error:
        found.folder.check_complete()
        warnings.warn(f"{model.source} can encode, but gives no embeddings: {error}", stacklevel=1)
