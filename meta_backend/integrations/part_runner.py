"""The runner of a denoiser, text encoder or VAE, which shares its mesh with the other parts of a picture."""

import functools
from collections.abc import Collection, Mapping

import torch

from meta_backend.api.mesh import Mesh
from meta_backend.api.torch_runner import ModuleRunner, RunnerOptions
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.io.tensors.converted_tensor import Weight
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.io.tensors.views import unrounded
from meta_backend.runtime.model import ShardedModel
from meta_backend.sharding.layout import Policy


def shard_part(
    mesh: Mesh, kernels: KernelOptions, weights: Mapping[str, Loadable], inputs: Collection[str], policy: Policy
) -> ShardedModel:
    """Parts that do not fit together take turns on the devices."""
    model = mesh._shard(weights, inputs, policy, kernels)
    model.take_turns()
    return model


def part_runner(
    twin: torch.nn.Module,
    weights: Mapping[str, Weight],
    mesh: Mesh,
    policy: Policy,
    kernels: KernelOptions,
    options: RunnerOptions,
    quantize: str | None = None,
) -> ModuleRunner:
    """`twin` is the part's copy on the meta device."""
    if kernels.precision == "exact":
        weights = {name: unrounded(weight) for name, weight in weights.items()}
    return ModuleRunner(twin, policy, weights, quantize, functools.partial(shard_part, mesh, kernels), options)
