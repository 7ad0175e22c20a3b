"""meta-backend encode"""

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from meta_backend.api.mesh import Mesh
from meta_backend.api.progress import show_progress
from meta_backend.backends.executable import Timing
from meta_backend.backends.kinds import kind_of
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.cli.display import print_table, size
from meta_backend.cli.mesh import executor_for, start_mesh
from meta_backend.cli.profile import perfetto_trace, print_profile
from meta_backend.errors import DeviceError, InputError
from meta_backend.io.outputs.array_file import ArrayFile
from meta_backend.io.outputs.output_file import check_writable, write_atomically
from meta_backend.io.outputs.partial_output import PartialOutput, room_note
from meta_backend.io.prompts import read_prompts
from meta_backend.runtime.devices import EACH, check_threads, parse_device_specs
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.tasks.bulk import BulkJob, BulkOptions
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.registry import open_encoder
from meta_backend.tasks.text_encoder import TextEncoder
from meta_backend.tasks.token_batch import TokenBatch


def run(arguments: argparse.Namespace) -> None:
    # Everything that can be refused is refused before Ray starts.
    output, specs = Path(arguments.output), parse_device_specs(arguments.devices)
    options = KernelOptions(arguments.precision, arguments.kernel)
    check_writable(output)
    check_threads(arguments.threads)
    _check_flags(arguments)
    choices = {name: getattr(arguments, name) for name in ("component", "tokenizer", "layers", "quantize", "precision")}
    spec = EncoderSpec(open_encoder(arguments.model, arguments.component), **choices)
    if not (arguments.address or any(spec.host == EACH for spec in specs)):
        config = MeshConfig.of([spec.name for spec in specs], arguments.ratios, arguments.memory, arguments.grid)
        spec.layout(arguments.policy, config.grid)

    with contextlib.ExitStack() as cleanup:
        job = cleanup.enter_context(_spooled_job(arguments, spec, output.parent))
        main_field, main_type = next(iter(job.arrays.items()))
        partial = PartialOutput(output, ArrayFile(output.suffix, job.arrays), job.identity(options.precision))
        cleanup.callback(partial.close)
        if partial.done:
            print(f"resuming: {partial.done} of {job.count} prompts are done", file=sys.stderr)
        with _saying_how_to_resume(partial, job.count), show_progress() as progress:
            started = time.perf_counter()
            progress("starting devices", 0, 0)
            mesh = cleanup.enter_context(start_mesh(arguments))
            ready = time.perf_counter()
            encoder = TextEncoder(spec, mesh, arguments.policy, options, progress)
            loaded = time.perf_counter()
            progress("encoding", partial.done, job.count)
            for rows, batch in job.batches(partial.done):
                partial.write(rows, _results(encoder, batch, arguments))
                progress("encoding", partial.done, job.count)
            encoded = time.perf_counter()
        partial.finish()

        _print_devices(encoder, mesh)
        print(
            f"started in {ready - started:.1f} s, loaded in {loaded - ready:.1f} s, encoded in {encoded - loaded:.3f} s"
        )
        print(f"wrote {output}: {'embeddings' if arguments.embed else 'hidden states'} of shape {main_type.shape}")
        _, sample = next(job.batches())
        if arguments.profile:
            timings: list[list[Timing]] = [[] for _ in mesh.devices]
            _results(encoder, sample, arguments, timings)
            print_profile(timings)
            trace = output.with_suffix(".trace.json")
            write_atomically(trace, lambda new: new.write_bytes(perfetto_trace(timings)))
            print(f"wrote {trace}: open it in ui.perfetto.dev")
        if arguments.check:
            found = _results(encoder, sample, arguments)[main_field]
            encoder.unload()
            # The first device again, with the same thread count, and so the same kernels.
            if arguments.address:
                mesh.close()  # on a cluster, it holds the room that the other needs
            device, executor = mesh.devices[0], executor_for(mesh.devices[0], arguments.address)
            single = Mesh(device, address=arguments.address, threads=mesh._threads, executor=executor)
            cleanup.enter_context(single)
            expected = _results(TextEncoder(spec, single, "mirrored", options), sample, arguments)[main_field]
            relative, largest = np.linalg.norm(found - expected) / np.linalg.norm(expected), abs(found - expected).max()
            print(f"against one device: relative L2 error = {relative:.3g}, max|diff| = {largest:.3g}")


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.column is not None and not arguments.prompts:
        raise InputError("--column names a column of --prompts FILE; give that too")
    if arguments.encoding is not None and not arguments.prompts:
        raise InputError("--encoding names the encoding of --prompts FILE; give that too")
    if arguments.embed and arguments.no_mask_padding:
        raise InputError("--no-mask-padding does not go with --embed, which pools only real tokens; leave it out")


@contextlib.contextmanager
def _spooled_job(arguments: argparse.Namespace, spec: EncoderSpec, folder: Path) -> Iterator[BulkJob]:
    """The job, with its tokens in a nameless file in `folder`."""
    prompts: Iterator[tuple[str, str]] = ((f"prompt {index}", text) for index, text in enumerate(arguments.text))
    if arguments.prompts:
        prompts = itertools.chain(prompts, read_prompts(arguments.prompts, arguments.column, arguments.encoding))
    options = BulkOptions(
        pad_to=arguments.pad_to,
        mask_padding=not arguments.no_mask_padding,
        zero_padding=arguments.zero_padding or arguments.embed,
        embed=arguments.embed,
    )
    spool: IO[bytes] | None = None
    try:
        try:
            spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            job = BulkJob(spec, prompts, dict(arguments.chat_option) or arguments.chat, options, spool)
        except OSError as error:
            sizes = room_note(error, folder, spool.tell() if spool else 0)
            raise InputError(
                f"cannot keep the prompts' tokens in {folder}: {error.strerror}{sizes}; "
                "make room there, or choose an output on another disk"
            ) from None
        yield job
    finally:
        if spool:
            with contextlib.suppress(OSError):  # closing tries again to write what did not fit
                spool.close()


@contextlib.contextmanager
def _saying_how_to_resume(partial: PartialOutput, count: int) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, DeviceError) as stop:
        stop.add_note(f"{partial.done} of {count} prompts are done, and running the same command again resumes")
        raise


def _results(
    encoder: TextEncoder, batch: TokenBatch, arguments: argparse.Namespace, timings: list[list[Timing]] | None = None
) -> dict[str, np.ndarray]:
    """The rows of the output's arrays for one batch."""
    if arguments.embed:
        return {"embeddings": encoder._embed(batch, timings), "truncated": batch.truncated}
    mask_padding = not arguments.no_mask_padding
    return vars(encoder._encode(batch, mask_padding, arguments.zero_padding, encoder._spec.layers, timings))


def _print_devices(encoder: TextEncoder, mesh: Mesh) -> None:
    held = encoder._typical.plan.weight_bytes()
    whole = sum(found.dtype.nbytes(found.shape) for found in encoder._model.types.values())
    rows = []
    for rank, name in enumerate(mesh.devices):
        threads = "" if kind_of(name).is_accelerator else mesh._threads
        rows.append((f"{rank} ({name})", threads, size(held[rank]), f"{held[rank] / whole:.1%}"))
    print_table(("device", ">threads", ">weights", ">share"), rows)
    kernels = sorted({f"{kernel} for {weights}" for kernel, weights in encoder._model.weight_store.kernels})
    print(f"policy: {encoder._model.layout.preset or 'custom'}; kernels: {', '.join(kernels)}")
