"""What the folder that a pipeline was loaded from says about its parts."""

from types import ModuleType
from typing import Any

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.model_folder import PIPELINE_INDEX
from meta_backend.io.checkpoints.model_source import locate
from meta_backend.io.hub.folder import Folder


def own_folder(pipeline: Any) -> Folder | None:
    """None if it came from a single file, or its files are gone."""
    try:
        folder, file = locate(pipeline.name_or_path, (PIPELINE_INDEX,)) if pipeline.name_or_path else (None, None)
    except ModelFileError:
        return None
    return None if file else folder


def has_own_files(pipeline: Any, name: str) -> bool:
    return _entry(own_folder(pipeline), name)[1] is not None


def stored_class(folder: Folder | None, name: str, library: ModuleType) -> Any:
    """The class that model_index.json gives for a part, if it is one of that library's."""
    library_name, class_name = _entry(folder, name)
    return getattr(library, class_name, None) if library_name == library.__name__ else None


def _entry(folder: Folder | None, name: str) -> tuple[Any, Any]:
    entry = ((folder and folder.json(PIPELINE_INDEX)) or {}).get(name)
    return (entry[0], entry[1]) if isinstance(entry, list) and len(entry) == 2 else (None, None)
