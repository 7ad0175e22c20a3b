"""Fetches all that a model's replicas will read. Importing this does not import Ray."""

import contextlib
import warnings

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.model_source import split_revision
from meta_backend.io.hub.hub_folder import HubFolder
from meta_backend.service.config import ModelConfig
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.opening import open_model


def fetch_model(model: ModelConfig) -> str:
    """Refuses a model that could not load. Returns its source, pinned to a commit if it is on the hub."""
    found = open_model(model.source, model.component)
    if isinstance(found, Checkpoint):
        spec = EncoderSpec(found, **model.spec_options)
        with contextlib.suppress(ModelFileError):  # without a tokenizer it still takes ids
            _ = spec.tokenizer
        try:
            _ = spec.modules
        except ModelFileError as error:
            if isinstance(found.folder, HubFolder):
                found.folder.check_complete()
            warnings.warn(f"{model.source} can encode, but gives no embeddings: {error}", stacklevel=1)
    folder = found.folder
    return f"{split_revision(model.source)[0]}@{folder.commit}" if isinstance(folder, HubFolder) else model.source
