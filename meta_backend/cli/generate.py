"""meta-backend generate"""

import argparse
import contextlib
import functools
import os
import sys
import time
import warnings
from pathlib import Path

from meta_backend.cli.display import duration
from meta_backend.cli.mesh import start_mesh
from meta_backend.cli.pipeline import open_pipeline
from meta_backend.cli.step_progress import StepProgress
from meta_backend.errors import InputError
from meta_backend.integrations.image_request import MOST_IMAGE_BYTES, ImageRequest
from meta_backend.io.outputs.output_file import check_writable, write_atomically
from meta_backend.io.tensors.quantizing import check_quantize
from meta_backend.runtime.devices import EACH, check_threads, is_auto, parse_device_specs
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.sharding.layout import Layout


def run(arguments: argparse.Namespace) -> None:
    # Everything that can be refused is refused before the pipeline's weights are downloaded or read.
    request = _request(arguments)
    outputs = _outputs(Path(arguments.output), request.count)
    _check_mesh_flags(arguments)
    check_quantize(arguments.quantize)
    files = open_pipeline(arguments, arguments.model)
    request = files.check(request)
    warnings.filterwarnings("ignore", "the (negative )?prompt has")  # the generator checks it again

    from meta_backend.integrations.generation import ImageGenerator
    from meta_backend.io.outputs.png_file import png_bytes, settings_of

    print("starting devices", file=sys.stderr)
    with start_mesh(arguments) as mesh, contextlib.ExitStack() as cleanup:
        print(f"loading {files.class_name}", file=sys.stderr)
        generator = ImageGenerator(files, mesh, arguments.policy, arguments.quantize, arguments.precision)
        progress = StepProgress()
        cleanup.callback(progress.end_line)
        started = time.monotonic()
        for path, picture in zip(outputs, generator.pictures(request, progress), strict=True):
            write_atomically(path, functools.partial(Path.write_bytes, data=png_bytes(picture)))
            progress.end_line()
            size = f"{picture.width}x{picture.height}"
            seconds = time.monotonic() - started
            print(f"wrote {path}: {size}, seed {settings_of(picture)['seed']}, in {duration(seconds)}", flush=True)
            started += seconds


def _check_mesh_flags(arguments: argparse.Namespace) -> None:
    specs = parse_device_specs(arguments.devices)
    check_threads(arguments.threads)
    if arguments.address or is_auto(arguments.devices) or any(spec.host == EACH for spec in specs):
        return  # how many devices there are is not known yet
    config = MeshConfig.of([spec.name for spec in specs], arguments.ratios, arguments.memory, arguments.grid)
    if not (isinstance(arguments.policy, str) and os.path.exists(arguments.policy)):  # a file names weights
        Layout.of(arguments.policy, {}, (), config.grid)


def _request(arguments: argparse.Namespace) -> ImageRequest:
    width, height = arguments.size or (None, None)
    names = ("prompt", "negative_prompt", "steps", "guidance", "seed", "count", "strength", "frames")
    image = None if arguments.image is None else _read_image(arguments.image)
    return ImageRequest(width=width, height=height, image=image, **{name: getattr(arguments, name) for name in names})


def _read_image(path: str) -> bytes:
    try:
        with open(Path(path).expanduser(), "rb") as file:
            return file.read(MOST_IMAGE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the image {path}: {error.strerror}") from None


def _outputs(path: Path, count: int) -> list[Path]:
    """Several pictures are numbered from 1, with as many digits as the last needs."""
    check_writable(path, (".png",))
    if count == 1:
        return [path]
    paths = [path.with_stem(f"{path.stem}-{number:0{len(str(count))}}") for number in range(1, count + 1)]
    for each in paths:
        check_writable(each, (".png",))
    return paths
