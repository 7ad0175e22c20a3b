"""What `meta-backend plan` finds for a whole pipeline, as the data of its JSON."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from meta_backend.backends.kinds import kind_of
from meta_backend.cli.pipeline import open_pipeline
from meta_backend.cli.plan_report import devices_for, model_report
from meta_backend.errors import DeviceError
from meta_backend.integrations.image_request import EXAMPLE_PROMPT, ImageRequest
from meta_backend.io.tensors.quantizing import check_quantize
from meta_backend.runtime.devices import parse_device_specs
from meta_backend.sharding.demand import ONE_CALL, Demand
from meta_backend.sharding.program import Plan
from meta_backend.sharding.search.capacity import Limit, fits, footprints_under


def pipeline_report(arguments: argparse.Namespace) -> tuple[dict[str, Any], Plan | None]:
    """The report, and the denoiser's plan if it fits. Each part is planned as if it had the devices to itself."""
    check_quantize(arguments.quantize)
    files = open_pipeline(arguments, arguments.model, download=False)
    from meta_backend.integrations.part_workloads import band_count, part_workloads

    width, height = arguments.size or (None, None)
    prompt = EXAMPLE_PROMPT if files.defaults.takes_prompt else None
    options = {name: getattr(arguments, name) for name in ("steps", "guidance", "frames")}
    count = 1 if arguments.count is None else arguments.count
    request = files.check(ImageRequest(prompt, width=width, height=height, count=count, **options))
    run = files.dry_run(request)

    parts: dict[str, dict[str, Any]] = {}
    plans: dict[str, Plan] = {}
    with devices_for(arguments) as (config, profile_for):
        for name, part in part_workloads(files, run, arguments.quantize):
            profile = profile_for(part.work.typical, part.types)
            limits = profile.limits or _host_limits(arguments, config.names)
            policy = arguments.policy if name == files.denoiser else "auto"
            bands = band_count(part, limits, len(config.names)) if name == "vae" else 1
            demand = Demand(min(count, len(config.names)), run.branch_calls) if name == files.denoiser else ONE_CALL
            try:
                # In bands it does the same work, and so it is predicted as a whole.
                profile = profile._replace(limits=limits if bands == 1 else [])
                found, plans[name] = model_report(part, part.work, policy, config, profile, demand)
                found["seconds"] = next(each["seconds"] for each in found["prediction"]["candidates"] if each["chosen"])
            except DeviceError as error:
                weight_bytes = sum(value.nbytes for value in part.work.graph.weights.values())
                found = {"weight_bytes": weight_bytes, "problem": str(error)}
            parts[name] = found | {"calls": part.calls, "bands": bands}

    all_fit = len(plans) == len(parts)
    is_known = {rank for limit in limits for rank in limit.ranks} == set(range(len(config.names)))
    in_flight = step_seconds = None
    if prediction := parts[files.denoiser].get("prediction"):
        in_flight = prediction["callers"]
        step_seconds = prediction["round_seconds"] / in_flight * len(run.step) / run.branch_calls
    others = [part for name, part in parts.items() if name != files.denoiser]
    report = {
        "version": 1,
        "model": arguments.model,
        "pipeline": files.class_name,
        "width": request.width,
        "height": request.height,
        "frames": request.frames,
        "steps": run.steps,
        "guidance": request.guidance,
        "devices": list(config.names),
        "warnings": [warning for part in parts.values() for warning in part.get("warnings", ())],
        "memory_is_known": is_known,
        "fits": all_fit if is_known or not all_fit else None,
        "take_turns": _must_take_turns(plans, limits) if all_fit and is_known else None,
        "step_seconds": step_seconds,
        "pictures_in_flight": in_flight,
        "picture_seconds": _picture_seconds(others, run.steps, step_seconds) if all_fit else None,
        "denoiser": files.denoiser,
        "parts": parts,
    }
    return report, plans.get(files.denoiser)


def _picture_seconds(other_parts: Sequence[Mapping[str, Any]], steps: int, step_seconds: Any) -> float:
    return float(steps * step_seconds + sum(part["seconds"] * part["calls"] for part in other_parts))


def _host_limits(arguments: argparse.Namespace, names: Sequence[str]) -> list[Limit]:
    """CPUs of this host share its memory, which is known without starting them."""
    is_elsewhere = arguments.hardware or any(spec.host for spec in parse_device_specs(arguments.devices))
    if is_elsewhere or any(kind_of(name).is_accelerator for name in names):
        return []
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    return [Limit("cpu (free memory)", range(len(names)), free)]


def _must_take_turns(plans: Mapping[str, Plan], limits: Sequence[Limit]) -> bool:
    """Together, the parts need all their weights, and the activations and buffers of the one that is running."""
    parts = [footprints_under(plan, limits) for plan in plans.values()]
    for running in parts:
        others = [part for part in parts if part is not running]
        left = [
            limit._replace(nbytes=limit.nbytes - sum(part[r].resident_bytes for part in others for r in limit.ranks))
            for limit in limits
        ]
        if not fits(running, left):
            return True
    return False
