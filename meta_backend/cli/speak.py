"""meta-backend speak"""

import argparse
import sys
from collections.abc import Iterator

from meta_backend.api.progress import show_progress
from meta_backend.cli.audio import check_audio_output, report_audio, write_audio
from meta_backend.cli.mesh import start_mesh
from meta_backend.errors import InputError
from meta_backend.io.checkpoints.piper_voice import read_voice
from meta_backend.io.prompts import read_text
from meta_backend.runtime.weight_store import Progress
from meta_backend.tasks.voice import Voice, check_delivery
from meta_backend.tasks.voice_spec import Sentence, VoiceSpec


def run(arguments: argparse.Namespace) -> None:
    # Everything that can be refused is refused before Ray starts.
    check_audio_output(arguments.output)
    check_delivery(arguments.speed, arguments.seed)
    if not arguments.text and sys.stdin.isatty():
        raise InputError("there is no text; give it as an argument, or on standard input")
    text = read_text("-") if arguments.text in ([], ["-"]) else " ".join(arguments.text)
    spec = VoiceSpec(read_voice(arguments.voice))
    spec.speaker_number(arguments.speaker)
    sentences = spec.sentences(text, arguments.sentence_pause, arguments.line_pause)
    with show_progress() as progress:
        progress("starting devices", 0, 0)
        with start_mesh(arguments) as mesh:
            progress("loading the voice", 0, 0)
            voice = Voice(spec, mesh, arguments.policy)
            pieces = voice._stream(_reported(sentences, progress), arguments.speed, arguments.speaker, arguments.seed)
            count = write_audio(arguments.output, pieces, voice.sample_rate)
    report_audio(arguments.output, count, voice.sample_rate)


def _reported(sentences: list[Sentence], progress: Progress) -> Iterator[Sentence]:
    """Progress is counted in phoneme ids, because the length of the audio is not known until it is made."""
    done, total = 0, sum(len(sentence.ids) for sentence in sentences)
    for sentence in sentences:
        progress("speaking", done, total)
        yield sentence
        done += len(sentence.ids)
