"""meta-backend decode-audio"""

import argparse

import numpy as np

from meta_backend.cli.audio import check_audio_output, open_codec, write_audio
from meta_backend.cli.mesh import start_mesh
from meta_backend.errors import InputError
from meta_backend.tasks.codec import Codec


def run(arguments: argparse.Namespace) -> None:
    check_audio_output(arguments.output)
    try:
        stored = np.lib.format.open_memmap(arguments.codes, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the codes in {arguments.codes} as a .npy file: {error}") from None
    recipe = open_codec(arguments)
    codes = recipe.checked(stored)
    with start_mesh(arguments) as mesh:
        codec = Codec(recipe, mesh, arguments.policy)
        write_audio(arguments.output, codec.stream(codes, chunked=arguments.chunked), codec.sample_rate)
