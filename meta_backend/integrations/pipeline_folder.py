"""The parts of a diffusers pipeline, and where their files are. Importing this does not import torch."""

from typing import Any

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.model_folder import CONFIG, PIPELINE_INDEX
from meta_backend.io.checkpoints.model_source import Source, locate, split_revision
from meta_backend.io.hub.folder import Folder
from meta_backend.io.hub.hub_folder import HubFolder

_DENOISERS = ("transformer", "unet")
_SCHEDULER_CONFIG = "scheduler_config.json"
_WHOLE_VOCABULARY = "tokenizer.json"
_VOCABULARY_PIECES = ("vocab.json", "merges.txt", "spiece.model", "tokenizer.model", "vocab.txt")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_PROCESSOR_SETTINGS = ("processor_config.json", "preprocessor_config.json", "chat_template.json")


class PipelineFolder:
    """A folder or hub model with a model_index.json. Files on the hub are fetched when they are first asked for."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.root, file = locate(source, (PIPELINE_INDEX,))
        index = None if file else self.root.json(PIPELINE_INDEX)
        if index is None:
            raise ModelFileError(
                f"{source} is not a diffusers pipeline, which is a folder with a {PIPELINE_INDEX}; name the pipeline "
                "that it belongs to, for its settings and tokenizers, and give the file as the denoiser (--denoiser). "
                "An all-in-one file can be the VAE (--vae) and the text encoders (--text-encoder) too"
            )
        self.class_name = index.get("_class_name")
        entries = {name: value for name, value in index.items() if not name.startswith("_")}
        self.parts: dict[str, list[Any]] = {name: value for name, value in entries.items() if _names_a_class(value)}
        """The library and the class of each part that the pipeline has."""
        self.settings = {name: value for name, value in entries.items() if not isinstance(value, list)}
        self.encoders = sorted(name for name in self.parts if name.startswith("text_encoder"))
        self.tokenizers = sorted(name for name in self.parts if name.startswith("tokenizer"))
        self.denoiser = next((name for name in _DENOISERS if name in self.parts), None)

    @property
    def pinned(self) -> str:
        """Its name, with the commit if it is on the hub."""
        return pinned_name(self.source, self.root)

    def part(self, name: str) -> Folder:
        """The first pipelines, such as DDPM, keep their parts' files beside the index."""
        marker = _SCHEDULER_CONFIG if name == "scheduler" else CONFIG
        if self.root.child(name).get(marker):
            return self.root.child(name)
        if name in ("scheduler", self.denoiser) and self.root.get(marker):
            return self.root
        raise ModelFileError(f"{self.source} lacks {name}/{marker}; it is incomplete, so download it again")

    def config(self, name: str) -> dict[str, Any]:
        return self.part(name).json(_SCHEDULER_CONFIG if name == "scheduler" else CONFIG) or {}

    def tokenizer(self, name: str) -> Folder:
        """Its folder, with all the files that transformers will read there."""
        folder = self.root.child(name)
        if not folder.get(_WHOLE_VOCABULARY):
            found = [file for file in _VOCABULARY_PIECES if folder.get(file)]
            if not found:
                raise ModelFileError(f"{self.source} has no vocabulary in {name}; download it again")
        for file in _TOKENIZER_SETTINGS:
            folder.get(file)
        if "Processor" in self.parts[name][1]:
            for file in _PROCESSOR_SETTINGS:
                folder.get(file)
        return folder


def pinned_name(source: Source, folder: Folder) -> str:
    """`source`, with its commit if `folder` is on the hub."""
    if isinstance(folder, HubFolder):
        return f"{split_revision(str(source))[0]}@{folder.commit}"
    return str(source)


def _names_a_class(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str) for word in entry)
