"""Policy files: versioned TOML that maps name globs to placements, or names a preset."""

import os
import tomllib
from pathlib import Path
from typing import Any

import pydantic

from meta_backend.errors import PolicyError
from meta_backend.sharding.placement import MIRRORED, Mirrored
from meta_backend.sharding.policy.presets import PRESETS
from meta_backend.sharding.policy.split_state import SplitRequest, describe_invalid, split

FORMAT_VERSION = 1
Entry = Mirrored | SplitRequest


class _Entry(pydantic.BaseModel, extra="forbid", strict=True):
    dim: int
    sizes: list[int] | None = None
    ratios: list[float] | None = None


def read_policy_file(path: str | os.PathLike[str]) -> dict[str, Entry | tuple[Entry, ...]] | str | list[str]:
    """The policy that it stands for: globs, a preset, or a preset for each axis."""
    try:
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise PolicyError(f"cannot read the policy file {path} as UTF-8 TOML: {error}") from None

    version = document.pop("version", None)
    if version is None:
        raise PolicyError(f"{path} has no version; add `version = {FORMAT_VERSION}` as its first line")
    if version != FORMAT_VERSION:
        raise PolicyError(f"{path} has version {version!r}, but this release reads version {FORMAT_VERSION}")
    if "preset" in document:
        return _preset(path, document)
    tensors = document.pop("tensors", None)
    if document or not isinstance(tensors, dict):
        found = f"the unknown key {next(iter(document))!r}" if document else "no [tensors] table"
        raise PolicyError(f"{path} has {found}; globs belong under [tensors]")
    return {
        glob: tuple(_choice(path, glob, e) for e in entry) if isinstance(entry, list) else _choice(path, glob, entry)
        for glob, entry in tensors.items()
    }


def _preset(path: str | os.PathLike[str], document: dict[str, Any]) -> str | list[str]:
    preset = document.pop("preset")
    if document:
        raise PolicyError(f"{path} has both a preset and {next(iter(document))!r}; a preset places every tensor itself")
    if not preset or not all(name in PRESETS for name in (preset if isinstance(preset, list) else [preset])):
        raise PolicyError(f"{path} has the preset {preset!r}; give one of {', '.join(PRESETS)}, or a list for a grid")
    return preset


def _choice(path: str | os.PathLike[str], glob: str, entry: object) -> Entry:
    if isinstance(entry, str) and entry.lower() == "mirrored":
        return MIRRORED
    try:
        return split(**_Entry.model_validate(entry).model_dump())
    except pydantic.ValidationError as error:
        problem = describe_invalid(error)
    except PolicyError as error:
        problem = str(error)
    raise PolicyError(f'{path}: {glob!r} is invalid ({problem}); write "{glob}" = {{ dim = 0 }} or "mirrored"')
