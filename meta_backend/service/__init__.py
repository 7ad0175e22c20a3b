"""Models over HTTP, on Ray Serve. A Serve config's `import_path` is `meta_backend.service:build`."""

from collections.abc import Mapping
from typing import Any


def build(args: Mapping[str, Any]) -> Any:
    """The Serve application for `args`, which has the fields of a config file."""
    from meta_backend.service.config import parse_config
    from meta_backend.service.ingress import application

    return application(parse_config(args, "the application's args"))
