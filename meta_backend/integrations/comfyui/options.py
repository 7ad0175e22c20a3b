"""Sorts the `transformer_options` of a denoiser's call into what the devices carry out, and what must be refused."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

_PLAIN = (torch.Tensor, torch.device, torch.dtype, bool, int, float, str, type(None))
# ComfyUI has run these around the call.
_OUTSIDE = ("callbacks", "wrappers")
_WRAPPERS_INSIDE = "diffusion_model"
# These differ in every run, so each run would need a new plan. Only patches and a few video models read them.
_OF_THE_RUN = ("uuids", "sample_sigmas")


class Withheld:
    """Stands for an option that the devices are not given. A model that uses it fails, and does not go on without."""


class Patch(NamedTuple):
    """Code that a node wants to run inside the denoiser."""

    option: str
    code: object

    @property
    def author(self) -> str:
        """The class in which it was written, which is usually the node's."""
        return getattr(self.code, "__qualname__", type(self.code).__qualname__).partition(".")[0]


def patches_in(options: Mapping[str, Any]) -> list[Patch]:
    inside = {name: value for name, value in options.items() if name not in (*_OUTSIDE, *_OF_THE_RUN)}
    inside["wrappers"] = options.get("wrappers", {}).get(_WRAPPERS_INSIDE)
    return [Patch(name, code) for name, value in inside.items() for code in objects_in(value)]


def for_devices(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the devices are given. Any patches must have been refused before."""
    kept = {name: value for name, value in options.items() if name not in _OUTSIDE}
    return kept | {name: Withheld() for name in _OF_THE_RUN if name in options}


def objects_in(nest: object) -> Iterator[object]:
    """Whatever in it is not plain data."""
    if isinstance(nest, Mapping | list | tuple):
        for each in nest.values() if isinstance(nest, Mapping) else nest:
            yield from objects_in(each)
    elif not isinstance(nest, _PLAIN):
        yield nest
