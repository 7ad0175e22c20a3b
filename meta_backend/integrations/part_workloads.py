"""The graph of each part of a pipeline for one picture. It is made with no devices and no weights, for planning."""

import copy
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from meta_backend.api.weights import quantized_for
from meta_backend.compat.torch_export import HOST
from meta_backend.frontends.torch import nesting
from meta_backend.frontends.torch.capture_cache import CaptureCache
from meta_backend.frontends.torch.importer import import_capture
from meta_backend.frontends.torch.module_state import ModuleState
from meta_backend.integrations.dry_run import Arguments, DryRun
from meta_backend.integrations.pipeline_building import meta_module, part_class
from meta_backend.integrations.pipeline_files import PipelineFiles
from meta_backend.io.tensors.converted_tensor import Weight
from meta_backend.ir.dtypes import TensorType
from meta_backend.sharding.planning import partition
from meta_backend.sharding.search.banding import plan_bands
from meta_backend.sharding.search.capacity import Limit
from meta_backend.tasks.model_spec import Workload


class PartWorkload(NamedTuple):
    types: Mapping[str, TensorType]
    input_names: Collection[str]
    work: Workload
    """One call."""
    calls: int
    """How many such calls a picture takes."""


def part_workloads(files: PipelineFiles, run: DryRun, quantize: str | None) -> Iterator[tuple[str, PartWorkload]]:
    """By name, in the order in which the parts run."""
    for name, encoder in files.encoders.items():
        if lengths := run.tokens[name]:
            spec = encoder.spec(quantize)
            yield name, PartWorkload(spec.types, spec.input_names, spec.workload((), max(lengths)), len(lengths))

    denoiser = files.parts[files.denoiser]
    module = meta_module(part_class(files.folder, files.denoiser), denoiser.config)
    yield files.denoiser, _workload(module, denoiser.weights, run.step[0], len(run.step) * run.steps, quantize)

    if run.decode:
        vae = files.parts["vae"]
        module = meta_module(part_class(files.folder, "vae"), vae.config)
        calls = _decoder_calls(module, run.decode)
        weights = {
            name.removeprefix("decoder."): weight for name, weight in vae.weights.items() if name.startswith("decoder.")
        }
        yield "vae", _workload(module.decoder, weights, calls[-1], len(calls), None)


def band_count(part: PartWorkload, limits: Sequence[Limit], devices: int) -> int:
    """In how many bands of rows a VAE would run within these limits. It is 1 if bands are needless or useless."""
    plan = plan_bands(part.work.graph, part.types, limits, devices)
    return len(plan.programs) if plan else 1


def _decoder_calls(vae: Any, decode: Arguments) -> list[Arguments]:
    """The VAE's own code calls its decoder, which for a video it does frame by frame."""
    calls = []

    def record(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(Arguments(*_moved((args, kwargs), HOST)))

    args, kwargs = _moved((decode.args, decode.kwargs), "meta")
    copied = copy.deepcopy(vae).to("meta")
    copied.decoder.register_forward_pre_hook(record, with_kwargs=True)
    with torch.no_grad():
        copied.decode(*args, **kwargs)
    return calls


def _moved(nest: Any, device: torch.device | str) -> Any:
    """A copy whose tensors have the same shapes and types, and no values."""
    if isinstance(nest, torch.Tensor):
        return torch.empty(nest.shape, dtype=nest.dtype, device=device)
    if isinstance(nest, dict):
        return {key: _moved(value, device) for key, value in nest.items()}
    return type(nest)(_moved(each, device) for each in nest) if isinstance(nest, list | tuple) else nest


def _workload(
    module: torch.nn.Module, weights: Mapping[str, Weight], arguments: Arguments, calls: int, quantize: str | None
) -> PartWorkload:
    template, tensors = nesting.flatten((arguments.args, arguments.kwargs))
    bound = inspect.signature(module.forward).bind(*arguments.args, **arguments.kwargs).arguments
    names = nesting.leaf_names(arguments.kwargs | bound, tensors)
    state = ModuleState(module, weights)
    capture, sizes = CaptureCache(module, records=True).get(template, tensors)
    types = {name: weight.type for name, weight in state.weights.items()}
    graphs = [stage.graph for stage in import_capture(capture, sizes, state, types, names).stages]
    if quantize:
        types = {name: weight.type for name, weight in quantized_for(graphs, state.weights, quantize).items()}
        graphs = [stage.graph for stage in import_capture(capture, sizes, state, types, names).stages]
    graph = max(graphs, key=lambda each: sum(node.flops for node in each.nodes))
    return PartWorkload(types, names, Workload(graph, graph, functools.partial(partition, graph)), calls)
