"""meta-backend speak"""

import argparse
import sys

from meta_backend.cli.audio import check_audio_output, write_audio
from meta_backend.cli.mesh import start_mesh
from meta_backend.errors import InputError
from meta_backend.formats.piper_voice import read_voice
from meta_backend.formats.prompts import read_text
from meta_backend.tasks.voice import Voice, check_delivery
from meta_backend.tasks.voice_recipe import VoiceRecipe


def run(arguments: argparse.Namespace) -> None:
    # Everything that can be refused is refused before Ray starts.
    check_audio_output(arguments.output)
    check_delivery(arguments.speed, arguments.seed)
    if not arguments.text and sys.stdin.isatty():
        raise InputError("there is no text; give it as an argument, or on standard input")
    text = read_text("-") if arguments.text in ([], ["-"]) else " ".join(arguments.text)
    recipe = VoiceRecipe(read_voice(arguments.voice))
    recipe.speaker_number(arguments.speaker)
    sentences = recipe.phoneme_ids(text)
    with start_mesh(arguments) as mesh:
        voice = Voice(recipe, mesh, arguments.policy)
        pieces = voice._stream(sentences, arguments.speed, arguments.speaker, arguments.seed)
        write_audio(arguments.output, pieces, voice.sample_rate)
