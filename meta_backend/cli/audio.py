"""What the commands that make audio share."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from meta_backend.errors import InputError, ModelFileError
from meta_backend.io import audio_file
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.model_source import open_checkpoint
from meta_backend.io.checkpoints.piper_voice import is_voice
from meta_backend.io.outputs.output_file import check_writable, write_atomically
from meta_backend.models.audio import codec_names
from meta_backend.tasks.codec_spec import CodecSpec


def open_codec(arguments: argparse.Namespace) -> CodecSpec:
    def accept(checkpoint: Checkpoint) -> Checkpoint:
        if not codec_names.is_codec(checkpoint):
            raise ModelFileError(f"{checkpoint.source} is {checkpoint.declared!r}, not the Qwen3-TTS 12 Hz codec")
        return checkpoint

    if is_voice(arguments.model) and not Path(arguments.model).expanduser().exists():
        raise ModelFileError(f"{arguments.model} names a Piper voice, not the codec; use `meta-backend speak`")
    return CodecSpec(accept(open_checkpoint(arguments.model, None, accept)))


def check_audio_output(output: str) -> None:
    if output != "-":
        path = Path(output)
        is_known = path.suffix.lower() in audio_file.OUTPUT_SUFFIXES
        check_writable(path, (path.suffix,) if is_known else audio_file.OUTPUT_SUFFIXES)
    elif sys.stdout.isatty():
        raise InputError("audio cannot go to a terminal; pipe it to a player, or give -o FILE.wav")


def write_audio(output: str, pieces: Iterable[np.ndarray], rate: int) -> int:
    """Write in the format that the name's suffix gives, or WAV to standard output. Returns the number of samples."""
    if output == "-":
        return audio_file.write_wav(sys.stdout.buffer, pieces, rate, can_seek=False)
    count = 0

    def save(path: Path) -> None:
        nonlocal count
        with open(path, "wb") as file:
            if _kind(output) == "wav":
                count = audio_file.write_wav(file, pieces, rate, can_seek=True)
            else:
                content, count = audio_file.compress(pieces, rate, _kind(output))
                file.write(content)

    write_atomically(Path(output), save)
    return count


def report_audio(output: str, count: int, rate: int) -> None:
    if output != "-":
        print(f"wrote {output}: {count / rate:.2f} s at {audio_file.stored_rate(rate, _kind(output))} Hz")


def _kind(output: str) -> str:
    return Path(output).suffix.lower().removeprefix(".")
