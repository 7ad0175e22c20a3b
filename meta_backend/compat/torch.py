"""Every trick with torch's and transformers' modules that relies on their insides. Importing this imports torch."""

from typing import Any, Self

import torch


class MoveAwareModule(torch.nn.Module):
    """A module that is told when `to`, `cpu` or an offloading hook has moved it. torch has no public hook for that."""

    def moved(self, before: torch.device, after: torch.device) -> None:
        """Is called after each conversion, with the devices of the module's first parameter."""

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        before = next(self.parameters()).device
        super()._apply(*arguments, **options)
        self.moved(before, next(self.parameters()).device)
        return self


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def module_that_saves_nothing(kind: Any) -> Any:
    """An empty instance of one of transformers' classes, whose `save_pretrained` writes no file."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    module.save_pretrained = lambda folder: None
    return module
