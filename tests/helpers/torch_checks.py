"""Compares a compiled module with eager PyTorch."""

import dataclasses

import torch


class Function(torch.nn.Module):
    """A module whose forward is `function(module, ...)`, with the given attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def assert_alike(found, expected, tolerance=1e-4):
    """The same types all the way down, and each float tensor within that relative error."""
    assert type(found) is type(expected)
    if torch.is_tensor(expected):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if expected.is_floating_point() or expected.is_complex():
            wide = torch.promote_types(expected.dtype, torch.float64)
            assert (found.to(wide) - expected.to(wide)).norm() <= tolerance * expected.to(wide).norm()
        else:
            assert torch.equal(found, expected)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_alike(list(found.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif dataclasses.is_dataclass(expected) or (hasattr(expected, "__dict__") and not callable(expected)):
        assert_alike(vars(found), vars(expected), tolerance)
    else:
        assert found == expected


@torch.no_grad()
def check(fast, module, *args, **kwargs):
    assert_alike(fast(*args, **kwargs), module(*args, **kwargs))


def runs_wholly_on_devices(fast):
    return "Left in PyTorch" not in str(fast.explain())
