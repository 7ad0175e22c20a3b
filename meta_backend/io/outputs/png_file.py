"""Pictures as PNG files that record how they were made. Importing this imports Pillow."""

import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, PngImagePlugin

SETTINGS_KEY = "meta-backend"
"""The name of the text chunk that holds the settings as JSON. Pillow puts it in an image's `info`."""
FORMAT_VERSION = 1
_FRAME_MILLISECONDS = 1000 / 16  # Wan's rate; a pipeline does not state its own


def with_settings(frames: Sequence[Image.Image], settings: Mapping[str, Any]) -> Image.Image:
    """One image that carries `settings`. It is animated if there are several frames."""
    picture = frames[0]
    if frames[1:]:
        file = io.BytesIO()
        picture.save(file, "PNG", save_all=True, append_images=frames[1:], duration=_FRAME_MILLISECONDS)
        picture = Image.open(file)
    picture.info[SETTINGS_KEY] = json.dumps({"version": FORMAT_VERSION, **settings}, ensure_ascii=False)
    return picture


def settings_of(picture: Image.Image) -> dict[str, Any]:
    """The settings of a picture that was generated, or that was opened from the bytes of `png_bytes`."""
    return dict(json.loads(picture.info[SETTINGS_KEY]))


def png_bytes(picture: Image.Image) -> bytes:
    """A generated picture as a PNG file with its settings. A video becomes an animated PNG."""
    text = PngImagePlugin.PngInfo()
    text.add_itxt(SETTINGS_KEY, picture.info[SETTINGS_KEY])
    file = io.BytesIO()
    picture.save(file, "PNG", pnginfo=text, save_all=getattr(picture, "is_animated", False))
    return file.getvalue()
