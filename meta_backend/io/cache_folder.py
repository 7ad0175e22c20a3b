"""Where results are kept that are slow to get, but can always be got again."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("META_BACKEND_CACHE") or platformdirs.user_cache_dir("meta-backend"))
