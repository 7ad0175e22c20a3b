"""The versions that all hosts of a cluster must share."""

import importlib.metadata
import platform
from collections.abc import Mapping

from meta_backend.runtime.ray.node_agent import installed


def engine_versions() -> dict[str, str]:
    """Ray itself refuses a node or a driver in which these differ."""
    return {"Python": platform.python_version(), "ray": importlib.metadata.version("ray")}


def versions() -> dict[str, str]:
    return engine_versions() | installed()


def mismatches(ours: Mapping[str, str], theirs: Mapping[str, str], us: str, them: str) -> list[str]:
    """Each version of `ours` that differs, with what to do at our end."""
    return [
        f"{us} has {name} {version}, but {them} has {theirs.get(name, 'none')}; {_fix(name, theirs.get(name))}"
        for name, version in ours.items()
        if theirs.get(name) != version
    ]


def _fix(name: str, wanted: str | None) -> str:
    if wanted is None:
        return f"install {name} on both"
    if name == "Python":
        return f"install meta-backend under that Python, such as in `uv venv --python {wanted}`"
    if name == "meta-backend":
        return "install the same release or commit on both (what follows the + is a digest of the code)"
    return f"run `pip install {name}=={wanted}`"
