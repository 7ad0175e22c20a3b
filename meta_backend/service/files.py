"""Fetches all that a model's replicas will read. Importing this does not import Ray."""

from meta_backend.io.checkpoints.model_source import split_revision
from meta_backend.io.hub.hub_folder import HubFolder
from meta_backend.service.config import ModelConfig
from meta_backend.tasks.model_spec import SpecOptions
from meta_backend.tasks.registry import open_model


def fetch_model(model: ModelConfig) -> str:
    """Refuses a model that could not load. Returns its source, pinned to a commit if it is on the hub."""
    spec = open_model(model.source, SpecOptions(**model.spec_options))
    spec.fetch_extras(model.source)
    folder = spec.folder
    return f"{split_revision(model.source)[0]}@{folder.commit}" if isinstance(folder, HubFolder) else model.source
