"""What the commands that make audio share."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from meta_backend.errors import InputError, ModelFileError
from meta_backend.formats.audio_file import write_wav
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.formats.model_source import open_checkpoint
from meta_backend.formats.output_file import check_writable, write_atomically
from meta_backend.models import codec_names
from meta_backend.tasks.codec_recipe import CodecRecipe


def open_codec(arguments: argparse.Namespace) -> CodecRecipe:
    def accept(checkpoint: Checkpoint) -> Checkpoint:
        if not codec_names.is_codec(checkpoint):
            raise ModelFileError(f"{checkpoint.source} is {checkpoint.declared!r}, not the Qwen3-TTS 12 Hz codec")
        return checkpoint

    return CodecRecipe(accept(open_checkpoint(arguments.model, None, accept)))


def check_audio_output(output: str) -> None:
    if output != "-":
        check_writable(Path(output), (".wav",))
    elif sys.stdout.isatty():
        raise InputError("audio cannot go to a terminal; pipe it to a player, or give -o FILE.wav")


def write_audio(output: str, pieces: Iterable[np.ndarray], rate: int) -> None:
    def save(path: Path) -> None:
        with open(path, "wb") as file:
            print(f"wrote {output}: {write_wav(file, pieces, rate, can_seek=True) / rate:.2f} s at {rate} Hz")

    if output == "-":
        write_wav(sys.stdout.buffer, pieces, rate, can_seek=False)
    else:
        write_atomically(Path(output), save)
