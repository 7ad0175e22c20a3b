"""Tells the user what of a module does not run on the devices, or not as it was written."""

import inspect
import traceback
import warnings
from collections import Counter

import torch

from meta_backend.compat import torch_export
from meta_backend.errors import InputError
from meta_backend.frontends.torch.staged_call import Reason, StagedCall

_USUAL_CAPTURES = 8


def refuse_training(module: torch.nn.Module, staged: StagedCall) -> None:
    """A module that was left in training mode is fine, as long as that changes nothing."""
    if any(each.training for each in module.modules()):
        for call, _, detail in staged.host_calls:
            if detail in ("in training", "with dropout") or torch_export.is_dropout(call.op):
                raise InputError(
                    f"{type(module).__name__} is in training mode, but a compiled module is for inference; call its "
                    f"eval() first\n  at {call.line}"
                )


class Warner:
    """Gives each warning about one module once."""

    def __init__(self, name: str) -> None:
        self._name, self._causes = name, set[str]()

    def warn(self, staged: StagedCall, exports: int) -> None:
        for each in staged.host_calls:
            if each.reason is Reason.LACKING:
                lack = f"the devices lack {each.label}, so it runs in PyTorch, in this process"
                self._once(each.label, f"{lack}\n  at {each.call.line}")
        if call := staged.narrowed:
            self._once("float64", f"the devices compute in float32 where {self._name} has float64\n  at {call.line}")
        if exports > _USUAL_CAPTURES:
            self._once(
                "captures",
                f"{self._name} has been captured {exports} times, which is slow. Each new value of an argument that is "
                "not a tensor needs a capture, so pass what changes as a tensor",
            )

    def _once(self, cause: str, message: str) -> None:
        if cause not in self._causes:
            self._causes.add(cause)
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
            depth = next((at for at, file in enumerate(files) if not file.startswith(torch_export.LIBRARIES)), 0)
            warnings.warn(message, stacklevel=depth + 1)


def notes_on(staged: StagedCall) -> list[str]:
    """The lines that `explain` adds to the plan."""
    left = Counter(
        (each.label, each.call.line) for each in staged.host_calls if each.reason in (Reason.LACKING, Reason.FOLLOWING)
    )
    notes = [f"Left in PyTorch: {count} x {label}, at {line}" for (label, line), count in left.items()]
    if wide := [each.call for each in staged.host_calls if each.reason is Reason.WIDE]:
        notes.append(f"The caller prepares the inputs in 64 bits, with {len(wide)} ops up to {wide[-1].line}")
    if (graphs := sum(bool(stage.results) for stage in staged.stages)) > 1:
        notes.append(f"The devices run {graphs} graphs in turn, and this is the one with the most work.")
    return notes
