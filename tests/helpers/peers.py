"""Other projects that some tests compare with. They are not installed, so environment variables say where they are."""

import os
from pathlib import Path

import pytest

_PEERS = {
    "COMFYUI": "a checkout of ComfyUI, with this package in its venv",
    "COMFYUI_GGUF": "a checkout of ComfyUI-GGUF",
    "COMFY_KITCHEN": "a checkout of comfy-kitchen",
    "SD_CLI": "stable-diffusion.cpp's sd-cli",
}


def peer(variable):
    if not os.environ.get(variable):
        pytest.skip(f"needs a peer: set {variable} to {_PEERS[variable]}")
    return Path(os.environ[variable]).absolute()
