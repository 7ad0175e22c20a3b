"""Asks piper-tts, in a process of its own: espeak-ng reads freed memory once both Piper and we have started it.

piper_reference.py QUESTIONS.pickle ANSWERS.pickle
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path


def ask(questions, folder):
    """Each question is (config, text, path of the .onnx or None). An answer is None where Piper fails.

    Otherwise it has `ids` for each sentence, the `config` as Piper read it, and with a path the `audio`.
    """
    asked, answered = folder / "questions.pickle", folder / "answers.pickle"
    asked.write_bytes(pickle.dumps(questions))
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, __file__, asked, answered], check=True, timeout=280, env=environment)
    return pickle.loads(answered.read_bytes())


def _main(asked, answered):
    import functools

    import numpy as np
    import onnxruntime
    import piper

    open_session = functools.cache(onnxruntime.InferenceSession)
    answers = {}
    for key, (config, text, path) in pickle.loads(Path(asked).read_bytes()).items():
        try:
            voice = piper.PiperVoice(path and open_session(path), piper.PiperConfig.from_dict(config))
            answer = {"config": voice.config.to_dict()}
            answer["ids"] = [tuple(voice.phonemes_to_ids(sentence)) for sentence in voice.phonemize(text) if sentence]
            if path:
                chunks = voice.synthesize(text, piper.SynthesisConfig(normalize_audio=False))
                answer["audio"] = np.concatenate([chunk.audio_float_array for chunk in chunks])
        except Exception as error:
            print(f"piper-tts fails for {key}: {error!r}", file=sys.stderr)
            answer = None
        answers[key] = answer
    Path(answered).write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    _main(*sys.argv[1:])
