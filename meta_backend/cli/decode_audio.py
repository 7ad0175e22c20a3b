"""meta-backend decode-audio"""

import argparse
from collections.abc import Iterable, Iterator

import numpy as np

from meta_backend.api.progress import show_progress
from meta_backend.cli.audio import check_audio_output, open_codec, report_audio, write_audio
from meta_backend.cli.mesh import start_mesh
from meta_backend.errors import InputError
from meta_backend.runtime.weight_store import Progress
from meta_backend.tasks.codec import Codec


def run(arguments: argparse.Namespace) -> None:
    check_audio_output(arguments.output)
    try:
        stored = np.lib.format.open_memmap(arguments.codes, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the codes in {arguments.codes} as a .npy file: {error}") from None
    spec = open_codec(arguments)
    codes = spec.checked(stored)
    with show_progress() as progress:
        progress("starting devices", 0, 0)
        with start_mesh(arguments) as mesh:
            progress("loading the codec", 0, 0)
            codec = Codec(spec, mesh, arguments.policy)
            pieces = codec.stream(codes, chunked=arguments.chunked)
            reported = _reported(pieces, len(codes) * spec.decoder.hop, progress)
            count = write_audio(arguments.output, reported, codec.sample_rate)
    report_audio(arguments.output, count, codec.sample_rate)


def _reported(pieces: Iterable[np.ndarray], total: int, progress: Progress) -> Iterator[np.ndarray]:
    done = 0
    progress("decoding", done, total)
    for piece in pieces:
        yield piece
        done += len(piece)
        progress("decoding", done, total)
