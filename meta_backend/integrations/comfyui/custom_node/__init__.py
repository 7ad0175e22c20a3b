"""The nodes of meta-backend. `meta-backend comfyui install` wrote this folder, and replaces it when it runs again."""

import importlib.util
import sys

if importlib.util.find_spec("meta_backend") is None:
    raise ImportError(
        f"meta-backend is not installed for ComfyUI's Python; run `{sys.executable} -m pip install` on it"
    )

from meta_backend.integrations.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

WEB_DIRECTORY = "web"
__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]
