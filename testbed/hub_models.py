"""Folders of real models, from the hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download

_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
_MODULE_FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)


def download_model(name, local_files_only=False):
    """It asks for each file by name, since a mirror of the hub may serve a repository's files but not their list."""
    files = (*_FILES, "spiece.model") if "t5" in name else _FILES
    if name != "google-t5/t5-small":
        files += ("special_tokens_map.json",)
    if name.startswith("sentence-transformers/"):
        files += _MODULE_FILES
    paths = [Path(hf_hub_download(name, file, local_files_only=local_files_only)) for file in files]
    return paths[0].parent
