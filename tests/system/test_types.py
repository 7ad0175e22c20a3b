"""What a type checker makes of programs that use `load` and `connect`."""

import re

from support import ROOT, run_python

import meta_backend as mb

# Reading these would take most of the time.
UNFOLLOWED = """
[mypy-ray.*,torch.*,diffusers.*,transformers.*,onnx.*,gguf.*,rich.*,huggingface_hub.*]
follow_imports = skip
[mypy-meta_backend.runtime.*,meta_backend.backends.*,meta_backend.models.*,meta_backend.integrations.*]
follow_imports = skip
"""
PROGRAM = """
from pathlib import Path
import numpy as np
import meta_backend as mb
from meta_backend import RemoteCodec, RemoteEncoder, RemoteVoice, connect

encoder = connect("http://127.0.0.1:8000", "t5")
encoder.encode("a red fox").last_hidden_state
encoder.encode(["a red fox"], pad_to=16, layers=[-2]).hidden_states
encoder.encode(input_ids=np.ones((1, 3), int)).attention_mask.sum()
encoder.embed(["a red fox"]).shape
voice: RemoteVoice = connect("http://127.0.0.1:8000", "john")
connect("").speak("A fox.", sentence_pause=0.2).shape, next(connect("").stream("A fox.", speed=2)).max()
codec = connect("http://127.0.0.1:8000", "codec")
codec.decode(codec.encode("clip.wav")[:10]).shape, codec.encode(Path("clip.wav")).shape
codec.stream(codec.encode(np.zeros(100), 16000), chunked=True), codec.encode([0.0, 0.5]).shape
def use(encoder: RemoteEncoder, codec: RemoteCodec) -> None: ...
use(encoder, codec)

encoder.encdoe("a red fox")  # wrong
encoder.encode("a red fox").last_hiden_state  # wrong
encoder.encode(["a red fox"], padto=16)  # wrong
voice.speak(3)  # wrong
voice.decode([[0]])  # wrong

with mb.Mesh("cpu", executor="inline") as mesh:
    local = mb.load("t5", mesh)
    local.encode("a red fox").last_hidden_state, local.embed(["a red fox"]).shape, local.explain().svg()
    local.speak("A fox.", line_pause=1).shape, local.decode(local.encode(np.zeros(100), 16000)).shape
    narrowed: mb.TextEncoder = local
    mb.__version__.split(".")

    local.encdoe("a red fox")  # wrong
    local.encode(["a red fox"], padto=16)  # wrong
    narrowed.speak("A fox.")  # wrong
    mb.laod("t5", mesh)  # wrong
"""


def test_mypy_accepts_right_programs_and_finds_each_mistake(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\n{UNFOLLOWED}")
    done = run_python("-m", "mypy", "program.py", cwd=tmp_path)
    found = {int(line) for line in re.findall(r"program\.py:(\d+): error", done.stdout)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, done.stdout + done.stderr


def test_at_run_time_a_model_is_any_of_the_three():
    assert mb.Model == mb.TextEncoder | mb.Voice | mb.Codec
    assert mb.RemoteModel == mb.RemoteEncoder | mb.RemoteVoice | mb.RemoteCodec
