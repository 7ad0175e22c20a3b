"""A user's PyTorch module, compiled for a mesh. Importing this imports torch."""

import contextlib
import inspect
from typing import Any, Self

import torch

from meta_backend.api.torch_runner import ModuleChanged, ModuleRunner, RunnerOptions
from meta_backend.api.weights import Shard
from meta_backend.compat.torch import uncompiled
from meta_backend.compat.torch_export import HOST
from meta_backend.errors import InputError
from meta_backend.io.checkpoints.model_source import Source
from meta_backend.io.checkpoints.state_dict import open_state_dict
from meta_backend.runtime.forks import UnpicklableError
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.sharding.layout import Policy


class CompiledModule(torch.nn.Module):
    """A module that `Mesh.compile_torch` has spread over the devices. Any thread may call it, as the original was.

    It has no parameters of its own. The original's other attributes, such as `config`, can be read from it. A change
    to the original's weights, settings or hooks takes effect at the next call.

    Example:
        >>> fast = mesh.compile_torch(torch.nn.Linear(4, 8))
        >>> fast(torch.ones(3, 4)).shape
        torch.Size([3, 8])
    """

    def __init__(
        self, module: torch.nn.Module, policy: Policy, weights: Source | None, quantize: str | None, shard: Shard
    ) -> None:
        super().__init__()
        self.training = module.training
        checkpoint = None if weights is None else open_state_dict(weights)
        self._runner = ModuleRunner(uncompiled(module), policy, checkpoint, quantize, shard, RunnerOptions())

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module on the devices.

        Raises:
            InputError: The module does not take these arguments, branches on their data, is training, or an input
                needs gradients.
            PolicyError: The policy does not fit these inputs.
            DeviceError: The mesh is closed, the weights or the call do not fit in memory, or a device failed.
        """
        with contextlib.suppress(ModuleChanged):
            return self._runner.speculate(args, kwargs)
        return self._runner.call(args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Say which device holds what, what moves between them, and what is left in PyTorch.

        Args:
            *args, **kwargs: Arguments to plan for, without running. With none, it shows the last call.

        Returns:
            The plan. Print it, show it in a notebook, or take its `svg()`.

        Raises:
            InputError: There are no arguments, and the module has not been called yet.

        Example:
            >>> print(fast.explain(torch.ones(3, 4)))
        """
        prepared = self._runner.prepare(args, kwargs, load=False)[0] if args or kwargs else self._runner.last
        if prepared is None:
            raise InputError("nothing has been planned yet; call the module first, or give explain its arguments")
        return prepared.explain()

    def sleep(self) -> None:
        """Give the devices' memory back. The next call loads the weights again."""
        self._runner.model.sleep()

    def unload(self) -> None:
        """Free the weights on every device, after which calls raise InputError. Dropping this module does the same."""
        self._runner.is_unloaded = True
        self._runner.model.sleep(for_good=True)

    def train(self, mode: bool = True) -> Self:
        """Set the original's mode too."""
        self._runner.module.train(mode)
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"{type(self._runner.module).__name__}: {self._runner.model.summary()}"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        found = getattr(self._runner.module, name)
        if inspect.ismethod(found):
            raise AttributeError(
                f"only forward is compiled, so {name} would run in PyTorch; call it on the original, or compile a "
                "module whose forward calls it"
            )
        # Callers send their inputs to a module's `device`.
        return HOST if isinstance(found, torch.device) and found.type == "meta" else found

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UnpicklableError
