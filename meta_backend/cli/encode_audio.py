"""meta-backend encode-audio"""

import argparse
from pathlib import Path

import numpy as np

from meta_backend.cli.audio import open_codec
from meta_backend.cli.mesh import start_mesh
from meta_backend.io import audio_file
from meta_backend.io.outputs.output_file import check_writable, write_atomically
from meta_backend.tasks.codec import SAMPLE_RATE, Codec


def run(arguments: argparse.Namespace) -> None:
    check_writable(output := Path(arguments.output), (".npy",))
    samples, spec = audio_file.mono(arguments.audio, None, SAMPLE_RATE), open_codec(arguments)
    spec.require_encoder()
    with start_mesh(arguments) as mesh:
        codes = Codec(spec, mesh, arguments.policy).encode(samples)
    write_atomically(output, lambda new: np.save(new, codes))
    print(f"wrote {output}: codes of shape {codes.shape}")
