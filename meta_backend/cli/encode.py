"""meta-backend encode"""

import argparse
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rich.progress
from rich.console import Console

from meta_backend.cli.display import print_table, size
from meta_backend.cli.profile import perfetto_trace, print_profile
from meta_backend.cluster.devices import check_threads, parse_devices
from meta_backend.cluster.mesh import Mesh
from meta_backend.cluster.model import Progress
from meta_backend.device.executable import Timing
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.errors import InputError
from meta_backend.formats.output_file import check_writable, save_arrays, write_atomically
from meta_backend.formats.prompts import read_prompts
from meta_backend.tasks.recipe import EncoderRecipe
from meta_backend.tasks.text_encoder import TextEncoder


def run(arguments: argparse.Namespace) -> None:
    # Everything that can be refused is refused before Ray starts.
    output, devices = Path(arguments.output), parse_devices(arguments.devices)
    options = KernelOptions(arguments.precision, arguments.kernel)
    check_writable(output)
    check_threads(arguments.threads)
    prompts = arguments.text + (read_prompts(arguments.prompts) if arguments.prompts else [])
    if not prompts:
        raise InputError("there are no prompts; give them as arguments, or as the lines of --prompts FILE")
    recipe = EncoderRecipe(arguments.model)
    recipe.sharding(arguments.policy, len(devices))
    ids, mask = recipe.batch(prompts, pad_to=arguments.pad_to)
    request = (ids, mask, not arguments.no_mask_padding, arguments.zero_padding)

    with contextlib.ExitStack() as meshes:
        with _progress() as progress:
            started = time.perf_counter()
            progress("starting devices", 0, 0)
            mesh = meshes.enter_context(
                Mesh(arguments.devices, threads=arguments.threads, ratios=arguments.ratios, memory=arguments.memory)
            )
            ready = time.perf_counter()
            encoder = TextEncoder(recipe, mesh, arguments.policy, options, progress)
            loaded = time.perf_counter()
            progress("encoding", 0, 0)
            result = encoder._encode(*request)
            encoded = time.perf_counter()
        save_arrays(output, vars(result))

        _print_devices(encoder, mesh)
        print(
            f"started in {ready - started:.1f} s, loaded in {loaded - ready:.1f} s, encoded in {encoded - loaded:.3f} s"
        )
        print(f"wrote {output}: hidden states of shape {result.last_hidden_state.shape}")
        if arguments.profile:
            timings: list[list[Timing]] = [[] for _ in devices]
            encoder._encode(*request, timings)
            print_profile(timings)
            trace = output.with_suffix(".trace.json")
            write_atomically(trace, lambda new: new.write_bytes(perfetto_trace(timings)))
            print(f"wrote {trace}: open it in ui.perfetto.dev")
        if arguments.check:
            encoder.unload()
            # The first device again, with the same thread count, and so the same kernels.
            single = meshes.enter_context(Mesh(devices[0], threads=mesh._threads))
            expected = TextEncoder(recipe, single, "mirrored", options)._encode(*request).last_hidden_state
            difference = result.last_hidden_state - expected
            relative = np.linalg.norm(difference) / np.linalg.norm(expected)
            print(f"against one device: relative L2 error = {relative:.3g}, max|diff| = {abs(difference).max():.3g}")


@contextlib.contextmanager
def _progress() -> Iterator[Progress]:
    """A bar on a terminal, and otherwise a line for each stage."""
    console, stages = Console(stderr=True), []
    columns = (
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    with rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:

        def update(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages.append(stage)
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(stage, total=total or None)
                if not console.is_terminal:
                    console.print(stage)
            bar.update(bar.task_ids[0], completed=done)

        yield update


def _print_devices(encoder: TextEncoder, mesh: Mesh) -> None:
    held = encoder._typical.plan.weight_bytes()
    whole = sum(found.dtype.nbytes(found.shape) for found in encoder._model.types.values())
    print_table(
        ("device", ">threads", ">weights", ">share"),
        (
            (f"{rank} ({name})", mesh._threads if name == "cpu" else "", size(held[rank]), f"{held[rank] / whole:.1%}")
            for rank, name in enumerate(mesh.devices)
        ),
    )
    kernels = sorted({f"{kernel} for {weights}" for kernel, weights in encoder._model.kernels})
    print(f"policy: {encoder._model.sharding.preset or 'custom'}; kernels: {', '.join(kernels)}")
